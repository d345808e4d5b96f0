"""Reads a table of ratings: MovieLens in any layout, or a CSV or TSV of the user's own."""

import array
import csv
import io
import itertools
import re
import unicodedata
from pathlib import Path
from typing import Dict, Iterator, List, Optional, Tuple

import numpy as np

from gradwire.errors import DataError
from gradwire.pipelines.ratings.finding import find_table
from gradwire.pipelines.ratings.layout import UNIT_SEPARATOR, Layout, find_layout, tidy
from gradwire.pipelines.ratings.table import Ratings, import_reader
from gradwire.pipelines.ratings.times import in_one_unit, number_in, parse_times
from gradwire.pipelines.text_tables import read_text

_HEAD_LINES = 200
_ROUNDED_NUMBER = re.compile(r"\d[.,]\d+E\+\d\d")
_NO_RATING = ("", "na", "n/a", "nan", "null")


def read_ratings(
    path: Path, skip_bad: bool = False, columns: str = "auto", date_order: str = "auto"
) -> Ratings:
    """`path` is the table or its folder. docs/ncf.md describes what is accepted."""
    path = find_table(path)
    content = read_text(path).lstrip("\ufeff").encode()
    if not content.isascii():  # Ids that look alike: accents have two forms, and so do spaces.
        content = unicodedata.normalize("NFC", content.decode()).replace("\xa0", " ").encode()
    if b"\0" in content[:4096]:
        raise DataError(f"{path}: is not text. Unpack an archive, and save a workbook as CSV.")
    if not content or content.isspace():
        raise DataError(f"{path}: is empty.")
    head = [line.rstrip("\r\n") for line in itertools.islice(_lines(content), _HEAD_LINES)]
    try:
        layout = find_layout(path, head, columns)
    except csv.Error as error:
        raise DataError(f"{path}: is not a table: {error}.") from None
    if layout.delimiter == "::":
        content = content.replace(b"::", UNIT_SEPARATOR.encode())
        layout = layout._replace(delimiter=UNIT_SEPARATOR)
    ratings = _read_numbers(path, content, layout)
    return ratings or _LineReader(path, layout, skip_bad).read(content, date_order)


