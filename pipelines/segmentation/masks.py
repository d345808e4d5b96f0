"""What a mask file holds, and what can be measured in it. `mask_rules` says what that means."""

from pathlib import Path
from typing import NamedTuple, Optional, Tuple

import numpy as np
from PIL import Image

from gradwire.errors import DataError
from gradwire.pipelines.io.image_files import deep_values, is_deep, open_image, read_image

JPEG_NOISE = 32
VOC_IGNORE = "VOC's cream"
GREY_CREAM = "220"  # What VOC's cream becomes when a mask is saved in grey.
MARKS = (VOC_IGNORE, "65535", "255", "white", GREY_CREAM)
"""What may stand for "ignore". Of those in a data set, only the first does."""

VOC_IGNORE_COLOUR = (224, 224, 192)
_MOST_FLAT_COLOURS = 32
_WIDEST_OUTLINE = 8
_PATCH_SIDE = 5


class Mask(NamedTuple):
    """A decoded file. The arrays are [height, width], but for `colours`."""

    levels: np.ndarray
    """The brightest channel, or 0 where it is transparent: uint8, uint16, or floats up to 1."""

    lossy: bool = False
    coloured: bool = False
    colours: Optional[np.ndarray] = None
    alpha: Optional[np.ndarray] = None
    indices: Optional[np.ndarray] = None

    @property
    def transparent(self) -> bool:
        """Whether the opacity shows the shapes. One opacity over shapes on black does not."""
        if self.alpha is None or self.alpha.min() == 255:
            return False
        return bool(self.alpha.min() < max(self.alpha.max(), 1) or self.levels.all())

    def grey(self) -> np.ndarray:
        """The levels as they look on black."""
        if not self.transparent:
            return self.levels
        return (self.levels.astype(np.uint16) * self.alpha // 255).astype(np.uint8)

    def packed_colours(self) -> np.ndarray:
        """0xRRGGBB, and 0 where it is transparent."""
        if self.colours is None:
            return self.levels.astype(np.int32) * 0x010101
        return pack_colours(self.colours) * (self.levels > 0)

    def black_paint(self) -> np.ndarray:
        return (self.levels == 0) & (np.asarray(self.alpha) >= 128)

    def marked(self, mark: str, by_palette: bool) -> np.ndarray:
        """Where the file has one of `MARKS`."""
        if mark.isdigit():
            numbers = self.indices if by_palette else self.grey()
            if numbers is not None:
                return numbers == int(mark)
        elif self.colours is not None:
            colour = VOC_IGNORE_COLOUR if mark == VOC_IGNORE else (255, 255, 255)
            red, green, blue = (self.colours[..., at] == colour[at] for at in range(3))
            return red & green & blue & (self.levels > 0)
        return np.zeros(self.levels.shape, bool)


class Edges(NamedTuple):
    """Counts of pixels, which add up over masks. An inner pixel is neither 0 nor the mark."""

    inner: int = 0
    marked: int = 0

    slopes: int = 0
    """Inner pixels between a darker and a brighter one."""

    repeats: int = 0
    """Pairs of equal inner pixels that touch."""

    inner_by_zero: int = 0
    inner_by_mark: int = 0
    mark_by_zero: int = 0

    @property
    def are_soft(self) -> bool:
        """Whether the inner values are ramps or specks, and not regions with a number."""
        is_ramp = 4 * self.slopes > max(self.inner_by_zero, self.inner_by_mark)
        return is_ramp or (self.marked > 0 and 4 * self.repeats < 3 * self.inner)

    @property
    def are_outlined(self) -> bool:
        """Whether the mark is a thin line between the regions and the background."""
        surrounds = 2 * self.inner_by_zero < self.inner_by_mark <= 8 * self.mark_by_zero
        return surrounds and self.marked <= _WIDEST_OUTLINE * self.inner_by_mark


class MaskSurvey(NamedTuple):
    """What one mask tells of its data set's convention."""

    path: Path
    dtype: np.dtype
    lossy: bool
    coloured: bool
    transparent: bool
    has_ink: bool
    has_black_paint: bool

    values: np.ndarray
    """Those in use. Of paint on transparency, they are its opacities."""

    indices: Optional[np.ndarray]
    first_colour: Optional[Tuple[int, ...]]
    mark: Optional[str]
    edges: Edges
    pixels: int
    black: int
    bright: int

    dim: int
    """The pixels of even patches that are not black, but too dark to count as bright."""


def pack_colours(colours: np.ndarray) -> np.ndarray:
    return colours.astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32)


def decode_mask(path: Path) -> Mask:
    image = open_image(path)
    lossy = image.format == "JPEG"
    if is_deep(image):
        if image.mode == "F" and image.getextrema()[1] > 1:
            image = image.convert("I")
            image.info.clear()
        values, _ = deep_values(image, path)
        return Mask(values if image.mode == "F" else values.astype(np.uint16))
    has_alpha = image.mode.endswith("A") or "transparency" in image.info
    if image.mode in ("1", "L") and not has_alpha:
        return Mask(np.asarray(image.convert("L")), lossy)
    rgba = np.asarray(image.convert("RGBA"))
    red, green, blue, alpha = np.moveaxis(rgba, 2, 0)
    levels = np.maximum(np.maximum(red, green), blue) * (alpha > 0)
    darkest = np.minimum(np.minimum(red, green), blue) * (alpha > 0)
    coloured = bool((levels - darkest).max() > (JPEG_NOISE if lossy else 0))
    indices = np.asarray(image) if image.mode == "P" else None
    has_alpha = has_alpha or alpha.min() < 255
    return Mask(levels, lossy, coloured, rgba[..., :3], alpha if has_alpha else None, indices)


