"""Finding image files, and decoding them by their content into upright uint8 arrays."""

import contextlib
import importlib.util
import io
import os
import re
import struct
import warnings
from pathlib import Path
from typing import Iterable, Iterator, List, NamedTuple, Optional, Set, Tuple, Union

import numpy as np
from PIL import Image, JpegImagePlugin, TiffImagePlugin, UnidentifiedImageError

from gradwire.errors import DataError, SetupError

MAX_PIXELS = 8192 * 8192

Place = Union[Path, str]
"""What messages call an image: its file, or a record in one."""

FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "GIF", "WEBP", "PPM")
JPEG_SUFFIXES = frozenset({".jpg", ".jpeg", ".jpe", ".jfif"})
IMAGE_SUFFIXES = JPEG_SUFFIXES | {
    ".png", ".bmp", ".tif", ".tiff", ".gif", ".webp", ".pbm", ".pgm", ".ppm", ".pnm",
}  # fmt: skip

_ORIENTATION, _SUBFILE_TYPE, _BITS_PER_SAMPLE, _PHOTOMETRIC = 274, 254, 258, 262  # TIFF's tags.
_REDUCED_PAGE, _MIN_IS_WHITE = 1, 0
_TURNS = {
    2: Image.FLIP_LEFT_RIGHT, 3: Image.ROTATE_180, 4: Image.FLIP_TOP_BOTTOM, 5: Image.TRANSPOSE,
    6: Image.ROTATE_270, 7: Image.TRANSVERSE, 8: Image.ROTATE_90,
}  # fmt: skip
# Pillow keeps the high byte of 16-bit colour. Told of the other byte order, it keeps the low one.
_OTHER_BYTE_ORDER = {"16B": "16L", "16L": "16B", "16N": "16B"}
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError, TypeError, struct.error)

# Pillow knows 16-bit min-is-white in one byte order only.
TiffImagePlugin.OPEN_INFO.setdefault((b"MM", _MIN_IS_WHITE, (1,), 1, (16,), ()), ("I;16B", "I;16B"))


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


def image_names(entries: Iterable["os.DirEntry[str]"]) -> List[str]:
    """Of those whose suffix says that they are images."""
    return [one.name for one in entries if os.path.splitext(one.name)[1].lower() in IMAGE_SUFFIXES]


def natural_order(path: Place) -> Tuple[List[Union[str, int]], str]:
    """A sort key that puts 2.png before 10.png."""
    pieces = re.split(r"([0-9]+)", str(path).casefold())
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], str(path)


def read_image(path: Place, channels: int, content: Optional[bytes] = None) -> np.ndarray:
    """Decodes a file to uint8 [height, width, channels], for 1 (grey) or 3 (RGB) channels."""
    return image_pixels(open_image(path, content), channels, path)


def skimage_photograph(name: str, channels: int) -> np.ndarray:
    """Reads the package's file, since importing skimage.data is slow and may create a cache."""
    package = importlib.util.find_spec("skimage")
    path = Path(package and package.origin or "").parent / "data" / f"{name}.png"
    if package is None or not path.is_file():
        raise SetupError(
            f"The default data needs {name}.png from scikit-image. Install scikit-image 0.19, or "
            "give --data."
        )
    return read_image(path, channels)


@contextlib.contextmanager
def stored_image(path: Place, content: Optional[bytes] = None) -> Iterator[Image.Image]:
    """A file's one picture, not yet decoded. If `content` is given, `path` only names it."""
    with _reading(path, content), _identify(path, content) as stored:
        # A camera's JPEG may carry a preview as a second frame, which is no loss.
        if getattr(stored, "n_frames", 1) > 1 and stored.format != "MPO":
            pages = _full_pages(stored) if stored.format == "TIFF" else []
            if len(pages) != 1:
                raise DataError(f"{path}: holds several frames. Save each as a file of its own.")
            stored.seek(pages[0])
        if stored.width * stored.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield stored


def orientation(stored: Image.Image) -> int:
    """EXIF's number, from 1 (upright) to 8. As in a viewer, an unreadable one counts as 1."""
    try:
        number = stored.getexif().get(_ORIENTATION)
    except _DAMAGE:
        return 1
    return number if number in _TURNS else 1


def open_image(
    path: Place, content: Optional[bytes] = None, low_bytes: bool = False
) -> Image.Image:
    """Decodes a whole file as a viewer shows it. The result keeps its `format`."""
    with stored_image(path, content) as stored:
        if low_bytes:
            stored.tile = _tiles_of_low_bytes(stored)
        stored.load()
        if stored.format == "TIFF":  # Pillow has turned it while loading.
            image = _deep_tiff(stored) if is_deep(stored) else stored.copy()
        else:
            turn = _TURNS.get(orientation(stored))
            image = stored.copy() if turn is None else stored.transpose(turn)
        image.format = "JPEG" if stored.format == "MPO" else stored.format
        return image


