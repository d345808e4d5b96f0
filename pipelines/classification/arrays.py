"""Labelled images in arrays: in memory, in MNIST's idx files, or in NumPy's .npz files."""

import functools
import hashlib
import operator
import re
import struct
import zipfile
from pathlib import Path
from typing import Dict, Iterator, Optional, Sequence, Tuple, Union

import numpy as np

from gradwire.errors import DataError
from gradwire.pipelines.classification import splits
from gradwire.pipelines.classification.labelled import IndexedImages, StoredExample
from gradwire.pipelines.classification.values import (
    PixelSurvey,
    check_image_shape,
    class_numbers,
    square_shape,
)
from gradwire.pipelines.io import binary_files
from gradwire.pipelines.io.binary_files import FileArray

_VALUES_PER_PART = 1 << 18
_IDX_NAME = re.compile(r"(images|labels)[-._]idx[0-9]", re.IGNORECASE)
_IDX_OF_BYTES = b"\0\0\x08"
_ZIP_START = b"PK\x03\x04"
_ZIP_ENTRY = struct.Struct("<26xHH")  # Ends in the lengths of the name and the extra field.
_ROLES = {
    **dict.fromkeys(["x", "xs", "image", "images", "img", "imgs", "data", "inputs", "features"], 0),
    **dict.fromkeys(["y", "ys", "label", "labels", "target", "targets"], 1),
}
_UNNAMED_ROLES = {"arr_0": 0, "arr_1": 1}


class ArrayImages(IndexedImages):
    """`images` is [N, H, W] or [N, H, W, C]; `labels` holds class numbers or one-hot rows.

    The images are not copied. Other types are delivered as uint8 where that loses nothing.
    """

    def __init__(
        self, images: Union[np.ndarray, FileArray], labels: np.ndarray, place: str = "array"
    ) -> None:
        images = images if isinstance(images, FileArray) else np.asarray(images)
        labels = np.asarray(labels)
        if images.dtype.kind not in "biuf":
            raise DataError(
                f"{place}: images must be numbers, all of one shape, but are {images.dtype}."
            )
        self.shape = check_image_shape(images.shape[1:], place)
        self.labels = class_numbers(labels, place)
        if len(images) != len(labels):
            raise DataError(f"{place}: has {len(images):,} images but {len(labels):,} labels.")
        self.num_classes = max(
            int(self.labels.max(initial=-1)) + 1, labels.shape[1] if labels.ndim == 2 else 0
        )
        self._images = images
        self._place = place
        self._survey = None if images.dtype == np.uint8 else self._surveyed()
        if self._survey:
            self.dtype = self._survey.dtype

    def read(self, index: int) -> StoredExample:
        image = self._images[index].reshape(self.shape)
        if self._survey:
            image = self._survey.convert(image)
        return StoredExample(image, int(self.labels[index]), f"{self._place}, record {index}")

    def content_digest(self) -> bytes:
        digest = hashlib.sha256()
        for _, part in self._parts():
            digest.update((self._survey.convert(part) if self._survey else part).tobytes())
        return digest.digest()

    def _parts(self) -> Iterator[Tuple[int, np.ndarray]]:
        step = max(1, _VALUES_PER_PART // int(np.prod(self.shape)))
        for start in range(0, len(self), step):
            yield start, self._images[start : start + step]

    def _surveyed(self) -> PixelSurvey:
        survey = PixelSurvey()
        for start, part in self._parts():
            finite = np.isfinite(part).reshape(len(part), -1).all(axis=1)
            if not finite.all():
                raise DataError(
                    f"{self._place}, record {start + finite.argmin()}: has a NaN or an infinity."
                )
            survey.add(part)
        return survey


def is_idx_file(path: Path, start: bytes) -> bool:
    return bool(_IDX_NAME.search(path.name)) or _idx_axes(start) in (1, 3, 4)


def open_idx_files(files: Sequence[Path]) -> splits.DatasetIndex:
    """Of a file that is there both gzipped and not, the plain one is read."""
    pairs: Dict[str, Dict[int, Path]] = {}
    for path in sorted(files, key=lambda path: path.suffix.lower() == ".gz"):
        role = int("label" in path.name.lower() or _idx_axes(binary_files.head(path)) == 1)
        chosen = pairs.setdefault(splits.split_of_file(path), {}).setdefault(role, path)
        if _idx_stem(chosen) != _idx_stem(path):
            raise DataError(f"{chosen} and {path}: are of one split. Choose one with a pattern.")
    found = {}
    for split, pair in pairs.items():
        if len(pair) == 1:
            ((role, path),) = pair.items()
            raise DataError(
                f"{path}: has no idx file of {'images' if role else 'labels'} to go with it. Give "
                "the folder that holds both."
            )
        found[split] = ArrayImages(_open_idx(pair[0]), _open_idx(pair[1])[:], str(pair[0]))
    return _found("idx files", found)


def is_npz_file(path: Path, start: bytes) -> bool:
    return path.suffix.lower() == ".npz" or (start.startswith(_ZIP_START) and b".npy" in start)


def open_npz_files(files: Sequence[Path]) -> splits.DatasetIndex:
    found: Dict[str, ArrayImages] = {}
    unused = []
    for path in files:
        with binary_files.reading(path), zipfile.ZipFile(path) as archive:
            pairs = _pair_members(path, archive)
            paired = {member.filename for pair in pairs.values() for member in pair}
            unused += [name[: -len(".npy")] for name in archive.namelist() if name not in paired]
            for split, (images, labels) in pairs.items():
                if split in found:
                    raise DataError(f"{path}: another file has {split} images too. Give one.")
                found[split] = ArrayImages(
                    _open_member(path, images, are_images=True),
                    _open_member(path, labels, are_images=False)[:],
                    f"{path}, {images.filename[: -len('.npy')]}",
                )
    if not found:
        raise DataError(
            f"{files[0]}: has no arrays of images and labels, such as x_train and y_train, images "
            f"and labels, or X and y. Its arrays are: {', '.join(unused) or 'none'}."
        )
    notes = [f"array(s) not used: {', '.join(unused)}"] if unused else []
    return _found("NumPy arrays", found)._replace(notes=notes)


def _found(kind: str, found: Dict[str, ArrayImages]) -> splits.DatasetIndex:
    count = max(images.num_classes for images in found.values())
    return splits.found_by_labels(kind, found, count, {})


def _idx_axes(start: bytes) -> int:
    """The number of axes of an idx file of bytes that starts so. 0 for any other file."""
    start = binary_files.inflated_head(start) or start
    return start[3] if len(start) > 3 and start.startswith(_IDX_OF_BYTES) else 0


def _idx_stem(path: Path) -> str:
    return re.sub(r"\.gz$|[-._]", "", path.name.lower())


def _open_idx(path: Path) -> FileArray:
    is_packed = binary_files.inflated_head(binary_files.head(path)) is not None
    plain = binary_files.inflated(path) if is_packed else path
    start, fault = binary_files.head(plain), f"{path} is not a whole idx file of bytes"
    axes = _idx_axes(start)
    offset = 4 * (1 + axes)
    if not axes or len(start) < offset:
        raise DataError(f"{fault}: it does not start like one.")
    shape, size = struct.unpack_from(f">{axes}I", start, 4), plain.stat().st_size - offset
    if size != functools.reduce(operator.mul, shape):
        raise DataError(f"{fault}: it has {size:,} bytes for an array of shape {list(shape)}.")
    return FileArray(plain, offset, np.uint8, shape, str(path))


def _pair_members(path: Path, archive: zipfile.ZipFile) -> Dict[str, Tuple[zipfile.ZipInfo, ...]]:
    pairs: Dict[str, Dict[int, zipfile.ZipInfo]] = {}
    for member in archive.infolist():
        key = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=^[XYxy])(?=tr|te|va)", "_", member.filename[:-4])
        role = _role(key)
        if role is not None and member.filename.endswith(".npy"):
            split = splits.split_in_name(key) or splits.split_of_file(path)
            first = pairs.setdefault(split, {}).setdefault(role, member)
            if first is not member:
                raise DataError(
                    f"{path}: cannot tell whether to read {first.filename} or {member.filename}."
                )
    return {split: (pair[0], pair[1]) for split, pair in pairs.items() if len(pair) == 2}


