"""Labelled images in TFRecords: in tf-slim's layout, or as raw `X` and `y`."""

import array
import collections
import functools
from pathlib import Path
from typing import Dict, List, Optional, Sequence, Set, Tuple

import numpy as np

from gradwire.errors import DataError
from gradwire.pipelines.classification import splits, values
from gradwire.pipelines.classification.decoding import read_header
from gradwire.pipelines.classification.labelled import IndexedImages, StoredExample
from gradwire.pipelines.io import record_files
from gradwire.pipelines.io.bad_records import BadRecords
from gradwire.pipelines.io.class_names import read_class_names
from gradwire.pipelines.io.record_files import Features, ScannedRecord

LABELS_FILE = "labels.txt"
ENCODED, FORMAT, LABEL = "image/encoded", "image/format", "image/class/label"
SHAPE_KEYS = ("image/height", "image/width", "image/channels")
# What `convert` adds, so that its result is preprocessed and divided as the original is.
SHAPE_IS_FREE, IS_HELD_OUT = "gradwire/shape_is_free", "gradwire/is_held_out"

_Shape = Tuple[int, int, int]


class _RecordSurvey:
    """What all the records of all the splits have in common."""

    def __init__(self) -> None:
        self.is_float: Optional[bool] = None
        self.pixels = values.PixelSurvey()
        self.one_hot_width = 0
        self.shape: Optional[_Shape] = None
        self.shapes_vary = False

    def add_shape(self, shape: _Shape) -> None:
        self.shapes_vary |= self.shape is not None and shape[:2] != self.shape[:2]
        self.shape = None if self.shapes_vary else max(shape, self.shape or shape)


