"""Finding image files, and decoding them by their content into upright uint8 arrays."""

import contextlib
import io
import os
import re
import warnings
from pathlib import Path
from typing import Iterator, List, NamedTuple, Optional, Set, Tuple, Union

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from gradwire.errors import DataError

MAX_PIXELS = 8192 * 8192

Place = Union[Path, str]
"""What messages call an image: its file, or a record in one."""

FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "GIF", "WEBP", "PPM")
JPEG_SUFFIXES = frozenset({".jpg", ".jpeg", ".jpe", ".jfif"})
IMAGE_SUFFIXES = JPEG_SUFFIXES | {
    ".png", ".bmp", ".tif", ".tiff", ".gif", ".webp", ".pbm", ".pgm", ".ppm", ".pnm",
}  # fmt: skip


class Listing(NamedTuple):
    """The visible files under a folder, in natural order."""

    images: List[Path]
    others: List[Path]


def list_files(root: Path) -> Listing:
    """Walks `root`, following links, and passes over hidden files and folders.

    A file is an image if its suffix or its content says so. Thus a damaged `.png` is reported when
    it is read, instead of being taken for some other file.
    """
    if not root.exists():
        raise DataError(f"{root}: no such file or folder.")
    listing = Listing([], [])
    for path in _walk(root, set()) if root.is_dir() else [root]:
        (listing.images if _is_image(path) else listing.others).append(path)
    return listing


def visible_entries(folder: Path) -> List["os.DirEntry[str]"]:
    """What one folder holds that is not hidden, in natural order."""
    with _reading(folder), os.scandir(folder) as entries:
        visible = [one for one in entries if one.name[0] != "." and one.name != "__MACOSX"]
    return sorted(visible, key=lambda entry: natural_order(entry.name))


def first_image(folder: Path) -> Optional[Path]:
    return next((path for path in _walk(folder, set()) if _is_image(path)), None)


def natural_order(path: Place) -> Tuple[List[Union[str, int]], str]:
    """A sort key that puts 2.png before 10.png."""
    pieces = re.split(r"([0-9]+)", str(path).casefold())
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], str(path)


def read_image(path: Path, channels: int) -> np.ndarray:
    """Decodes a file to uint8 [height, width, channels], for 1 (grey) or 3 (RGB) channels."""
    return image_pixels(open_image(path), channels, path)


def open_image(path: Place, content: Optional[bytes] = None) -> Image.Image:
    """Decodes a whole file and turns it upright. The result keeps its mode and `format`.

    If the file's `content` is given, `path` only names it in messages.
    """
    file = path if content is None else io.BytesIO(content)
    with _reading(path, content), Image.open(file, formats=FORMATS) as stored:
        if stored.width * stored.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        # A camera's JPEG may carry a preview as a second frame, which is no loss.
        if getattr(stored, "n_frames", 1) > 1 and stored.format != "MPO":
            raise DataError(f"{path}: holds several frames. Save each as a file of its own.")
        stored.load()
        upright = ImageOps.exif_transpose(stored)
        upright.format = "JPEG" if stored.format == "MPO" else stored.format
        return upright


def image_pixels(image: Image.Image, channels: int, path: Place) -> np.ndarray:
    """Converts an opened image as `read_image` does. Transparency is ignored."""
    if is_deep(image):
        values, white = deep_values(image, path)
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    with _reading(path):
        if image.mode == "P":
            image = image.convert("RGBA")  # Pillow warns about any other way out of a palette.
        return np.atleast_3d(np.asarray(image.convert("L" if channels == 1 else "RGB")))


def is_deep(image: Image.Image) -> bool:
    """Whether this is a grey image of more than 8 bits, which Pillow's `convert` would clip."""
    return image.mode == "F" or image.mode.startswith("I")


def deep_values(image: Image.Image, path: Place) -> Tuple[np.ndarray, float]:
    """The values of a deep image, and the one that stands for white."""
    values = np.asarray(image, np.float32)
    white = 1.0 if image.mode == "F" else 65535.0
    if not 0 <= values.min() <= values.max() <= white:
        raise DataError(
            f"{path}: has values from {values.min():g} to {values.max():g}, but this type of "
            f"image must lie between 0 and {white:g}. Scale it, or save it with 8 or 16 bits."
        )
    return values, white


@contextlib.contextmanager
def quiet_decoders() -> Iterator[None]:
    """Hides Pillow's remarks on files that we either read or refuse. Not for worker threads."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


@contextlib.contextmanager
def _reading(path: Place, content: Optional[bytes] = None) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Image.DecompressionBombError:
        raise DataError(
            f"{path}: has more than {MAX_PIXELS:,} pixels (8192 x 8192). Cut it into parts."
        ) from None
    except UnidentifiedImageError:
        cause = f"is not an image in a known format ({', '.join(FORMATS)})"
        size = os.path.getsize(path) if content is None else len(content)
        raise DataError(f"{path}: {cause if size else 'is empty'}.") from None
    except (OSError, SyntaxError, ValueError, EOFError, TypeError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise DataError(f"{path}: cannot be read: {cause}.") from None


def _walk(folder: Path, ancestors: Set[str]) -> Iterator[Path]:
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    for entry in visible_entries(folder):
        path = folder / entry.name
        if entry.is_dir():
            yield from _walk(path, ancestors | {real})
        elif entry.is_file() or not path.exists():  # A dead link is reported when it is read.
            yield path


def _is_image(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES:
        return True
    if suffix == ".partial":  # Still being written.
        return False
    try:
        with Image.open(path, formats=FORMATS):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