def survey_mask(path: Path) -> MaskSurvey:
    mask = decode_mask(path)
    has_ink, transparent = bool(mask.levels.any()), mask.transparent
    is_paint = transparent and (mask.coloured or not has_ink)
    plane = np.asarray(mask.alpha) if is_paint else mask.grey()
    if plane.dtype.kind == "f":
        plane = np.rint(plane * 255).astype(np.uint8) if (plane % 1).any() else plane > 0
        plane = plane.astype(np.uint8)
    counts = _histogram(plane)
    values = np.flatnonzero(counts)
    marks = [mark for mark in MARKS if mask.coloured or mark.isdigit()]
    mark = next((mark for mark in marks if mask.marked(mark, mask.coloured).any()), None)
    edges = _edges(plane, mask.marked(mark or "255", mask.coloured))
    is_mid_toned = plane.dtype == np.uint8 and counts[32:224].sum() > 0.75 * plane.size
    if is_mid_toned and len(values) > _MOST_FLAT_COLOURS and edges.slopes > 0.05 * plane.size:
        raise DataError(f"{path}: is mostly mid-tones, like a photograph, and so is not a mask.")
    # Soft colours are cut at half the brightest, so one that is little above that is frayed too.
    white = 65535 if values[-1] > 255 else 255
    bright = int(values[-1] * 0.6) if mask.coloured and not is_paint else white // 2 + 1
    first_colour = None
    if mask.indices is not None and mask.colours is not None and not mask.indices.all():
        first_colour = tuple(mask.colours[divmod(mask.indices.argmin(), plane.shape[1])].tolist())
    return MaskSurvey(
        path=path,
        dtype=mask.levels.dtype,
        lossy=mask.lossy,
        coloured=mask.coloured,
        transparent=transparent,
        has_ink=has_ink,
        has_black_paint=transparent and bool(mask.black_paint().any()),
        values=values.astype(np.uint16),
        indices=None if mask.indices is None else np.flatnonzero(_histogram(mask.indices)),
        first_colour=first_colour,
        mark=mark,
        edges=edges,
        pixels=plane.size,
        black=int(counts[: JPEG_NOISE + 1 if mask.lossy else 1].sum()),
        bright=int(counts[bright:].sum()),
        dim=_dim_patches(plane, bright, mask.lossy) if counts[1:bright].any() else 0,
    )


def flat_share(path: Path) -> float:
    """The share of pixels at a file's darkest or brightest level: near 1 in a mask."""
    pixels = read_image(path, 1)
    return float(np.mean((pixels == pixels.min()) | (pixels == pixels.max())))


def is_drawing(path: Path) -> bool:
    """Whether a file shows shapes in a few flat colours, which no photograph does."""
    image = open_image(path)
    pixels = np.asarray(image if is_deep(image) or image.mode == "P" else image.convert("L"))
    is_flat = np.count_nonzero(pixels[:, 1:] == pixels[:, :-1]) > 0.75 * pixels.size
    return is_flat and image.format != "JPEG" and 1 < len(np.unique(pixels)) <= _MOST_FLAT_COLOURS


def _histogram(plane: np.ndarray) -> np.ndarray:
    if plane.dtype == np.uint8:  # Many times faster than NumPy.
        return np.array(Image.fromarray(plane).histogram())
    return np.bincount(plane.ravel())


def _edges(plane: np.ndarray, marked: np.ndarray) -> Edges:
    zero = plane == 0
    inner = ~(zero | marked)
    count = np.count_nonzero
    if not inner.any():
        return Edges(marked=count(marked))
    slopes = repeats = by_zero = by_mark = mark_by_zero = 0
    planes = plane, inner, zero, marked
    for values, is_inner, is_zero, is_marked in (planes, [one.T for one in planes]):
        rises, falls = values[1:] > values[:-1], values[1:] < values[:-1]
        slopes += count(is_inner[1:-1] & (rises[1:] & rises[:-1] | falls[1:] & falls[:-1]))
        repeats += count(is_inner[1:] & ~(rises | falls))
        by_zero += count(is_inner[1:] & is_zero[:-1]) + count(is_inner[:-1] & is_zero[1:])
        by_mark += count(is_inner[1:] & is_marked[:-1]) + count(is_inner[:-1] & is_marked[1:])
        mark_by_zero += count(is_marked[1:] & is_zero[:-1]) + count(is_marked[:-1] & is_zero[1:])
    repeats += count(inner[1:, 1:] & (plane[1:, 1:] == plane[:-1, :-1]))
    repeats += count(inner[1:, :-1] & (plane[1:, :-1] == plane[:-1, 1:]))
    return Edges(count(inner), count(marked), slopes, repeats, by_zero, by_mark, mark_by_zero)


def _dim_patches(plane: np.ndarray, bright: int, lossy: bool) -> int:
    low = high = plane
    for _ in range(_PATCH_SIDE - 1):
        low, high = np.minimum(low[1:], low[:-1]), np.maximum(high[1:], high[:-1])
        low, high = np.minimum(low[:, 1:], low[:, :-1]), np.maximum(high[:, 1:], high[:, :-1])
    least, ripple = (JPEG_NOISE // 4, JPEG_NOISE) if lossy else (1, 0)
    return np.count_nonzero((low >= least) & (low < bright) & (high - low <= ripple))
