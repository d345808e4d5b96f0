"""When one rank leaves its training loop, all do, at the same step."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.checkpoints.store import Store
from gradwire.compression import Allgather, Compressor
from gradwire.errors import TrainingError
from tests.graph_helpers import assert_same_on_all_ranks, gradient, topk

pytestmark = pytest.mark.ranks(1, 3)


class Job:
    def __init__(self, batch, compressed=True, **options):
        self.weights = tf.Variable(tf.zeros([30]))
        loss = tf.reduce_sum((self.weights - batch) ** 2)
        self.step = tf.train.get_or_create_global_step()
        optimizer = tf.train.GradientDescentOptimizer(0.1)
        options.setdefault("grace", topk() if compressed else None)
        optimizer = hvd.DistributedOptimizer(optimizer, **options)
        # The job's own collective must not be left waiting either.
        self.fetches = [optimizer.minimize(loss, self.step), hvd.allreduce(loss)]
        self._final = tf.train.FinalOpsHook([self.step, self.weights])

    def session(self, *hooks):
        return tf.train.MonitoredTrainingSession(hooks=[*hooks, self._final])

    def assert_ended_at(self, step):
        assert self._final.final_ops_values[0] == step
        assert_same_on_all_ranks(self._final.final_ops_values)


def uneven_batches():
    """Five on each rank but the last, which has four."""
    return gradient((4 if hvd.rank() == hvd.size() - 1 else 5, 30), hvd.rank())


@pytest.mark.parametrize("compressed", [True, False])
def test_uneven_data_ends_at_one_step_with_a_checkpoint(shared_dir, compressed):
    rows = tf.data.Dataset.from_tensor_slices(uneven_batches())
    job = Job(tf.data.make_one_shot_iterator(rows).get_next(), compressed)
    with job.session(hvd.RankCheckpointHook(shared_dir)) as session:
        while not session.should_stop():
            session.run(job.fetches)
    job.assert_ended_at(4)
    assert Store(shared_dir).steps() == [4]


def test_uneven_fed_data_needs_only_the_broadcast_hook():
    fed = tf.placeholder(tf.float32, [30])
    job = Job(fed)
    with job.session(hvd.BroadcastGlobalVariablesHook(0)) as session:
        for batch in uneven_batches():
            session.run(job.fetches, {fed: batch})
    job.assert_ended_at(4)


@pytest.mark.ranks(3)
def test_an_early_stop_on_rank_0_moves_all_ranks_to_the_next_phase(shared_dir):
    class StopAtSix(tf.train.CheckpointSaverListener):
        def after_save(self, session, step):
            assert hvd.rank() == 0
            return step == 6

    hook = hvd.RankCheckpointHook(shared_dir, 3, last_step=8, listeners=[StopAtSix()])
    for expected in (6, 8):
        with tf.Graph().as_default():
            job = Job(gradient(30, hvd.rank()))
            with job.session(hook, hvd.BroadcastGlobalVariablesHook(0)) as session:
                while not session.should_stop():
                    session.run(job.fetches)
            job.assert_ended_at(expected)


def test_an_aborted_step_is_not_retried(shared_dir):
    class Aborts(tf.train.SessionRunHook):
        def before_run(self, context):
            raise tf.errors.AbortedError(None, None, "as a lost device would")

    job = Job(np.zeros(30, np.float32))
    with pytest.raises(TrainingError, match="AbortedError"):  # noqa: SIM117
        with job.session(hvd.RankCheckpointHook(shared_dir), Aborts()) as session:
            session.run(job.fetches)


def next_of(rows):
    return tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensor_slices(rows)).get_next


class InNumPy(Compressor):
    def compress(self, tensor, name):
        return [tensor], tensor.shape

    def decompress(self, tensors, ctx):
        return tf.ensure_shape(tf.py_func(np.copy, tensors, tf.float32), ctx)


@pytest.mark.parametrize("kind", ["branch", "loop", "py_func decoder", "accumulation", "two ops"])
@pytest.mark.ranks(3)
def test_uneven_data_however_the_graph_reads_it(kind):
    read, options = next_of(uneven_batches()), {}
    if kind == "branch":
        batch = tf.cond(tf.placeholder_with_default(True, []), read, next_of(np.ones((1, 30), "f")))
    elif kind == "loop":
        batch = tf.map_fn(lambda value: tf.py_func(np.copy, [value], tf.float32), read())
    else:
        batch = read()
    if kind == "py_func decoder":
        options = {"grace": Allgather(InNumPy())}
    elif kind == "accumulation":
        options = {"backward_passes_per_step": 2}
    job = Job(tf.reshape(batch, [30]), **options)
    other = tf.Variable(tf.ones([30]))
    optimizer = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(0.1), grace=topk())
    without_input = optimizer.minimize(tf.reduce_sum(other**2), var_list=[other])
    with job.session(hvd.BroadcastGlobalVariablesHook(0)) as session:
        while not session.should_stop():
            session.run(job.fetches)
            if kind == "two ops":
                session.run(without_input)
    job.assert_ended_at(4)


def test_evaluating_on_a_feed_uses_up_no_training_batch():
    rows = np.arange(5, dtype=np.float32)[:, None] * np.ones(30, np.float32)
    batch = tf.placeholder_with_default(next_of(rows)(), [30])
    job, seen = Job(batch), []
    with job.session(hvd.BroadcastGlobalVariablesHook(0)) as session:
        while not session.should_stop():
            seen.append(session.run([job.fetches, batch])[1][0])
            session.run(job.fetches[1], {batch: np.zeros(30)})
    assert seen == [0, 1, 2, 3, 4]
