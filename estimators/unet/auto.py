"""`--preset auto`: the rules by which the data decides the recipe. docs/unet.md explains them."""

import math
from typing import Callable, Dict, NamedTuple, Sequence

import numpy as np
from PIL import Image

from gradwire.errors import SetupError
from gradwire.estimators.unet import encoder
from gradwire.models import resnet_unet
from gradwire.models.unet import SIZE_MULTIPLE
from gradwire.pipelines.segmentation.crops import outline
from gradwire.pipelines.segmentation.samples import (
    DEFECT_LEVEL,
    Sample,
    SegmentationSet,
    usual_validation_share,
)
from gradwire.training.params import Params
from gradwire.training.task import Choice, Constraints

SHRINKS = (1.25, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0)

_MEASURED_IMAGES, _MEASURED_SIDE = 60, 768
_COARSE_SHRINK = 32
_MOST_LOST_DETAIL, _LEAST_WIDTH = 0.125, 2.0
_SMALLEST_CROP, _LARGEST_CROP = 64, 128
_MOST_GRAIN = 1.1
_STEPS_PER_ROOT, _MOST_STEPS = 110, 2000
_SMALL_NETWORK_FACTOR = 2.5  # Its steps are that much quicker.
_AS_BEFORE = "as in the model that it starts from"


class Measures(NamedTuple):
    """Of one image with a defect."""

    side: float
    """Its shorter one."""

    width: float
    """Of the defect: twice its area over its outline."""

    grain: float
    """How many times stronger the texture is along one axis than along the other."""

    lost_detail: Sequence[float]
    """The share of the defect's contrast that each of `SHRINKS` removes."""


