"""A graph's input, other than a `Pipeline`: what a checkpoint keeps of it, and what not."""

from typing import List, Set

import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.checkpoints.variables import Saveables, is_iterator, saveable_objects
from gradwire.graphs import op_of, upstream
from gradwire.pipelines.transport.runners import FeedingRunner

_ITERATORS = ("Iterator", "IteratorV2", "OneShotIterator", "MultiDeviceIterator")


class SavedInput:
    """A rank's place in its data, as files under a prefix. This one has none."""

    def save(self, session: tf.Session, prefix: str) -> None:
        pass

    def restore(self, session: tf.Session, prefix: str) -> None:
        """Called only if `save` wrote files, in a job of as many ranks."""


class SaveableIterators(SavedInput):
    """Of the default graph. Each rank reads its own data, so every rank saves its iterators."""

    def __init__(self) -> None:
        found = list(filter(is_iterator, saveable_objects()))
        # Or else Estimator's saver would give every rank the iterators of rank 0.
        collection = tf.get_collection_ref(tf.GraphKeys.SAVEABLE_OBJECTS)
        collection[:] = [each for each in collection if not is_iterator(each)]
        self._iterators, self._is_restored = Saveables(found, saves=True, restores=True), False
        self._saved = {each.specs[0].tensor.op.inputs[0].op for each in found}
        self._unsaved = _sources_of_training() - self._saved
        self._reads_csv = bool(found) and reads_csv()

    def save(self, session: tf.Session, prefix: str) -> None:
        self._iterators.save(session, prefix)

    def restore(self, session: tf.Session, prefix: str) -> None:
        self._iterators.restore(session, prefix)
        self._is_restored = True

    def inexact_resume(self) -> List[str]:
        """Why a resumed job may read other data than one that never stopped."""
        reasons = []
        if self._unsaved:
            reasons.append(
                f"No checkpoint holds the position of {_names(self._unsaved)}, so the resumed job "
                "reads its data from the start. To resume exactly, read with a Pipeline, or make "
                "a one-shot iterator, add tf.data.experimental.make_saveable_from_iterator of it "
                "to SAVEABLE_OBJECTS, and return its get_next() from the input_fn."
            )
        if self._saved and not self._is_restored:
            reasons.append(
                f"The checkpoint has no position of {_names(self._saved)} for this number of "
                "ranks, so the resumed job reads its data from the start."
            )
        elif self._reads_csv:
            reasons.append(
                "TensorFlow restores a CsvDataset wrongly if it has a header, so "
                f"{_names(self._saved)} may go on with other data. TextLineDataset with "
                "tf.io.decode_csv resumes exactly."
            )
        return reasons


def _sources_of_training() -> Set[tf.Operation]:
    """The iterators and queues that the training op reads. If it is fed, all of the graph's."""
    runners = tf.get_collection(tf.GraphKeys.QUEUE_RUNNERS)
    sources = {op for op in tf.get_default_graph().get_operations() if op.type in _ITERATORS}
    own = {runner.queue.queue_ref.op for runner in runners if isinstance(runner, FeedingRunner)}
    if not own:  # Queues beside a Pipeline are its further stages.
        sources |= {runner.queue.queue_ref.op for runner in runners}
    steps = list(map(op_of, tf.get_collection(tf.GraphKeys.TRAIN_OP)))
    read = upstream(steps)
    return sources & read if own or sources & read else sources


def reads_csv() -> bool:
    """Whether the default graph has a `CsvDataset`, which TensorFlow restores wrongly."""
    return any("CSVDataset" in kind for kind in compat.op_types(tf.get_default_graph()))


def _names(ops: Set[tf.Operation]) -> str:
    kinds = {True: "iterator", False: "queue"}
    return ", ".join(sorted(f"the {kinds[op.type in _ITERATORS]} {op.name!r}" for op in ops))
