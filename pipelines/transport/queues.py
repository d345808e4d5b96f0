"""Queue stages: a FIFO queue with its runner and its fullness summary."""

from typing import List, Optional, Sequence, Union

import tensorflow.compat.v1 as tf

from gradwire import arguments
from gradwire.errors import UsageError
from gradwire.graphs import HOST, DTypeLike, TensorLike, upstream
from gradwire.pipelines.transport.runners import CollectiveRunner, WatchedRunner, is_collective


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