def _lines(content: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")


def _read_numbers(path: Path, content: bytes, layout: Layout) -> Optional[Ratings]:
    """The fast way, for a faultless table of plain numbers. None for any other."""
    pandas, mark = import_reader("pandas"), layout.delimiter.encode()
    above = "".join(itertools.islice(_lines(content), layout.lines_above)).encode()
    plain = b"0123456789.\r\n" + mark
    if len(mark) > 1 or content.translate(None, plain) != above.translate(None, plain):
        return None
    user, item = layout.columns["user"], layout.columns["item"]
    kinds = {at: "category" if at in (user, item) else float for at in range(layout.width)}
    stream = io.BytesIO(content)
    stream.seek(len(above))
    try:
        frame = pandas.read_csv(
            stream, sep=layout.delimiter, header=None, dtype=kinds, na_filter=False
        )
    except ValueError:
        return None
    # pandas pads short lines with empty cells, and cuts some long ones without a word.
    is_even = content.count(mark, len(above)) == len(frame) * (layout.width - 1)
    if frame.shape[1] != layout.width or not is_even:
        return None
    users, items = frame[user].cat, frame[item].cat
    if "" in users.categories or "" in items.categories:
        return None
    time = layout.columns.get("time")
    return Ratings(
        str(path),
        list(users.categories),
        list(items.categories),
        users.codes.to_numpy(np.int32),
        items.codes.to_numpy(np.int32),
        None if time is None else in_one_unit(frame[time].to_numpy(copy=True)),
        layout.notes,
    )


class _LineReader:
    """Reads any table, and knows the line of each fault."""

    def __init__(self, path: Path, layout: Layout, skip_bad: bool) -> None:
        self._path, self._layout, self._skip_bad = path, layout, skip_bad
        self._faults: List[Tuple[int, str]] = []
        self._good_ratings = set(_NO_RATING)

    def read(self, content: bytes, date_order: str) -> Ratings:
        columns = self._layout.columns
        kept = [columns[role] for role in ("user", "item", "time") if role in columns]
        # Each distinct text is stored, and as a time parsed, only once.
        texts: List[Dict[str, int]] = [{} for _ in kept]
        codes, lines = [array.array("i") for _ in kept], array.array("i")
        for line, cells in self._good_rows(content):
            lines.append(line)
            for at, known, column in zip(kept, texts, codes):
                column.append(known.setdefault(cells[at], len(known)))
        users, items, *time_codes = (np.array(column, np.int32) for column in codes)
        times = None
        if time_codes and any(texts[2]):
            times = self._times(list(texts[2]), time_codes[0], lines, date_order)
            has_time = ~np.isnan(times)
            users, items, times = users[has_time], items[has_time], times[has_time]
        skipped = [message for _, message in sorted(self._faults)]
        if not len(users):
            raise DataError(" ".join([f"{self._path}: has no good rating.", *skipped[:1]]))
        ids = list(texts[0]), list(texts[1])
        return Ratings(str(self._path), *ids, users, items, times, self._layout.notes, skipped)

    def _good_rows(self, content: bytes) -> Iterator[Tuple[int, List[str]]]:
        layout = self._layout
        body = itertools.islice(_lines(content), layout.lines_above, None)
        reader = csv.reader(body, delimiter=layout.delimiter, skipinitialspace=True, strict=True)
        while True:
            line = layout.lines_above + reader.line_num + 1
            try:
                raw = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                cause = f"has unbalanced quotes, or is not text ({error})"
                if layout.lines_above + reader.line_num > line:  # It has swallowed good lines.
                    raise DataError(f"{self._path}, line {line}: {cause}.") from None
                self._reject(line, cause)
                continue
            cells = tidy(raw)
            if cells:
                cells += [""] * (min(len(raw), layout.width) - len(cells))
                fault = self._fault_in(cells)
                if fault:
                    self._reject(line, fault)
                else:
                    yield line, cells

    def _fault_in(self, cells: List[str]) -> Optional[str]:
        layout = self._layout
        if len(cells) != layout.width:
            return f"has {len(cells)} field(s), not {layout.width}"
        if cells == layout.header:
            return "repeats the header"
        for role in ("user", "item"):
            text = cells[layout.columns[role]]
            if not text:
                return f"has no {role}"
            if "\n" in text or "\r" in text:
                return f"the {role}'s quotes run over {len(text.splitlines())} lines"
            if "E+" in text and _ROUNDED_NUMBER.fullmatch(text):
                return f"the {role} {text!r} is a long id that a spreadsheet has rounded"
        rating = cells[layout.columns["rating"]].lower() if "rating" in layout.columns else ""
        if rating not in self._good_ratings:
            if number_in(rating) is None:
                return f"the rating {cells[layout.columns['rating']]!r} is not a number"
            self._good_ratings.add(rating)
        return None

    def _times(
        self, texts: List[str], codes: np.ndarray, lines: array.array, date_order: str
    ) -> np.ndarray:
        def place(code: int) -> str:
            return f"{self._path}, line {lines[np.argmax(codes == code)]}"

        times = parse_times(texts, date_order, place)[codes]
        for row in np.flatnonzero(np.isnan(times)):
            text = texts[codes[row]]
            cause = f"the time {text!r} is neither a full date nor a number with all its digits"
            self._reject(lines[row], cause if text else "has no time, though other lines do")
        return times

    def _reject(self, line: int, cause: str) -> None:
        message = f"{self._path}, line {line}: {cause}."
        if not self._skip_bad:
            raise DataError(f"{message} `--on-bad-record skip` passes over it.")
        self._faults.append((line, message))
