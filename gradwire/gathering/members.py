"""For jobs in which each rank has a model of its own: ensembles, and Stein policy gradients."""

from typing import List, Optional, Sequence, Tuple, Union

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.errors import UsageError
from gradwire.gathering.tensors import all_gather
from gradwire.gathering.values import allgather_object
from gradwire.graphs import ArrayLike, TensorLike

Array = Union[np.ndarray, tf.Tensor, tf.Variable]


def hvd_gather_parameters_gradients(
    list_of_weights: Sequence[Array], list_of_gradients: Sequence[Array]
) -> Tuple[Array, Array, List[Tuple[int, ...]]]:
    """Two [ranks, D] matrices, a row of flattened weights or gradients for each rank; and shapes.

    Arrays give arrays at once, and tensors give tensors. A None gradient counts as zeros.
    """
    if len(list_of_weights) != len(list_of_gradients) or not len(list_of_weights):
        raise UsageError(
            f"There are {len(list_of_weights)} weights and {len(list_of_gradients)} gradients."
        )
    shapes = [tuple(map(int, np.shape(weight))) for weight in list_of_weights]
    gradients = [
        0 * weight if gradient is None else gradient
        for weight, gradient in zip(list_of_weights, list_of_gradients)
    ]
    return _one_row_each(list_of_weights), _one_row_each(gradients), shapes


def hvd_gather_scores(list_of_epoch_scores: TensorLike) -> Array:
    """A [ranks, scores] matrix: an array from numbers, and a tensor from tensors."""
    return _one_row_each(tf.nest.flatten(list_of_epoch_scores))


def majority_vote(predictions: ArrayLike) -> np.ndarray:
    """The label that most ranks predict, for each element. A tie goes to the lowest label."""
    return most_frequent(_stacked(np.asarray(predictions)))


def most_frequent(labels: np.ndarray, preference: Optional[np.ndarray] = None) -> np.ndarray:
    """Along the first axis. In a tie the greater `preference` wins, and then the lower label."""
    votes = np.stack([(labels == one).sum(axis=0) for one in labels])
    _, by_label = np.unique(labels, return_inverse=True)
    second = np.zeros(labels.shape) if preference is None else preference
    winner = np.lexsort((by_label.reshape(labels.shape), -second, -votes), axis=0)[:1]
    return np.take_along_axis(labels, winner, axis=0)[0]


def _one_row_each(parts: Sequence[Array]) -> Array:
    if not any(isinstance(one, (tf.Tensor, tf.Variable, tf.IndexedSlices)) for one in parts):
        return _stacked(np.concatenate([np.ravel(part) for part in parts] or [[]]))
    return all_gather(tf.concat([tf.reshape(part, [1, -1]) for part in parts], 1))


def _stacked(mine: np.ndarray) -> np.ndarray:
    by_rank = allgather_object(mine)
    if len({part.shape for part in by_rank}) > 1:
        shapes = ", ".join(str(part.shape) for part in by_rank)
        raise UsageError(f"Every rank must pass the same shape, but they have {shapes}.")
    return np.stack(by_rank)