def _role(key: str) -> Optional[int]:
    """0 for images and 1 for labels."""
    words = [word for word in re.split(r"[-_ ]", key.lower()) if not splits.split_in_name(word)]
    return _ROLES.get(words[0]) if len(words) == 1 else _UNNAMED_ROLES.get(key)


def _open_member(
    path: Path, member: zipfile.ZipInfo, are_images: bool
) -> Union[np.ndarray, binary_files.FileArray]:
    place = f"{path}, {member.filename[: -len('.npy')]}"
    if member.flag_bits & 1:
        raise DataError(f"{place}: is encrypted.")
    blocks = functools.partial(_member_blocks, path, member)
    if member.compress_type == zipfile.ZIP_STORED:
        for _ in blocks():  # Reading it through checks its checksum.
            pass
        entry = binary_files.read_at(path, member.header_offset, _ZIP_ENTRY.size, place)
        plain, start = path, member.header_offset + len(entry) + sum(_ZIP_ENTRY.unpack(entry))
    else:
        plain, start = binary_files.unpacked(path, member.filename, blocks), 0
    with plain.open("rb") as file:
        file.seek(start)
        try:
            is_first_version = np.lib.format.read_magic(file) == (1, 0)
            version = "1_0" if is_first_version else "2_0"
            shape, is_fortran, dtype = getattr(np.lib.format, f"read_array_header_{version}")(file)
        except ValueError as error:
            raise DataError(f"{place}: is not a NumPy array: {error}.") from None
        offset = file.tell()
    if dtype.kind not in "biuf" or not shape:
        raise DataError(f"{place}: must be an array of numbers, but is {dtype} of shape {shape}.")
    if offset - start + functools.reduce(operator.mul, shape, dtype.itemsize) != member.file_size:
        raise DataError(f"{place}: its size is not that of {dtype} of shape {shape}.")
    rows = square_shape(shape[1], place) if are_images and len(shape) == 2 else shape[1:]
    if is_fortran:
        return np.memmap(plain, dtype, "r", offset, shape, "F").reshape(shape[0], *rows)
    return FileArray(plain, offset, dtype, (shape[0], *rows), place)


def _member_blocks(path: Path, member: zipfile.ZipInfo) -> Iterator[bytes]:
    with zipfile.ZipFile(path) as archive, archive.open(member) as file:
        yield from iter(lambda: file.read(binary_files.BLOCK_BYTES), b"")
