"""The area under the ROC curve over all ranks' examples: exact, or by thresholds."""

import itertools
import math
import time
from typing import Any, Callable, Iterable, List, NamedTuple, Optional, Tuple, TypeVar

import numpy as np
from scipy import special

from gradwire import arguments
from gradwire.collectives.group import Group
from gradwire.errors import UsageError
from gradwire.gathering.values import allgather_array, allgather_object
from gradwire.graphs import ArrayLike

Features = TypeVar("Features")
Batches = Iterable[Tuple[Features, np.ndarray]]
Model = Callable[[Features], ArrayLike]

MAX_THRESHOLDS = 10_000_000
_EPSILON = 1e-7
# Losses are added as whole numbers of this unit, so that their sum does not depend on the order.
_LOSS_UNIT = 2.0**-32


class Thresholded(NamedTuple):
    auc: float
    loss: float
    """The mean binary cross-entropy of an example."""
    latencies: List[float]
    """The seconds that each of this rank's batches spent in the model."""


def wilcoxon_auc(scores: ArrayLike, labels: ArrayLike) -> float:
    """The chance that a positive outscores a negative, with a tie as a half.

    Each rank passes its own examples, or none. With only one class it is NaN.
    """
    scores, labels = np.ravel(scores), np.ravel(labels)
    _raise_on_all(_fault_in(scores, labels))
    scores, is_positive = allgather_array(scores), allgather_array(labels) == 1
    positives, negatives = scores[is_positive], np.sort(scores[~is_positive])
    if not len(positives) or not len(negatives):
        return math.nan
    # Both sides count the negatives below a score, and one side counts its ties too.
    doubled = sum(int(negatives.searchsorted(positives, side).sum()) for side in ("left", "right"))
    return doubled / (2 * len(positives) * len(negatives))


def evaluate_wilcoxon(model: Model[Features], dataset: Batches[Features]) -> float:
    """`wilcoxon_auc` of `model(features)`, over this rank's batches of (features, labels)."""
    pairs = [(np.ravel(model(features)), np.ravel(labels)) for features, labels in dataset]
    scores, labels = map(np.concatenate, zip(*pairs)) if pairs else ([], [])
    return wilcoxon_auc(scores, labels)


def evaluate_thresholded(
    model: Model[Features],
    dataset: Batches[Features],
    auc_thresholds: int = 8000,
    *,
    from_logits: bool = False,
    split: bool = False,
    max_steps: Optional[int] = None,
) -> Thresholded:
    """DLRM's evaluation: the interpolated AUC of Keras and `tf.metrics.auc`, loss and latencies.

    Memory and traffic do not grow with the data, and the ranks meet only at the end.

    Args:
        model: gives probabilities for a batch's features; with `from_logits`, logits.
        dataset: this rank's batches of (features, labels), of which it may have none.
        split: every rank has the same batches instead, and takes its share of the rows of each.
    """
    auc_thresholds = arguments.whole("auc_thresholds", auc_thresholds, 2, MAX_THRESHOLDS)
    inner = (np.arange(1, auc_thresholds - 1) / (auc_thresholds - 1)).astype(np.float32)
    counts = np.zeros((2, auc_thresholds - 1), np.int64)
    loss, latencies, fault = 0, [], None
    batches = itertools.islice(dataset, max_steps)
    for features, labels in _own_rows(batches) if split else batches:
        started = time.perf_counter()
        outputs = np.ravel(model(features)).astype(np.float64)
        latencies.append(time.perf_counter() - started)
        labels = np.ravel(labels)
        fault = _fault_in(outputs, labels, not from_logits)
        if fault:
            break
        probabilities = special.expit(outputs) if from_logits else outputs
        bins = np.searchsorted(inner, probabilities.astype(np.float32))
        np.add.at(counts, (labels.astype(int), bins), 1)
        losses = _cross_entropy(outputs, labels == 1, from_logits)
        loss += sum(map(int, np.rint(losses / _LOSS_UNIT).tolist()))
    _raise_on_all(fault)
    counts, loss = map(sum, zip(*allgather_object((counts, loss))))
    examples = int(counts.sum())
    return Thresholded(_area(counts), loss * _LOSS_UNIT / (examples or math.nan), latencies)


def _area(counts: np.ndarray) -> float:
    """The trapezoid rule, which is the Wilcoxon statistic with each bin as one tie."""
    negatives, positives = counts.astype(np.float64)
    pairs = negatives.sum() * positives.sum()
    return float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else math.nan


def _cross_entropy(outputs: np.ndarray, is_positive: np.ndarray, from_logits: bool) -> np.ndarray:
    if from_logits:
        return np.logaddexp(0, np.where(is_positive, -outputs, outputs))
    return -np.log(np.where(is_positive, outputs, 1 - outputs).clip(_EPSILON, 1 - _EPSILON))


def _own_rows(batches: Batches[Features]) -> Batches[Features]:
    group = Group.of_compute_ranks()

    def cut(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cut(part) for key, part in value.items()}
        if isinstance(value, tuple):
            return tuple(map(cut, value))
        return value[group.rank :: group.size]

    return (
        (cut(features), cut(labels)) for features, labels in batches if len(labels) > group.rank
    )


def _fault_in(scores: np.ndarray, labels: np.ndarray, are_shares: bool = False) -> Optional[str]:
    if len(scores) != len(labels):
        return f"there are {len(scores)} scores for {len(labels)} labels"
    if not np.isin(labels, (0, 1)).all():
        return f"labels must be 0 or 1, and one is {labels[~np.isin(labels, (0, 1))][0]!r}"
    if not np.isfinite(scores).all():
        return "a score is Inf or NaN"
    if are_shares and len(scores) and not 0 <= scores.min() <= scores.max() <= 1:
        return "the scores are not probabilities. For logits, pass from_logits=True"
    return None


def _raise_on_all(fault: Optional[str]) -> None:
    for rank, theirs in enumerate(allgather_object(fault)):
        if theirs:
            raise UsageError(f"AUC: on rank {rank}, {theirs}.")
