"""The built-in preprocessings, after those of tf-slim's image models."""

import dataclasses
import functools
from random import Random
from typing import Dict, Optional, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire import arguments, cc_ops
from gradwire.graphs import has_gpu
from gradwire.pipelines.classification import colours, windows
from gradwire.pipelines.classification.decoding import LUMA, record_pixels
from gradwire.pipelines.classification.labelled import LabelledImages, StoredExample
from gradwire.pipelines.classification.resampling import resample
from gradwire.pipelines.source import ExampleSource

PREPROCESSINGS = ("inception", "vgg", "cifar", "none")
PHOTO_SIZE = 224

_LARGEST_SMALL_SIDE = 64
_CIFAR_PADDING = 4
_VGG_MEANS = np.array([123.68, 116.78, 103.94], np.float32)


def choose_preprocessing(shape: Optional[Tuple[int, int, int]]) -> Tuple[str, int]:
    """The name and size that suit images of this shape. None stands for shapes that vary."""
    if shape is None or max(shape[:2]) > _LARGEST_SMALL_SIDE:
        return "inception", PHOTO_SIZE
    return "cifar" if shape[2] == 3 else "none", max(shape[:2])


@dataclasses.dataclass(eq=False)
class Preprocessing:
    """`apply` works on one example where it is read, and `normalize` on a batch in the model."""

    name: str
    size: int
    channels: int
    training: bool
    fast_mode: bool = True

    def __post_init__(self) -> None:
        arguments.require_choice("The preprocessing", self.name, PREPROCESSINGS)
        self._resample = functools.partial(resample, self.size, self.channels)

    def apply(self, record: StoredExample, seed: int) -> np.ndarray:
        """[size, size, channels], uint8 unless the record is float32. Pure, and thread-safe."""
        if self.training and self.name != "none":
            return self._augmented(record, Random(int(seed)))
        if self.name == "inception":
            return self._resample(record, windows.inception_evaluation)
        if self.name == "vgg":
            return self._resample(record, windows.vgg_evaluation)
        return np.array(self._whole(record), order="C")

    def normalize(self, images: tf.Tensor) -> tf.Tensor:
        """The network's float32 input, from a batch of uint8, or of float32 in which 1 is white."""
        images = tf.convert_to_tensor(images)
        white = 255.0 if images.dtype == tf.uint8 else 1.0
        with tf.name_scope("normalize"):
            images = tf.cast(images, tf.float32)
            if self.name == "inception":
                return images * (2 / white) - 1
            if self.name == "none":
                return images / white
            levels = images * (255 / white)
            if self.name == "vgg":
                return levels - self._vgg_means()
            mean, variance = tf.nn.moments(levels, axes=[-3, -2, -1], keep_dims=True)
            # The floor is that of `per_image_standardization`, and guards a uniform image.
            return (levels - mean) * tf.rsqrt(
                tf.maximum(variance, 1 / (self.size**2 * self.channels))
            )

    def normalize_quickly(self, images: tf.Tensor) -> tf.Tensor:
        """`normalize`, by a compiled op where that is faster. So it is not for exports."""
        if images.dtype != tf.uint8 or self.name not in ("inception", "vgg") or has_gpu():
            return self.normalize(images)
        scale, offsets = (2 / 255, -1) if self.name == "inception" else (1, -self._vgg_means())
        offsets = np.broadcast_to(offsets, 3).tolist()
        return cc_ops.load().gradwire_scale_bytes(images, scale=scale, offsets=offsets)

    def _vgg_means(self) -> np.ndarray:
        return _VGG_MEANS if self.channels == 3 else _VGG_MEANS @ LUMA

    def _augmented(self, record: StoredExample, random: Random) -> np.ndarray:
        flip = random.random() < 0.5
        if self.name == "vgg":
            return self._resample(record, functools.partial(windows.vgg_training, random), flip)
        if self.name == "cifar":
            pixels = self._whole(record)
            white = 255.0 if pixels.dtype == np.uint8 else 1.0
            shifted = _shifted(pixels[:, ::-1] if flip else pixels, random)
            return _as_type(colours.distort_cifar(shifted, white, random), pixels.dtype)
        tint = colours.inception_tint(random, self.fast_mode)
        choose = functools.partial(windows.inception_training, random)
        pixels = self._resample(record, choose, flip, tint)
        if self.fast_mode:
            return pixels
        return _as_type(colours.inception_contrast(pixels.astype(np.float32), random), pixels.dtype)

    def _whole(self, record: StoredExample) -> np.ndarray:
        pixels = record_pixels(record, self.channels)
        if pixels.shape[:2] == (self.size, self.size):
            return pixels
        return self._resample(record._replace(image=pixels), windows.whole)


class ImageSource(ExampleSource):
    """Gives an `image` in the type it is stored in, which `finish` normalizes, and a `label`."""

    def __init__(self, images: LabelledImages, preprocessing: Preprocessing) -> None:
        self.images = images
        self.preprocessing = preprocessing
        size = preprocessing.size
        self.signature = {
            "image": (images.dtype, (size, size, preprocessing.channels)),
            "label": (np.dtype(np.int64), ()),
        }

    def __len__(self) -> int:
        return len(self.images)

    def load(self, index: int, seed: int) -> Dict[str, np.ndarray]:
        record = self.images.read(index)._replace(recurs=self.preprocessing.training)
        image = self.preprocessing.apply(record, seed)
        return {"image": image, "label": np.array(record.label, np.int64)}

    def finish(self, batch: Dict[str, tf.Tensor]) -> Dict[str, tf.Tensor]:
        return {**batch, "image": self.preprocessing.normalize_quickly(batch["image"])}


def _shifted(pixels: np.ndarray, random: Random) -> np.ndarray:
    """A random crop of the image padded with black, as new float32 pixels."""
    side, _, channels = pixels.shape
    margin = _CIFAR_PADDING
    padded = np.zeros((side + 2 * margin, side + 2 * margin, channels), pixels.dtype)
    padded[margin:-margin, margin:-margin] = pixels
    top, left = random.randrange(2 * margin + 1), random.randrange(2 * margin + 1)
    return padded[top : top + side, left : left + side].astype(np.float32)


def _as_type(pixels: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype != np.uint8:
        return pixels
    pixels += 0.5
    # `clip` spends longer on its arguments than on a small image.
    return np.minimum(np.maximum(pixels, 0, out=pixels), 255, out=pixels).astype(np.uint8)
