"""The built-in preprocessings, after those of tf-slim's image models."""

import functools
from random import Random
from typing import Callable, Optional, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.errors import UsageError
from gradwire.pipelines.classification import colours, windows
from gradwire.pipelines.classification.decoding import LUMA, record_pixels
from gradwire.pipelines.classification.labelled import Record
from gradwire.pipelines.classification.resampling import resample

PREPROCESSINGS = ("inception", "vgg", "cifar", "none")
MAX_SIZE = 4096
PHOTO_SIZE = 224

_LARGEST_SMALL_SIDE = 64
_CIFAR_PADDING = 4
_VGG_MEANS = np.array([123.68, 116.78, 103.94], np.float32)


def choose_preprocessing(shape: Optional[Tuple[int, int, int]]) -> Tuple[str, int]:
    """The name and size that suit images of this shape. None stands for shapes that vary."""
    if shape is None or max(shape[:2]) > _LARGEST_SMALL_SIDE:
        return "inception", PHOTO_SIZE
    return "cifar" if shape[2] == 3 else "none", max(shape[:2])


class Preprocessing:
    """`apply` works on one example where it is read, and `normalize` on a batch in the model."""

    def __init__(
        self, name: str, size: int, channels: int, training: bool, fast_mode: bool = True
    ) -> None:
        if name not in PREPROCESSINGS:
            raise UsageError(
                f"There is no preprocessing {name!r}. Choose from {', '.join(PREPROCESSINGS)}."
            )
        if not isinstance(size, (int, np.integer)) or not 1 <= size <= MAX_SIZE:
            raise UsageError(f"The image size must be from 1 to {MAX_SIZE}, got {size!r}.")
        if channels not in (1, 3):
            raise UsageError(f"Images have 1 channel (grey) or 3 (RGB), got {channels!r}.")
        self.name = name
        self.size = int(size)
        self.channels = channels
        self.training = training
        self.fast_mode = fast_mode

    def apply(self, record: Record, seed: int) -> np.ndarray:
        """[size, size, channels], uint8 unless the record is float32. Pure, and thread-safe."""
        is_float = isinstance(record.image, np.ndarray) and record.image.dtype != np.uint8
        white = 1.0 if is_float else 255.0
        if self.training and self.name != "none":
            pixels = self._augmented(record, white, Random(int(seed)))
        elif self.name == "inception":
            pixels = self._resample(record, windows.inception_evaluation)
        elif self.name == "vgg":
            pixels = self._resample(record, windows.vgg_evaluation)
        else:
            pixels = self._whole(record)
        if is_float or pixels.dtype == np.uint8:
            return np.array(pixels, order="C")
        return _to_bytes(pixels)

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
                return levels - (_VGG_MEANS if self.channels == 3 else _VGG_MEANS @ LUMA)
            mean, variance = tf.nn.moments(levels, axes=[-3, -2, -1], keep_dims=True)
            # The floor is that of `per_image_standardization`, and guards a uniform image.
            return (levels - mean) * tf.rsqrt(
                tf.maximum(variance, 1 / (self.size**2 * self.channels))
            )

    def _augmented(self, record: Record, white: float, random: Random) -> np.ndarray:
        if self.name == "cifar":
            pixels = colours.distort_cifar(_shifted(self._whole(record), random), white, random)
        elif self.name == "vgg":
            pixels = self._resample(record, functools.partial(windows.vgg_training, random))
        else:
            pixels = self._resample(record, functools.partial(windows.inception_training, random))
            pixels = colours.distort_inception(pixels, white, random, self.fast_mode)
        return pixels[:, ::-1] if random.random() < 0.5 else pixels

    def _resample(self, record: Record, choose: Callable[[int, int], windows.Window]) -> np.ndarray:
        return resample(record, choose, self.size, self.channels)

    def _whole(self, record: Record) -> np.ndarray:
        pixels = record_pixels(record, self.channels)
        if pixels.shape[:2] == (self.size, self.size):
            return pixels
        return self._resample(record._replace(image=pixels), windows.whole)


def _shifted(pixels: np.ndarray, random: Random) -> np.ndarray:
    """A random crop of the image padded with black, as new float32 pixels."""
    side, _, channels = pixels.shape
    margin = _CIFAR_PADDING
    padded = np.zeros((side + 2 * margin, side + 2 * margin, channels), pixels.dtype)
    padded[margin:-margin, margin:-margin] = pixels
    top, left = random.randrange(2 * margin + 1), random.randrange(2 * margin + 1)
    return padded[top : top + side, left : left + side].astype(np.float32)


def _to_bytes(levels: np.ndarray) -> np.ndarray:
    levels += 0.5
    return levels.clip(0, 255, out=levels).astype(np.uint8, order="C")
