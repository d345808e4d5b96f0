"""Lets any rank end the training loop of all.

Each step sums a flag over the ranks, alongside the forward pass, and the step's other collectives
wait for that sum. A rank that has left its loop, because its data ran out or because it chose to,
sends 1 in place of 0. The others then get `OutOfRangeError` before they exchange anything, which
`MonitoredSession` and `Estimator` take for a normal end.
"""

from typing import List, Optional, Set

import tensorflow.compat.v1 as tf

from gradwire import cc_ops
from gradwire.collectives.group import Group
from gradwire.graphs import HOST, downstream, run_after, upstream

_NAME = "gradwire_stop_vote"
_COMMIT = "GradwireCommit"

# The ops that raise OutOfRangeError when their input ends.
_READERS = ("IteratorGetNext", "MultiDeviceIteratorGetNext", "QueueDequeue", "ReaderRead", "PyFunc")


class StopVote:
    """One for each graph (`per_graph`), made once its training ops are built."""

    def __init__(self) -> None:
        self._group = Group()
        self._leaving: Optional[tf.Tensor] = None
        self._finished_session: Optional[tf.Session] = None
        steps = self._training_steps()
        if self._group.size == 1 or not steps:
            return
        readers = {op for op in set.intersection(*steps) if op.type.startswith(_READERS)}
        waiting = self._collectives_of_a_step(steps, readers)
        with tf.name_scope("gradwire_stop"), tf.device(HOST):
            self._leaving = self._group.sum(tf.constant(1), _NAME)
            # A rank whose input has ended never casts this vote.
            with tf.control_dependencies(sorted(readers, key=lambda op: op.name)):
                staying = self._group.sum(tf.constant(0), _NAME)
            go_on = cc_ops.load().gradwire_stop_if(staying)
        for op in waiting:
            run_after(op, go_on)

    def _collectives_of_a_step(
        self, steps: List[Set[tf.Operation]], readers: Set[tf.Operation]
    ) -> List[tf.Operation]:
        """Those that may be fetched with a step, such as a mean loss, as well as its own."""
        ops = set(tf.get_default_graph().get_operations())
        if readers:
            # Any other would start to consume the input just by waiting for the vote.
            ops = set.union(*steps) | downstream(readers)
        runners = tf.get_collection(tf.GraphKeys.QUEUE_RUNNERS)
        ops -= upstream([*readers, *(op for runner in runners for op in runner.enqueue_ops)])
        return [op for op in ops if self._group.runs(op) and not _is_in_loop(op)]

    def _training_steps(self) -> List[Set[tf.Operation]]:
        """For each training op that talks to all ranks, the ops that it runs."""
        train_ops = [getattr(op, "op", op) for op in tf.get_collection(tf.GraphKeys.TRAIN_OP)]
        # A loop that updates its variables by hand has no training op.
        commits = [op for op in tf.get_default_graph().get_operations() if op.type == _COMMIT]
        steps = [upstream([op]) for op in train_ops] or [upstream(commits)]
        return [step for step in steps if any(map(self._group.runs, step))]

    def finish(self, session: tf.Session) -> None:
        """Tells the others that this rank has left its loop, and waits until they all have."""
        if self._leaving is None or session is self._finished_session:
            return
        while session.run(self._leaving) < self._group.size:
            pass
        self._finished_session = session


def _is_in_loop(op: tf.Operation) -> bool:
    context = op._get_control_flow_context()
    return context is not None and context.GetWhileContext() is not None