def choose(
    images: Callable[[int], SegmentationSet], params: Params, given: Constraints
) -> Dict[str, Choice]:
    """`images` opens the data with a number of channels. Held-out images are not measured."""
    choices: Dict[str, Choice] = {}

    def decide(name: str, value: object, reason: str) -> None:
        choices[name] = Choice(params[name] if name in given.names else value, reason)

    start = given.start or {}
    channels = (params if "input_channels" in given.names else start).get("input_channels")
    data = images(channels or 1)
    if channels:
        decide("input_channels", channels, _AS_BEFORE)
    elif data.loses_colour:
        decide("input_channels", 3, "the images have colour")
        data = images(3)
    else:
        decide("input_channels", 1, "the images are grey")
    defective = [sample for sample in data.training if sample.defective]
    if not defective:
        return choices
    spread = np.unique(np.linspace(0, len(defective) - 1, _MEASURED_IMAGES).astype(int))
    measures = Measures(*map(np.array, zip(*(measure(defective[index]) for index in spread))))

    if start.get("unet_variant") in resnet_unet.VARIANTS:
        decide("shrink", start["shrink"], _AS_BEFORE)
    else:
        decide("shrink", *_shrink(measures))
    side = np.median(measures.side) / choices["shrink"].value
    crop = int(np.clip(round(side / SIZE_MULTIPLE) * SIZE_MULTIPLE, _SMALLEST_CROP, _LARGEST_CROP))
    decide("crop_size", crop, f"the median image is then {side:.0f} pixels across")
    pixels = params["batch_size"] * _LARGEST_CROP**2
    batch = min(pixels // choices["crop_size"].value ** 2, 2 * params["batch_size"])
    decide(
        "batch_size", max(batch, 2), "on each rank, so that a step costs about the same at any crop"
    )
    # Every rank needs a batch in each epoch.
    needed = math.ceil(2 * choices["batch_size"].value * given.ranks / len(defective))
    if needed > params["crops_per_image"]:
        decide("crops_per_image", needed, "there are few defective images for so many ranks")
    decide("augmentation", *_augmentation(float(np.median(measures.grain))))
    if "input_normalization" in start:
        decide("input_normalization", start["input_normalization"], _AS_BEFORE)
    else:
        decide(
            "input_normalization", params["input_normalization"], "exposure then does not matter"
        )
    variant = params["unet_variant"] if "unet_variant" in given.names else None
    if given.start is not None:
        decide("encoder", encoder.NONE, "--init-from gives the weights")
        decide("unet_variant", start.get("unet_variant", params["unet_variant"]), _AS_BEFORE)
    elif variant in (None, resnet_unet.PRETRAINED):
        decide("encoder", *(_encoder() if "encoder" not in given.names else (None, "")))
        decide("unet_variant", *_network(choices["encoder"].value))

    share = usual_validation_share(len(defective))
    if share:
        reason = "these training images, or the data's own, choose the threshold and smallest area"
    else:
        reason = f"{len(defective)} defective image(s) are too few to spare any for a threshold"
    decide("validation_share", share, reason)
    steps = round(_STEPS_PER_ROOT * math.sqrt(len(defective)), -2)
    steps = int(np.clip(steps, params["steps"], _MOST_STEPS))
    if choices.get("unet_variant", (variant,))[0] == resnet_unet.SMALL:
        steps = round(_SMALL_NETWORK_FACTOR * steps)
    decide("steps", steps, f"for {len(defective):,} defective training image(s)")
    length = choices["steps"].value
    if given.epochs:
        kept = len(defective) * (1 - (choices["validation_share"].value or 0))
        crops = given.epochs * kept * max(needed, params["crops_per_image"])
        length = int(crops // (choices["batch_size"].value * given.ranks))
        del choices["steps"]
    decide("learning_rate_decay_steps", max(length, 1), "the rate falls to its minimum by the end")
    return choices


def measure(sample: Sample) -> Measures:
    image, mask = sample.load()
    levels = sample.levels(mask)
    edge = outline(levels)
    width = 2 * np.count_nonzero(levels >= DEFECT_LEVEL) / max(np.count_nonzero(edge), 2)
    centre = np.unravel_index((edge if edge.any() else levels).argmax(), levels.shape)
    corner = [max(at - _MEASURED_SIDE // 2, 0) for at in centre]
    window = tuple(slice(start, start + _MEASURED_SIDE) for start in corner)
    grey, defect = image[window].mean(axis=2, dtype=np.float32), levels[window] >= DEFECT_LEVEL

    def loss(shrink: float) -> float:
        size = grey.shape[::-1]
        small = Image.fromarray(grey).resize(
            [max(round(side / shrink), 1) for side in size], Image.BILINEAR
        )
        return float(np.square(np.asarray(small.resize(size, Image.BICUBIC)) - grey)[defect].mean())

    contrast = max(loss(_COARSE_SHRINK), 1e-6)
    slopes = [np.abs(np.diff(grey, axis=axis)).sum() + 1 for axis in (0, 1)]
    lost = [loss(shrink) / contrast for shrink in SHRINKS]
    return Measures(min(mask.shape), width, max(slopes) / min(slopes), lost)


def _shrink(measures: Measures) -> Choice:
    """As far as the defects allow, since the network then sees more for the same work."""
    side, width = np.median(measures.side), np.percentile(measures.width, 25)
    chosen = 1.0
    for shrink, lost in zip(SHRINKS, np.median(measures.lost_detail, axis=0)):
        if lost > _MOST_LOST_DETAIL:
            return Choice(
                chosen, f"at {shrink:g}, the defects would lose {lost:.0%} of their contrast"
            )
        if width / shrink < _LEAST_WIDTH:
            return Choice(chosen, f"the thinner defects are only {width:.1f} pixels wide")
        if side / shrink < _LARGEST_CROP - SIZE_MULTIPLE:
            return Choice(chosen, f"the median image is only {side:.0f} pixels across")
        chosen = shrink
    return Choice(chosen, f"the images are large, and the thinner defects {width:.0f} pixels wide")


def _augmentation(grain: float) -> Choice:
    also = "size, tone and sharpness vary too"
    if grain > _MOST_GRAIN:
        return Choice(
            "flips", f"the texture is {grain:.2f}x as strong one way, so no turns; {also}"
        )
    return Choice("flips_and_turns", f"the texture has no direction; {also}")


def _network(source: str) -> Choice:
    if source == encoder.NONE:
        return Choice(
            resnet_unet.SMALL, "without an encoder, a small network learns more in the time"
        )
    return Choice(resnet_unet.PRETRAINED, "it fits the encoder")


def _encoder() -> Choice:
    try:
        encoder.locate(encoder.PUBLISHED)
    except SetupError as error:
        remedy = "--set encoder=FOLDER takes a copy from disk."
        return Choice(encoder.NONE, f"it trains from nothing, which finds less. {error} {remedy}")
    return Choice(encoder.PUBLISHED, "pretrained on ImageNet, from the Hugging Face Hub")
