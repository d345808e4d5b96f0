"""Flows that only move values about, and so keep the volume."""

import abc
from typing import Any

import tensorflow.compat.v1 as tf

from gradwire.errors import UsageError
from gradwire.models.flow.base import Flow, Result, Values, for_each_example


class _Rearranging(Flow):
    def forward(self, x: Values, **options: Any) -> Result:
        return self._there(x), for_each_example(0, x)

    def inverse(self, y: Values, **options: Any) -> Result:
        return self._back(y), for_each_example(0, y)

    @abc.abstractmethod
    def _there(self, x: Values) -> Values: ...

    @abc.abstractmethod
    def _back(self, y: Values) -> Values: ...

    def _require_even(self, x: tf.Tensor, axis: int) -> None:
        if int(x.shape[axis]) % 2:
            raise UsageError(
                f"{type(self).__name__} needs axis {axis} to be a multiple of 2, but the "
                f"images are {x.shape}."
            )


class CheckerboardSplit(_Rearranging):
    """Into the even and the odd columns. The name is Flow++'s."""

    def _there(self, x: tf.Tensor) -> Values:
        self._require_even(x, 2)
        height, width, channels = x.shape.as_list()[1:]
        return tuple(tf.split(tf.reshape(x, [-1, height, width // 2, 2 * channels]), 2, axis=3))

    def _back(self, y: Values) -> tf.Tensor:
        height, width, channels = y[0].shape.as_list()[1:]
        return tf.reshape(tf.concat(list(y), 3), [-1, height, 2 * width, channels])


class ChannelSplit(_Rearranging):
    def _there(self, x: tf.Tensor) -> Values:
        self._require_even(x, 3)
        return tuple(tf.split(x, 2, axis=3))

    def _back(self, y: Values) -> tf.Tensor:
        return tf.concat(list(y), 3)


class TupleFlip(_Rearranging):
    def _there(self, x: Values) -> Values:
        return x[1], x[0]

    def _back(self, y: Values) -> Values:
        return self._there(y)


class SpaceToDepth(_Rearranging):
    def _there(self, x: tf.Tensor) -> tf.Tensor:
        for axis in (1, 2):
            self._require_even(x, axis)
        return tf.space_to_depth(x, 2)

    def _back(self, y: tf.Tensor) -> tf.Tensor:
        return tf.depth_to_space(y, 2)