class RecordImages(IndexedImages):
    """One split. Its index points at the image within each record, which is parsed only once."""

    def __init__(self, survey: _RecordSurvey) -> None:
        self._survey = survey
        self.index = record_files.RecordIndex()
        self.labels = array.array("i")
        self.held_out_marks = bytearray()
        self._raw_shapes = array.array("I")  # Three numbers a record; zeros for an image file.

    def add(self, record: ScannedRecord) -> None:
        features, survey = Features(record), self._survey
        is_float = ENCODED not in features and "X" in features
        if survey.is_float not in (None, is_float):
            raise DataError(f"{record.place}: {ENCODED} records are mixed with X/y records.")
        parse = self._parse_floats if is_float else self._parse_image
        content, label, raw_shape = parse(features, record.place)
        survey.is_float = is_float
        if SHAPE_IS_FREE in features:
            survey.shape, survey.shapes_vary = None, True
        if not survey.shapes_vary:
            header = None if raw_shape else read_header(content)
            shape = header.shape if header else raw_shape
            if shape:
                survey.add_shape(shape)
        if IS_HELD_OUT in features:
            self.held_out_marks.append(bool(features.number(IS_HELD_OUT)))
        self.index.add(record, content)
        self.labels.append(label)
        self._raw_shapes.extend(raw_shape or (0, 0, 0))

    def read(self, index: int) -> StoredExample:
        content, place = self.index.read(index)
        shape = self._raw_shapes[3 * index : 3 * index + 3]
        if not shape[0]:
            return StoredExample(content, self.labels[index], place)
        if self._survey.is_float:
            pixels = self._survey.pixels.convert(np.frombuffer(content, "<f4"))
        else:
            pixels = np.frombuffer(content, np.uint8)
        return StoredExample(pixels.reshape(shape), self.labels[index], place)

    def content_digest(self) -> bytes:
        return self.index.checksums.tobytes() + self._raw_shapes.tobytes()

    def _parse_image(self, features: Features, place: str) -> Tuple[bytes, int, Optional[_Shape]]:
        content, label = features.blob(ENCODED), features.number(LABEL)
        if not 0 <= label < values.MAX_CLASSES:
            raise DataError(
                f"{place}: the label {label} is not from 0 to {values.MAX_CLASSES - 1:,}."
            )
        is_raw = FORMAT in features and features.blob(FORMAT).lower() == b"raw"
        return content, label, _raw_shape(features, len(content), place) if is_raw else None

    def _parse_floats(self, features: Features, place: str) -> Tuple[bytes, int, Optional[_Shape]]:
        content, stored_label = features.blob("X"), features.blob("y")
        for key, blob in (("X", content), ("y", stored_label)):
            if not blob or len(blob) % 4:
                raise DataError(f"{place}: {key} has {len(blob):,} bytes, so it is not float32.")
        pixels = np.frombuffer(content, "<f4")
        shape = _raw_shape(features, len(pixels), place)
        try:
            label = _float_label(stored_label)
        except DataError as error:
            raise DataError(f"{place}, {error}") from None
        if not np.isfinite(pixels).all():
            raise DataError(f"{place}: X has a NaN or an infinity.")
        self._survey.pixels.add(pixels)
        self._survey.one_hot_width = max(self._survey.one_hot_width, len(stored_label) // 4)
        return content, label, shape


def open_records(
    files: Sequence[Path], bad: BadRecords, is_whole_folder: bool
) -> splits.DatasetIndex:
    """Reads every record once, to check it and to learn its label. Decodes no image."""
    if is_whole_folder:
        _check_shards(files, bad)
    survey = _RecordSurvey()
    found: Dict[str, RecordImages] = collections.defaultdict(lambda: RecordImages(survey))
    for path in files:
        images = found[splits.split_of_file(path)]
        for record in record_files.scan(path, bad):
            with bad.reporting():
                images.add(record)
    for images in found.values():
        images.shape = survey.shape
        if survey.is_float:
            images.dtype = survey.pixels.dtype
    folder = files[0].parent
    notes: List[str] = []
    names = read_class_names(folder / LABELS_FILE, notes)
    if not names and splits.split_named(folder.name):
        names = read_class_names(folder.parent / LABELS_FILE, notes)
    kind = "X/y records" if survey.is_float else "TFRecords"
    result = splits.found_by_labels(kind, found, survey.one_hot_width, names, bad.messages)
    checksums = b"".join(found[split].index.checksums.tobytes() for split in sorted(found))
    marks = b"".join(images.held_out_marks for images in found.values())
    if result.held is not None and len(marks) == len(result.held):
        result = result._replace(held=np.frombuffer(marks, bool))
    empty = [path.name for path in files if path.exists() and not path.stat().st_size]
    notes += [f"{len(empty)} file(s) are empty, such as {empty[0]}"] if empty else []
    return result._replace(digest=result.digest + checksums, notes=notes)


@functools.lru_cache(maxsize=1024)
def _float_label(stored: bytes) -> int:
    return int(values.class_numbers(np.frombuffer(stored, "<f4")[None], "y")[0])


def _raw_shape(features: Features, count: int, place: str) -> _Shape:
    if not all(key in features for key in SHAPE_KEYS[:2]):
        return values.square_shape(count, place)
    height, width = (features.number(key) for key in SHAPE_KEYS[:2])
    if min(height, width) < 1 or count % (height * width):
        raise DataError(f"{place}: {count:,} values do not make an image of {height} x {width}.")
    return values.check_image_shape((height, width, count // (height * width)), place)


def _check_shards(files: Sequence[Path], bad: BadRecords) -> None:
    """Names such as train-00001-of-00004 tell when a file is missing."""
    present: Dict[Tuple[Path, str, int], Set[int]] = collections.defaultdict(set)
    for path in files:
        match = record_files.SHARD_NAME.fullmatch(path.name)
        if match:
            present[path.parent, match[1], int(match[3])].add(int(match[2]))
    for (folder, stem, total), numbers in present.items():
        if len(numbers) < total:
            bad.report(
                f"{folder}: has {len(numbers)} of the {total} shards {stem}*. To read only those, "
                "give that pattern."
            )