def image_pixels(image: Image.Image, channels: int, path: Place) -> np.ndarray:
    """Converts an opened image as `read_image` does. Transparency is ignored."""
    if is_deep(image):
        values, white = deep_values(image, path)
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    with _reading(path):
        if image.mode == "P":
            image = image.convert("RGBA")  # Pillow warns about any other way out of a palette.
        return np.atleast_3d(np.asarray(image.convert("L" if channels == 1 else "RGB")))


def as_image(pixels: np.ndarray) -> Image.Image:
    """Pillow takes grey pixels only without their axis of channels."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def as_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def is_deep(image: Image.Image) -> bool:
    """Whether this is a grey image of more than 8 bits, which Pillow's `convert` would clip."""
    return image.mode == "F" or image.mode.startswith("I")


def deep_values(image: Image.Image, path: Place) -> Tuple[np.ndarray, float]:
    """The values of a deep image, and the one that stands for white."""
    values = np.asarray(image, np.float32)
    white = image.info.get("white", 1.0 if image.mode == "F" else 65535.0)
    if not 0 <= values.min() <= values.max() <= white:
        raise DataError(
            f"{path}: has values from {values.min():g} to {values.max():g}, but this type of "
            f"image must lie between 0 and {white:g}. Scale it, or save it with 8 or 16 bits."
        )
    return values, white


def own_values(path: Place, content: Optional[bytes] = None) -> Optional[np.ndarray]:
    """float32 [height, width, channels] as stored, or None unless it has more than 8 bits."""
    with stored_image(path, content) as stored:
        is_deep_colour = bool(_tiles_of_low_bytes(stored))
        if not (is_deep_colour or is_deep(stored)):
            return None
    values = np.atleast_3d(np.asarray(open_image(path, content), np.float32))
    if is_deep_colour:
        values = (256 * values + np.asarray(open_image(path, content, low_bytes=True)))[..., :3]
    if not np.isfinite(values).all():
        raise DataError(f"{path}: has a NaN or an infinity.")
    return values


def _tiles_of_low_bytes(stored: Image.Image) -> List[tuple]:
    """Empty unless it is a PNG or a TIFF in 16-bit colour."""
    if stored.format not in ("PNG", "TIFF"):
        return []
    tiles = []
    for *place, arguments in stored.tile:
        raw_mode, *rest = [arguments] if isinstance(arguments, str) else arguments
        bands, _, depth = raw_mode.partition(";")
        if bands in ("RGB", "RGBA", "RGBX") and depth in _OTHER_BYTE_ORDER:
            tiles.append((*place, (f"{bands};{_OTHER_BYTE_ORDER[depth]}", *rest)))
    return tiles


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
    except _DAMAGE as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise DataError(f"{path}: cannot be read: {cause}.") from None


class _JpegWithoutResolution(JpegImagePlugin.JpegImageFile):
    """Pillow looks for the resolution in EXIF, and disowns the file if that is damaged."""

    def _open(self) -> None:
        self.info["dpi"] = (72, 72)
        super()._open()


def _identify(path: Place, content: Optional[bytes]) -> Image.Image:
    try:
        return Image.open(path if content is None else io.BytesIO(content), formats=FORMATS)
    except UnidentifiedImageError:
        with contextlib.suppress(SyntaxError):
            return _JpegWithoutResolution(path if content is None else io.BytesIO(content))
        raise


def _full_pages(tiff: Image.Image) -> List[int]:
    """The pages that are not thumbnails: marked as such, or at most half as long as another."""
    sides = {}
    for page in range(tiff.n_frames):
        tiff.seek(page)
        if not tiff.tag_v2.get(_SUBFILE_TYPE, 0) & _REDUCED_PAGE:
            sides[page] = max(tiff.size)
    longest = max(sides.values(), default=0)
    return [page for page, side in sides.items() if 2 * side > longest + 1]


def _deep_tiff(tiff: Image.Image) -> Image.Image:
    """Beyond 8 bits, Pillow leaves it to us which value is white."""
    values, bits = np.asarray(tiff), tiff.tag_v2[_BITS_PER_SAMPLE][0]
    if tiff.mode == "F":
        white = 1
    elif bits == 32:  # No camera fills 32 bits: these are 8 or 16, saved from a wider array.
        white = 255 if values.max() <= 255 else 65535
    else:
        white = 2**bits - 1
    is_inverted = tiff.tag_v2.get(_PHOTOMETRIC) == _MIN_IS_WHITE
    image = Image.fromarray(white - values) if is_inverted else tiff.copy()
    image.info["white"] = white
    return image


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
        with _identify(path, None):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
