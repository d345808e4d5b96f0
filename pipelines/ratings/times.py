"""Puts a column of times in order, however they are spelled, or says why it cannot.

Texts that differ only in their digits have one shape. Each shape is analysed once, and its fields
are then cut out of all its texts together.
"""

import re
from pathlib import Path
from typing import Dict, Optional, Sequence, Tuple

import numpy as np

from gradwire.errors import DataError
from gradwire.pipelines.ratings.table import import_pandas

_ORDERS = ("dmy", "mdy", "ymd")
_EARLIEST_UNIX_TIME, _SERIAL_OF_1970, _DAY = 1e8, 25_569, 86_400

_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
_GROUPED_NUMBER = re.compile(r"(\d{1,3}([,.'\s])\d{3}(?:\2\d{3})+)(?:(?!\2)[.,](\d+))?")
_PACKED_DATE = r"([0-3]\d)([0-3]\d)({})(\d\d)?(\d\d)?(\d\d)?"
_LONG_YEAR, _SHORT_YEAR = r"19\d\d|20\d\d", r"\d\d"
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:n]: at for at, name in enumerate(_MONTHS.split()) for n in (3, 4, 9)}
_CLOCK = re.compile(
    r"(?:(?<!0)(?=00?:0|00?\s*[ap]\.?m)|(?<=0t)|(?<=^0{8} )|(?<=^0000-00-00 ))(?P<hour>00?)"
    r"(?:[:h]?(?P<minute>00?)(?::?(?P<second>00?)(?:[.,](?P<part>0{1,18}))?)?)?(?!0)"
    r"\s*(?:(?P<half>[ap])\.?m\b\.?)?\s*(?:z|utc|gmt)?\s*"
    r"(?:(?P<sign>[-+\u2212])(?P<hours>00?)(?::?(?P<minutes>00))?(?!0)(?:\s*[(\[].*[)\]])?)?"
)
_FIELDS = {"0000": "y", "00": ".", "0": "[d-x]"}  # The letters of an order that each may stand for.
_FILLER = re.compile(r"(mon|tue|wed|thu|fri|sat|sun).*|st|nd|rd|th|of|at|t|z|utc|gmt|[-.,/:'_]")


def number_in(text: str) -> Optional[float]:
    """With a decimal point or comma."""
    if _NUMBER.fullmatch(text):
        return float(text.replace(",", "."))
    grouped = _GROUPED_NUMBER.fullmatch(text)
    return float(f"{grouped[1].replace(grouped[2], '')}.{grouped[3] or 0}") if grouped else None


def is_rounded(text: str) -> bool:
    """Like 9.6E+08, whose digits a spreadsheet has cut off."""
    found = re.fullmatch(r"\d(?:[.,](\d+))?[eE]\+(\d\d)", text)
    return found is not None and len(found[1] or "") < int(found[2])


def are_values(texts: Sequence[str], only_times: bool = False) -> np.ndarray:
    """Which are dates or numbers."""
    least = _EARLIEST_UNIX_TIME if only_times else -np.inf
    is_number = [number is not None and number >= least for number in map(number_in, texts)]
    return np.array(is_number, bool) | np.isfinite(list(_dates(texts).values())).any(0)


def parse_times(
    values: np.ndarray, codes: np.ndarray, date_order: str, path: Path, lines: np.ndarray
) -> Tuple[np.ndarray, str]:
    """For texts or floats, numbers in the order of their times or NaN, and how they were read.

    The reading is the one that fits `values[codes]`. Several may, if they give the same order.
    """
    readings = _readings(values, date_order)
    readings = {date_order: readings[date_order]} if date_order in readings else readings
    if list(readings) == ["number"]:
        return readings["number"], "numbers"
    is_date = np.any([~np.isnan(readings[order]) for order in readings if order != "number"], 0)
    is_date &= np.bincount(codes, None, len(values)) > 0

    def refusal(is_odd: np.ndarray, cause: str) -> DataError:
        row = np.argmax((is_odd & is_date)[codes])
        time = values[codes[row]] if values.dtype == object else f"{values[codes[row]]:.0f}"
        return DataError(f"{path}, line {lines[row]}: the time {time} {cause}.")

    fitting = [order for order in readings if not np.isnan(readings[order][is_date]).any()]
    if fitting in ([], ["number"]):
        best = min((np.isnan(readings[order]) for order in _ORDERS), key=np.sum)
        raise refusal(best, "has its day and month in another order than others. Correct it")
    if "ymd" in fitting[1:]:  # With many years and few days, 14/03/21 does not start with its year.
        days = np.unique(readings["ymd"][is_date].astype("M8[s]").astype("M8[D]")).astype(str)
        if len({day[:4] for day in days}) > 8 + len({day[-2:] for day in days}):
            fitting.remove("ymd")
    first = readings[fitting[0]]
    others = [readings[one] for one in fitting if (readings[one] != first)[is_date].any()]
    for other in others:
        if not np.array_equal(*(np.unique(t[is_date], False, True)[1] for t in (first, other))):
            remedies = " or ".join(f"`--set date_order={order}`" for order in fitting)
            raise refusal(first != other, f"can be read in several ways. Choose with {remedies}")
    order_matters = len(fitting) == 1 or others
    return first, f"dates ({' or '.join(fitting)})" if order_matters else "dates"


