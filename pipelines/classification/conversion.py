"""Writes labelled images as sharded TFRecords in tf-slim's layout."""

import contextlib
import math
import os
import shutil
from pathlib import Path
from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence, Union

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.errors import DataError, UsageError
from gradwire.files import atomic_write, write_text
from gradwire.pipelines.classification import records
from gradwire.pipelines.classification.decoding import is_jpeg, read_header, record_pixels
from gradwire.pipelines.classification.formats import find_images
from gradwire.pipelines.classification.labelled import LabelledImages, StoredExample
from gradwire.pipelines.classification.splits import DatasetIndex
from gradwire.pipelines.io.bad_records import BadRecords
from gradwire.pipelines.io.image_files import as_image, as_png, quiet_decoders
from gradwire.pipelines.io.raw_records import serialize

RECORDS_PER_SHARD = 1024

_Features = Dict[str, Union[bytes, int]]


class Conversion(NamedTuple):
    description: str

    written: Dict[str, int]
    """The number of records in each split."""

    skipped: Sequence[str]


def convert(
    data: Path, out: Path, shards: Optional[int] = None, skip_bad_records: bool = False
) -> Conversion:
    """`out` must be new or empty, and is filled only when every file is whole.

    Each split gets `shards` files, or one for each record if it has fewer records than that.
    """
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"--out {out} is not an empty folder. Remove it, or name another.")
    found = find_images(data, skip_bad_records).stretched()
    bad = BadRecords(skip_bad_records)
    written = {}
    with _whole_folder(out) as folder, quiet_decoders():
        for split, images in found.splits.items():
            name = "validation" if split == "val" else split
            count = min(shards or math.ceil(len(images) / RECORDS_PER_SHARD), len(images))
            written[name] = 0
            for shard, indices in enumerate(np.array_split(np.arange(len(images)), count)):
                examples = _examples(found, images, indices.tolist(), bad)
                written[name] += _write(folder / f"{name}-{shard:05}-of-{count:05}", examples)
        if not any(written.values()):
            raise DataError(f"{data}: no record can be read. The first: {bad.messages[0]}")
        lines = [f"{label}:{name}\n" for label, name in enumerate(found.class_names)]
        write_text(folder / records.LABELS_FILE, "".join(lines))
    description = "; ".join([f"{found.kind}, {len(found.class_names):,} classes", *found.notes])
    return Conversion(description, written, [*found.skipped, *bad.messages])


@contextlib.contextmanager
def _whole_folder(out: Path) -> Iterator[Path]:
    target = out.resolve()
    if target == Path.cwd():
        raise UsageError("--out is the current folder, which would be replaced. Name a new one.")
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        partial.mkdir(parents=True)
        yield partial
        partial.rename(target)  # Fails if another conversion has filled it meanwhile.
    except (OSError, tf.errors.OpError) as error:
        cause = getattr(error, "strerror", None) or str(error).rsplit("; ", 1)[-1]
        raise UsageError(f"--out {out} cannot be written: {cause}.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write(path: Path, examples: Iterator[bytes]) -> int:
    count = 0
    with atomic_write(path) as file, tf.io.TFRecordWriter(os.fsencode(file.name)) as writer:
        for example in examples:
            writer.write(example)
            count += 1
    return count


def _examples(
    found: DatasetIndex, images: LabelledImages, indices: List[int], bad: BadRecords
) -> Iterator[bytes]:
    # One folder holds one kind of record, whichever split needs the floats.
    needs_floats = any(split.dtype != np.uint8 for split in found.splits.values())
    for index in indices:
        with bad.reporting():
            record = images.read(index)
            features = _floats(record, len(found.class_names)) if needs_floats else _image(record)
            if images.shape is None:
                features[records.SHAPE_IS_FREE] = 1
            if found.held is not None:
                features[records.IS_HELD_OUT] = int(found.held[index])
            yield serialize(features)


def _image(record: StoredExample) -> _Features:
    content = record.image
    if isinstance(content, bytes):
        header = read_header(content)
        pixels = record_pixels(record, header.shape[2] if header else 3)
        if not (header and header.is_plain):
            content = as_png(as_image(pixels))
    else:
        pixels, content = content, as_png(as_image(content))
    return {
        records.ENCODED: content,
        records.FORMAT: b"jpeg" if is_jpeg(content) else b"png",
        records.LABEL: record.label,
        **dict(zip(records.SHAPE_KEYS, pixels.shape)),
    }


def _floats(record: StoredExample, classes: int) -> _Features:
    pixels = np.asarray(record.image)
    # A one-hot row of one class would be read as the number 1.
    label = np.arange(classes) == record.label if classes > 1 else np.zeros(1)
    return {
        "X": (pixels / 255 if pixels.dtype == np.uint8 else pixels).astype("<f4").tobytes(),
        "y": label.astype("<f4").tobytes(),
        **dict(zip(records.SHAPE_KEYS, pixels.shape)),
    }
