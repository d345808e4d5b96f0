"""Queue stages, with runners that cannot leave a job waiting for ever."""

import contextlib
import threading
import weakref
from typing import Callable, Dict, Generator, List, Optional, Sequence, Union

import horovod.tensorflow as hvd
import numpy as np
import tensorflow.compat.v1 as tf

from gradwire import arguments, cc_ops, compat
from gradwire.collectives import roles
from gradwire.collectives.group import Group, collective_name
from gradwire.errors import UsageError
from gradwire.graphs import HOST, ArrayLike, DTypeLike, TensorLike, downstream, upstream

START_SECONDS = 10.0

Items = Generator[Sequence[ArrayLike], None, None]
"""Each has the values of one element, in the order of the queue's types."""
OpenItems = Callable[[tf.Session, Callable[[], bool]], Items]
"""Takes the session, and a function that says whether it has been told to stop."""

_CLOSED = (tf.errors.CancelledError, tf.errors.OutOfRangeError)
_COLLECTIVES = ("Allreduce", "Allgather", "Broadcast", "Alltoall", "Reducescatter")


def create_qr(
    name: str,
    capacity: int,
    tensor_list: Sequence[TensorLike],
    shapes: Optional[Sequence[Union[tf.TensorShape, Sequence[int]]]],
    dtypes: Sequence[DTypeLike],
    num_threads: int,
    enqueue_many: bool,
    dequeue_many: bool,
    dequeue_amount: Optional[int] = None,
) -> Union[tf.Tensor, List[tf.Tensor]]:
    """Builds one stage, and returns what is dequeued from it.

    If `tensor_list` comes from Horovod collectives, every rank that takes part builds the stage.
    It then stops on all of them when it does on one.

    Args:
        shapes: of one element, or None to leave them open.
        num_threads: must be 1 for collectives. More than one loses the order of the elements.
        enqueue_many: whether the tensors hold several elements along their first axis.
        dequeue_amount: how many elements `dequeue_many` takes.
    """
    if dequeue_many and not dequeue_amount:
        raise UsageError(f"Queue {name}: dequeue_many needs a dequeue_amount.")
    capacity = arguments.count(f"Queue {name}: capacity", capacity)
    num_threads = arguments.count(f"Queue {name}: num_threads", num_threads)
    with tf.device(HOST):
        queue = tf.FIFOQueue(capacity, list(dtypes), shapes, name=name)
        enqueue = (queue.enqueue_many if enqueue_many else queue.enqueue)(list(tensor_list))
        collectives: List[tf.Operation] = sorted(
            filter(is_collective, upstream([enqueue])), key=lambda op: op.name
        )
        if collectives and num_threads > 1:
            raise UsageError(
                f"Queue {name} is filled by the collective {collectives[0].name}, which only one "
                f"thread may drive. Use num_threads=1, not {num_threads}."
            )
        if collectives:
            runner: WatchedRunner = CollectiveRunner(name, queue, enqueue, collectives)
        else:
            runner = WatchedRunner(name, queue, [enqueue] * num_threads)
        tf.train.add_queue_runner(runner)
        summarize_fullness(name, queue, capacity)
        with tf.control_dependencies([runner.require_started()]):
            return queue.dequeue_many(dequeue_amount) if dequeue_many else queue.dequeue()


def summarize_fullness(name: str, queue: tf.QueueBase, capacity: int) -> tf.Tensor:
    with tf.name_scope(None):
        fraction = tf.cast(queue.size(), tf.float32) / capacity
        return tf.summary.scalar(f"{name}_fraction_of_{capacity}_full", fraction)


def is_collective(op: tf.Operation) -> bool:
    return bool(op.type.startswith("Horovod") and op.type.endswith(_COLLECTIVES))


def require(condition: tf.Tensor, otherwise: Callable[[], str]) -> tf.Operation:
    """An op that calls `otherwise` where `condition` is false, and fails with any text it returns.

    The usual path stays out of Python, and so never waits for the interpreter's lock.
    """

    def ask() -> tf.Tensor:
        return tf.py_func(lambda: otherwise().encode(errors="replace"), [], tf.string)

    message = tf.cond(condition, lambda: tf.constant(""), ask)
    message.set_shape([])
    return tf.raw_ops.Assert(condition=tf.equal(message, ""), data=[message], summarize=1)


class WatchedRunner(tf.train.QueueRunner):
    """Its queue's reader gets an error, and not an endless wait, if it is never started."""

    def __init__(self, name: str, queue: tf.QueueBase, enqueue_ops: Sequence[tf.Operation]) -> None:
        super().__init__(queue, list(enqueue_ops), queue_closed_exception_types=_CLOSED)
        self._stage = name
        self._sessions: weakref.WeakSet[tf.Session] = weakref.WeakSet()
        self._started = threading.Condition()
        self.is_wanted = threading.Event()
        """Set once a reader has found the queue empty."""

    def create_threads(
        self, sess: tf.Session, *args: object, **kwargs: object
    ) -> List[threading.Thread]:
        with self._started:
            self._sessions.add(sess)
            self._started.notify_all()
        return super().create_threads(sess, *args, **kwargs)

    def require_started(self) -> tf.Operation:
        return require(tf.logical_or(self.queue.size() > 0, self.queue.is_closed()), self._complain)

    def _complain(self) -> str:
        self.is_wanted.set()
        with self._started:
            # The threads may have filled the queue and ended since the reader found it empty.
            if self._started.wait_for(self._has_open_session, START_SECONDS):
                return ""
        return (
            f"Nothing fills the queue {self._stage}. Call tf.train.start_queue_runners after "
            "making the session, or use MonitoredTrainingSession, which does."
        )

    def _has_open_session(self) -> bool:
        return not all(map(compat.is_closed, self._sessions))


