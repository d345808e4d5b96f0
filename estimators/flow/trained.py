"""A trained flow in a session of its own: both directions, samples, and further draws of noise."""

import contextlib
import hashlib
import math
from typing import Any, Callable, ContextManager, Mapping, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.errors import DataError
from gradwire.estimators.flow.likelihood import FlowModel, ImageKeys, dtype_of
from gradwire.estimators.flow.weight_averages import WeightAverages
from gradwire.gathering.shards import map_sharded
from gradwire.gathering.values import allgather_object
from gradwire.models.flow.base import VarConfig

# Decoding is slow, so even a few images are worth sharing out.
_DECODED_TOGETHER = 4
_VALUES_PER_CHUNK = 32 * 32 * 32 * 3
_LARGEST_CHUNK = 32


def chunk_size_for(shape: Sequence[int]) -> int:
    return min(_LARGEST_CHUNK, _VALUES_PER_CHUNK // int(np.prod(shape)) or 1)


class TrainedFlow(contextlib.ExitStack):
    """Uses the averages of the weights. Latents are given the images' shape. Use it in a `with`."""

    def __init__(
        self, params: Mapping[str, Any], restore: Callable[[], ContextManager[tf.Session]]
    ) -> None:
        super().__init__()
        self._shape = tuple(params["image_shape"])
        self._chunk = chunk_size_for(self._shape)
        dtype = dtype_of(params.get("inference_precision", "fp32"))
        with tf.Graph().as_default():
            model, vcfg = FlowModel(params), VarConfig(ema=WeightAverages(), dtype=dtype)
            self._images = tf.placeholder(tf.float32, [None, *self._shape])
            self._draws = tf.placeholder(tf.int64, [None])
            keys = ImageKeys(self._images, params.get("seed", 0), self._draws)
            self._bound = model.bound(self._images, vcfg, keys)
            parts = tf.nest.flatten(self._bound.latents)
            sizes = [part.shape[1:].num_elements() for part in parts]
            rows = [tf.reshape(part, [-1, size]) for part, size in zip(parts, sizes)]
            self._latents = tf.reshape(tf.concat(rows, 1), [-1, *self._shape])
            rows = tf.split(tf.reshape(self._latents, [-1, sum(sizes)]), sizes, 1)
            parts = [
                tf.reshape(row, [-1, *one.shape.as_list()[1:]]) for row, one in zip(rows, parts)
            ]
            latents = tf.nest.pack_sequence_as(self._bound.latents, parts)
            self._decoded, _ = model.flow.inverse(latents, vcfg=vcfg)
            self._session = self.enter_context(restore())

    def encode(self, images: np.ndarray) -> np.ndarray:
        """Encodes the middle of each pixel's level, which is furthest from the next levels."""
        return self._in_chunks(self._latents, self._bound.dequantized, images + np.float32(0.5))

    def decode(self, latents: np.ndarray) -> np.ndarray:
        levels = self._in_chunks(self._decoded, self._latents, latents)
        return np.clip(np.floor(levels), 0, 255).astype(np.uint8)

    def sample(self, count: int, seed: int) -> np.ndarray:
        """Shared out among the compute ranks, which all call it and all get the images."""

        def draw(numbers: range) -> Any:
            randoms = [np.random.RandomState([seed % 2**32, number]) for number in numbers]
            return self.decode(np.stack([one.normal(size=self._shape) for one in randoms])).tolist()

        return np.array(map_sharded(draw, range(count), _DECODED_TOGETHER), np.uint8)

    def inversion_error(self, images: Sequence[np.ndarray]) -> float:
        """The largest error of a round trip in pixel levels. All compute ranks call it."""

        def errors(some: Sequence[np.ndarray]) -> Any:
            feeds = {self._images: np.stack(some), self._draws: np.zeros(len(some))}
            there, back = self._session.run([self._bound.dequantized, self._decoded], feeds)
            return np.abs(there - back).max(axis=(1, 2, 3)).tolist()

        return float(np.max(map_sharded(errors, images, _DECODED_TOGETHER)))

    def weighted_bounds(
        self, images: Sequence[np.ndarray], draws: int, together: int
    ) -> Tuple[np.ndarray, np.ndarray]:
        """Each image's importance-weighted bound and its mean single-draw bound, in nats.

        All compute ranks call it. They share out the draws, `together` at a time.
        """
        digest = hashlib.sha256(b"".join(image.tobytes() for image in images)).hexdigest()
        if len(set(allgather_object(digest))) > 1:
            raise DataError("The ranks read different held-out images. Give all the same data.")
        starts = range(0, draws, together)

        def weigh(pieces: range) -> Any:
            image, place = divmod(pieces[0], len(starts))
            numbers = np.arange(starts[place], min(starts[place] + together, draws))
            feeds = {
                self._images: images[image][None].repeat(len(numbers), 0),
                self._draws: numbers,
            }
            ratios = self._session.run(self._bound.log_likelihood, feeds).astype(np.float64)
            return [[float(np.logaddexp.reduce(ratios)), float(ratios.sum())]]

        pieces = np.array(map_sharded(weigh, range(len(images) * len(starts))))
        weighted, summed = pieces.reshape(len(images), len(starts), 2).transpose(2, 0, 1)
        return np.logaddexp.reduce(weighted, 1) - math.log(draws), summed.sum(1) / draws

    def _in_chunks(self, output: tf.Tensor, fed: tf.Tensor, values: np.ndarray) -> np.ndarray:
        chunks = [
            self._session.run(output, {fed: values[start : start + self._chunk]})
            for start in range(0, len(values), self._chunk)
        ]
        return np.concatenate([np.zeros((0, *self._shape), np.float32), *chunks])
