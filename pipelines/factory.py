"""Opens any kind of data, with any preprocessing, as an `ExampleSource`."""

import os
from pathlib import Path
from typing import Any, Callable, NamedTuple, Optional, Sequence, Union

from gradwire import arguments
from gradwire.errors import DataError, UsageError
from gradwire.files import user_path
from gradwire.pipelines.classification.arrays import ArrayImages
from gradwire.pipelines.classification.formats import find_images
from gradwire.pipelines.classification.labelled import LabelledImages
from gradwire.pipelines.classification.preprocessing import (
    PHOTO_SIZE,
    ImageSource,
    Preprocessing,
    choose_preprocessing,
)
from gradwire.pipelines.classification.slim_images import SlimImages
from gradwire.pipelines.segmentation.crops import CropOptions, CropSource
from gradwire.pipelines.segmentation.folder import FolderOptions, open_folder
from gradwire.pipelines.segmentation.pairing import has_masks
from gradwire.pipelines.source import ExampleSource
from gradwire.pipelines.user_functions import FunctionImageSource, FunctionMaskSource

_CIFAR_SIZE = 32
_LARGEST_SIZE = 4096
_CROPS = CropOptions(size=64, per_image=16, defect_share=0.75, augmentation="flips")


class OpenedSource(NamedTuple):
    source: ExampleSource
    description: str

    skipped: Sequence[str]
    """One message for each fault that was passed over while the index was made."""

    class_names: Sequence[str]


class _SourceOptions(NamedTuple):
    held_out: bool = False
    """Gives the validation or test split. Labelled images without a split have none held out."""

    training: bool = True
    """Whether a built-in preprocessing augments."""

    preprocessing: Union[None, str, Callable[..., object]] = None
    """A name; None, to choose one by the images' shape; or a function in TensorFlow ops,
    `(image, seed) -> image` or `(image, mask, seed) -> (image, mask)`."""

    image_size: Optional[int] = None
    channels: Optional[int] = None
    fast_mode: bool = True
    skip_bad_records: bool = False


def open_source(data: object, **keywords: Any) -> OpenedSource:
    """Indexes `data`, and joins it to its preprocessing. The keywords are `_SourceOptions`.

    `data` is a path or a glob pattern, a `slim.dataset.Dataset`, an (images, labels) pair of
    arrays, a `LabelledImages`, or an `ExampleSource`, which is used as it is.
    """
    options = _SourceOptions(**keywords)
    if isinstance(data, ExampleSource):
        return OpenedSource(data, f"{type(data).__name__}: {len(data):,} examples", (), ())
    image_size = options.image_size
    if image_size is not None:
        arguments.whole("The image size", image_size, 1, _LARGEST_SIZE)
    if options.channels not in (None, 1, 3):
        raise UsageError(f"Images have 1 channel (grey) or 3 (RGB), got {options.channels!r}.")
    if isinstance(data, (str, os.PathLike)):
        if not os.fspath(data):
            raise UsageError("The data's path is empty.")
        path = user_path(data)
        opener = _open_masks if path.is_dir() and has_masks(path) else _open_files
        opened = opener(path, options)
    else:
        opened = _open_object(data, options)
    made = opened.source.signature["image"][1]
    if image_size is not None and made.count(image_size) < 2:
        raise UsageError(
            f"image_size is {image_size}, but the preprocessing function makes images of shape "
            f"{list(made)}. With a function, leave image_size out."
        )
    return opened


def _open_files(path: Path, options: _SourceOptions) -> OpenedSource:
    found = find_images(path, options.skip_bad_records).stretched()
    training, held_out = found.given_splits()
    images = held_out if options.held_out else training
    if images is None:
        raise DataError(f"{path}: has no validation or test split beside its training images.")
    description = found.describe(training, held_out)
    return OpenedSource(_source(images, options), description, found.skipped, found.class_names)


def _open_object(data: object, options: _SourceOptions) -> OpenedSource:
    if options.held_out:
        raise UsageError("Only files have a held-out split. Give the held-out images themselves.")
    skipped: Sequence[str] = ()
    names: Sequence[str] = ()
    if isinstance(data, LabelledImages):
        kind, images = type(data).__name__, data
    elif hasattr(data, "data_sources") and hasattr(data, "decoder"):
        kind, images = "tf-slim Dataset", SlimImages(data, options.skip_bad_records)
        skipped, names = images.skipped, images.class_names
    elif isinstance(data, (tuple, list)) and len(data) == 2 and not isinstance(data[0], str):
        kind, images = "arrays", ArrayImages(*data)
        names = [str(label) for label in range(images.num_classes)]
    else:
        raise UsageError(
            "The data must be a path or a pattern, a tf-slim Dataset, an (images, labels) pair, a "
            f"LabelledImages or an ExampleSource, got a {type(data).__name__}."
        )
    if not len(images):
        raise DataError(f"{kind}: there are no images.")
    return OpenedSource(_source(images, options), f"{kind}: {len(images):,} images", skipped, names)


def _source(images: LabelledImages, options: _SourceOptions) -> ExampleSource:
    channels = options.channels or (images.shape[2] if images.shape else 3)
    if callable(options.preprocessing):
        return FunctionImageSource(images, options.preprocessing, channels)
    name, size = choose_preprocessing(images.shape)
    if options.preprocessing is not None:
        name, size = options.preprocessing, PHOTO_SIZE
        if name in ("cifar", "none") and images.shape:
            size = max(images.shape[:2])
        elif name == "cifar":
            size = _CIFAR_SIZE
    size = options.image_size or size
    return ImageSource(
        images, Preprocessing(name, size, channels, options.training, options.fast_mode)
    )


def _open_masks(path: Path, options: _SourceOptions) -> OpenedSource:
    preprocessing, channels = options.preprocessing, options.channels or 1
    if not callable(preprocessing) and preprocessing not in (None, "none"):
        raise UsageError(
            f"{path} holds images with masks, which take no preprocessing {preprocessing!r}. Leave "
            "it out for flipped crops, or give none or a function."
        )
    found = open_folder(path, FolderOptions(channels, skip_bad_records=options.skip_bad_records))
    samples = found.held_out if options.held_out else found.training
    source: ExampleSource
    if callable(preprocessing):
        source = FunctionMaskSource(samples, preprocessing, channels)
    else:
        crops = _CROPS._replace(size=options.image_size or _CROPS.size)
        if preprocessing == "none" or not options.training:
            crops = crops._replace(augmentation="none")
        source = CropSource(samples, channels, crops)
    return OpenedSource(source, found.description, found.skipped, ("clean", "defective"))
