"""What each classifier takes as input. Reading this imports no network, and not TensorFlow."""

from typing import Dict, NamedTuple

from gradwire.arguments import require_choice

RESNETS = tuple(f"resnet_v{version}_{depth}" for version in (1, 2) for depth in (50, 101, 152, 200))


class ImageSizes(NamedTuple):
    """The side of the square images that a network was designed for, and the least that works."""

    image_size: int
    smallest_size: int
    preprocessing: str
    channels: int = 3


CLASSIFIERS: Dict[str, ImageSizes] = {
    "allcnn": ImageSizes(32, 8, "none"),
    "mnist": ImageSizes(28, 4, "none", channels=1),
    "inception_v1": ImageSizes(224, 193, "inception"),
    "inception_v2": ImageSizes(224, 32, "inception"),
    "inception_v3": ImageSizes(299, 75, "inception"),
    **{name: ImageSizes(224, 32, "vgg" if "_v1_" in name else "inception") for name in RESNETS},
    **{name: ImageSizes(224, 224, "vgg") for name in ("vgg_a", "vgg_16", "vgg_19")},
    "alexnet_v2": ImageSizes(224, 195, "inception"),
    "overfeat": ImageSizes(231, 231, "inception"),
}


def inputs_of(name: str) -> ImageSizes:
    require_choice("The classifier", name, CLASSIFIERS)
    return CLASSIFIERS[name]
