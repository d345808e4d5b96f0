"""Where predicted masks go, and how they are written."""

import collections
from pathlib import Path
from typing import Dict, List, Optional, Sequence, Tuple

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from gradwire.errors import DataError, UsageError
from gradwire.files import atomic_write
from gradwire.pipelines.io.image_files import list_files, quiet_decoders
from gradwire.pipelines.segmentation.annotations.mvtec import is_mvtec_mask
from gradwire.pipelines.segmentation.pairing import without_masks

PROBABILITIES, OVERLAYS = EXTRAS = ("probabilities", "overlays")
"""Pictures that are written on request, each in a folder of its name."""

_MARK_KEY, _MARK = "Software", "gradwire predict"


def plan_predictions(path: Path, out: Path) -> List[Tuple[Path, Path]]:
    """Each image at or under `path`, with the file under `out` for its mask.

    `a/7.jpg` gives `a/7.png`, or `a/7.jpg.png` if another image would take that name too. The only
    files that may be replaced are earlier predictions. Those under `out` are not inputs either, so
    the plan is the same before, during and after a run.
    """
    if out.exists() and not out.is_dir():
        raise UsageError(f"--out must be a folder, but {out} is a file.")
    root, real_out = path if path.is_dir() else path.parent, out.resolve()
    with quiet_decoders():
        files = [
            file
            for file in list_files(path).images
            if not (real_out in file.resolve().parents and _is_prediction(file))
        ]
        images = [
            one for one in without_masks(root, files) if not is_mvtec_mask(one.relative_to(root))
        ]
    if not images:
        raise DataError(f"{path}: {'has no image files' if path.is_dir() else 'is not an image'}.")
    plan = list(zip(images, _target_names([image.relative_to(root) for image in images], out)))
    for image, target in plan:
        _require_replaceable(target, f"The mask of {image}")
    return plan


def plan_extras(images: Sequence[Path], out: Path, extras: Sequence[str]) -> List[Dict[str, Path]]:
    """For each image, by its relative name, the file of each of these `EXTRAS`."""
    plans: List[Dict[str, Path]] = [{} for _ in images]
    for name in extras:
        for image, plan, target in zip(images, plans, _target_names(list(images), out / name)):
            if image.parts[:-1] and image.parts[0].casefold() == name:
                raise UsageError(
                    f"--{name} needs that name for its folder, but the data has {image}."
                )
            _require_replaceable(target, f"A picture of {image}")
            plan[name] = target
    return plans


def _require_replaceable(target: Path, subject: str) -> None:
    if target.exists() and not _is_prediction(target):
        raise UsageError(
            f"{subject} would replace {target}, which is not an earlier prediction. Choose another "
            "--out."
        )


def write_png(target: Path, pixels: np.ndarray, palette: Optional[np.ndarray] = None) -> None:
    """Saves uint8 pixels, marked as a prediction."""
    picture = Image.fromarray(pixels)
    if palette is not None:
        picture.putpalette(palette.tobytes())
    marks = PngInfo()
    marks.add_text(_MARK_KEY, _MARK)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(target) as handle:
            picture.save(handle, "PNG", pnginfo=marks)
    except OSError as error:
        raise UsageError(
            f"Cannot write {target}: {error.strerror}. Choose another --out."
        ) from None


def _target_names(images: List[Path], out: Path) -> List[Path]:
    # Letter case is ignored, since the file system of `out` may ignore it.
    wanted = collections.Counter(str(image.with_suffix("")).casefold() for image in images)
    taken, targets = set(), []
    for image in images:
        name = str(image.with_suffix(""))
        if wanted[name.casefold()] > 1:
            name = str(image)
        while name.casefold() in taken:
            name += "_"
        taken.add(name.casefold())
        targets.append(out / f"{name}.png")
    return targets


def _is_prediction(path: Path) -> bool:
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return bool(image.info.get(_MARK_KEY) == _MARK)
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