def _readings(values: np.ndarray, date_order: str) -> Dict[str, np.ndarray]:
    dates, numbers, width = {}, np.full(len(values), np.nan), 0
    if values.dtype == object:
        dates = _dates(values)
        rest = np.isnan(list(dates.values())).all(0)
        numbers[rest] = [None if is_rounded(text) else number_in(text) for text in values[rest]]
        width = max((len(text) for text in values[rest] if text.isdigit()), default=0)
    else:
        np.copyto(numbers, values, where=np.isfinite(values))
    known = np.nan_to_num(numbers)
    if dates and not rest.all():  # Among dates, a number counts a spreadsheet's days or Unix time.
        unix = np.where(known >= _EARLIEST_UNIX_TIME, _unix_seconds(numbers), np.nan)
        serial = np.round((numbers - _SERIAL_OF_1970) * _DAY, 3)
        numbers = np.where((known >= 10_000) & (known < 80_000), serial, unix)
        return {order: np.where(rest, numbers, seconds) for order, seconds in dates.items()}
    sample = known[:: len(known) // 1000 + 1]
    width = width or len(f"{np.percentile(sample, 95, interpolation='higher'):.0f}")
    if date_order != "number" and 6 <= width <= 14:
        for year in (_LONG_YEAR, _SHORT_YEAR):
            # Unix times and counters can pass for these, so they remain a reading.
            is_doubtful = year == _SHORT_YEAR or width in (9, 10)
            packed = _packed_dates(sample, width, year)
            share = np.isfinite([packed["dmy"], packed["mdy"]]).any(0).mean()
            if share >= (0.95 if is_doubtful and width > 6 else 0.5):
                counter = {"number": numbers} if is_doubtful else {}
                return {**counter, **_packed_dates(known, width, year)}
    # Seconds may stand beside finer units, but values between the two show some other counter.
    seconds, between, finer = np.histogram(known, [_EARLIEST_UNIX_TIME, 1e10, 1e11, np.inf])[0]
    return {"number": _unix_seconds(numbers) if seconds and finer and not between else numbers}


def _unix_seconds(numbers: np.ndarray) -> np.ndarray:
    return numbers / 1000.0 ** np.digitize(numbers, [1e11, 1e14, 1e17])


def _packed_dates(numbers: np.ndarray, width: int, year: str) -> Dict[str, np.ndarray]:
    """Such as 31012021. A spreadsheet drops the zero in front of 01022021."""
    distinct, codes = np.unique(numbers, return_inverse=True)
    pattern = re.compile(_PACKED_DATE.format(year))
    found = (pattern.fullmatch(f"{one:0{width + width % 2}.0f}") for one in distinct)
    texts = ["{}/{}/{} {}:{}:{}".format(*one.groups("00")) if one else "" for one in found]
    return {order: seconds[codes] for order, seconds in _dates(texts).items()}


def _dates(texts: Sequence[str]) -> Dict[str, np.ndarray]:
    """Unix seconds by each order of day, month and year. UTC is the default."""
    readings = {order: np.full(len(texts), np.nan) for order in _ORDERS}
    column = import_pandas().Series(texts, dtype=object)
    shapes = "\0".join(texts).translate(str.maketrans("123456789", "0" * 9)).split("\0")
    for shape, rows in column.groupby(np.array(shapes[: len(column)], object)).indices.items():
        if "0" in shape and len(shape.lower()) == len(shape) and number_in(shape) is None:
            joined = "".join(column.values[rows]).encode("ascii", "replace")
            digits = np.frombuffer(joined, "u1").reshape(len(rows), -1)
            for order, seconds in _shaped_dates(shape.lower(), digits).items():
                readings[order][rows] = seconds
    return readings


def _shaped_dates(shape: str, digits: np.ndarray) -> Dict[str, np.ndarray]:
    def number(start: int, end: int) -> np.ndarray:
        return (digits[:, start:end] - ord("0")) @ 10.0 ** np.arange(end - start)[::-1]

    seconds, is_valid, clock = np.zeros(1), np.ones(1, bool), _CLOCK.search(shape)
    if clock:
        names = ("hour", "minute", "second", "part", "hours", "minutes")
        hour, minute, second, part, hours, minutes = (number(*clock.span(one)) for one in names)
        is_valid = (hour < (13 if clock["half"] else 24)) & (minute < 60) & (second <= 60)
        hour = hour % 12 + 12 * (clock["half"] == "p") if clock["half"] else hour
        offset = (60 * hours + minutes) * (1 if clock["sign"] == "+" else -1)
        part /= 10 ** len(clock["part"] or "")
        seconds = 60 * (60 * hour + minute - offset) + second + part
        shape = shape[: clock.start()].ljust(clock.end()) + shape[clock.end() :]
    words = re.finditer(r"^0{4}(?=0{4})|(?<=^0{4})00|0+|[a-z]+|\S", shape)
    parts = [word for word in words if not _FILLER.fullmatch(word[0])]
    kinds = "".join("m" if w[0] in _MONTH_NUMBERS else _FIELDS.get(w[0], "!") for w in parts)
    dates = {}
    for order in filter(re.compile(kinds).fullmatch, _ORDERS):
        year, month, day = (parts[order.index(field)] for field in "ymd")
        years = number(*year.span())
        years += 0 if "y" in kinds else np.where(years < 69, 2000, 1900)
        months = _MONTH_NUMBERS.get(month[0], number(*month.span()) - 1)
        start = (12 * (years - 1970) + months).astype(int).astype("M8[M]")
        days = start.astype("M8[D]") + number(*day.span()).astype(int) - 1
        exists = is_valid & (months >= 0) & (months < 12) & (days.astype("M8[M]") == start)
        dates[order] = np.where(exists, days.astype(int) * _DAY + seconds, np.nan)
    if len(dates) == 1 or "m" in kinds and dates:  # It says itself which is the month.
        return {**dict.fromkeys(_ORDERS, next(iter(dates.values()))), **dates}
    return dates