class FeedingRunner(WatchedRunner, compat.OwnLoopRunner):
    """Fills a queue of its own from Python, in order.

    An error takes the place of the next element. So it reaches the reader with or without a
    coordinator, and is never taken for the end of the data.
    """

    def __init__(
        self, name: str, capacity: int, dtypes: Dict[str, DTypeLike], open_items: OpenItems
    ) -> None:
        dtypes = {**dtypes, "failed": np.bool_}
        self._inputs = {key: tf.placeholder(dtype) for key, dtype in dtypes.items()}
        types = [placeholder.dtype for placeholder in self._inputs.values()]
        queue = tf.FIFOQueue(capacity, types, names=list(dtypes), name=name)
        super().__init__(name, queue, [queue.enqueue(self._inputs)])
        self._open_items = open_items
        self._coordinator: Optional[tf.train.Coordinator] = None
        self.error: Optional[Exception] = None

    def dequeue(self) -> Dict[str, tf.Tensor]:
        """The next element, or the error that took its place."""
        with tf.control_dependencies([self.require_started()]):
            element = self.queue.dequeue()
        failed = tf.reshape(element.pop("failed"), [])
        with tf.control_dependencies([require(tf.logical_not(failed), self._report)]):
            return {key: tf.identity(value) for key, value in element.items()}

    def _report(self) -> str:
        # MonitoredSession then raises the error itself, in place of TensorFlow's.
        error = self.error
        if self._coordinator is not None and error is not None:
            self._coordinator.request_stop((type(error), error, error.__traceback__))
        return f"{type(error).__name__}: {error}"

    def fill(
        self, sess: tf.Session, enqueue_op: tf.Operation, coord: Optional[tf.train.Coordinator]
    ) -> None:
        def stopped() -> bool:
            return bool(compat.is_closed(sess) or (coord is not None and coord.should_stop()))

        fed = list(self._inputs.values())
        dtypes = [each.dtype.as_numpy_dtype for each in fed]

        def put(item: Sequence[ArrayLike], failed: bool) -> None:
            enqueue(*map(np.asarray, [*item, failed], dtypes))

        self._coordinator, self.error = coord, None
        # A closed queue or session is the reader's way of leaving.
        with contextlib.suppress(*_CLOSED, RuntimeError):
            enqueue = compat.as_function(sess, fed, [], [enqueue_op])
            with contextlib.closing(self._until_error(sess, stopped)) as items:
                for item in items:
                    put(item, False)
            while self.error is not None and not stopped():
                put([[]] * (len(fed) - 1), True)
            sess.run(self.close_op)
        self.is_wanted.clear()

    def _until_error(self, session: tf.Session, stopped: Callable[[], bool]) -> Items:
        try:
            yield from self._open_items(session, stopped)
        except Exception as error:
            self.error = error


class CollectiveRunner(WatchedRunner, compat.OwnLoopRunner):
    """Drives collectives from one thread, and stops on all their ranks after the same element.

    The collectives wait for a vote, cast once their inputs are there. A rank that has stopped
    answers it with 1, until all do.
    """

    def __init__(
        self, name: str, queue: tf.QueueBase, enqueue: tf.Operation, ops: List[tf.Operation]
    ) -> None:
        super().__init__(name, queue, [enqueue])
        self._group = Group(_common_process_set(name, ops))
        later = downstream(ops)
        inputs = [tensor.op for op in ops for tensor in op.inputs if tensor.op not in later]
        vote = collective_name(f"stop {name}", queue.name)
        self._answer = self._group.sum(tf.constant(1), vote)
        with tf.control_dependencies(inputs):
            go_on = cc_ops.load().gradwire_stop_if(self._group.sum(tf.constant(0), vote))
        for op in ops:
            compat.run_after(op, go_on)

    def fill(
        self, sess: tf.Session, enqueue_op: tf.Operation, coord: Optional[tf.train.Coordinator]
    ) -> None:
        try:
            with contextlib.suppress(*_CLOSED):
                while coord is None or not coord.should_stop():
                    sess.run(enqueue_op)
            sess.run(self.close_op)
            while sess.run(self._answer) < self._group.size:
                pass
        except Exception as error:
            if coord is None:
                raise
            coord.request_stop(error)


def _common_process_set(stage: str, ops: Sequence[tf.Operation]) -> hvd.ProcessSet:
    used = {op.get_attr("process_set_id") for op in ops}
    if len(used) > 1:
        raise UsageError(
            f"Queue {stage} is filled by collectives of {len(used)} process sets, whose ranks "
            "could not agree on when to stop. Give each set a queue of its own."
        )
    return roles.process_set_of(compat.process_sets()[used.pop()])
