"""Users' own jobs beside preprocessing ranks: Horovod's functions, hooks, and exact resume."""

import argparse

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from mpi4py import MPI

import gradwire.tensorflow as hvd
from gradwire.compression import Allgather, ResidualMemory, TopKCompressor
from gradwire.errors import UsageError
from gradwire.pipelines import Pipeline
from tests.pipelines.jobs import Echo, expected_batches, job

pytestmark = pytest.mark.unoptimized

LENGTH, BATCH = 23, 2


def build_step(labels, distribute=True):
    """The weights depend on every example, and on their order."""
    weights = tf.get_variable("weights", initializer=np.arange(6, dtype=np.float32) + hvd.rank())
    targets = tf.sin(tf.cast(labels, tf.float32)[:, None] * np.arange(1, 7))
    loss = tf.reduce_mean((weights - targets) ** 2)
    optimizer = tf.train.MomentumOptimizer(0.1, 0.5)
    if distribute:
        grc = Allgather(TopKCompressor(0.3), ResidualMemory(), hvd.size())
        optimizer = hvd.DistributedOptimizer(optimizer, grace=grc)
    return loss, optimizer.minimize(loss, tf.train.get_or_create_global_step()), weights


def train(pipeline, folder, last_step, leave_after=None, singly=False, distribute=True):
    with tf.Graph().as_default():
        if singly:
            _, labels = tf.train.batch(pipeline.get_image_labels(), BATCH)
        else:
            _, labels = pipeline.get_batch()
        _, step, weights = build_step(labels, distribute)
        final, seen = tf.train.FinalOpsHook(weights), []
        hooks = [hvd.RankCheckpointHook(folder, 4, last_step), final]
        with tf.train.MonitoredTrainingSession(hooks=hooks) as session:
            while not session.should_stop() and len(seen) != leave_after:
                seen.append(session.run([step, labels])[1].tolist())
    return seen, final.final_ops_values.tolist()


def stream(shards, shard):
    batches = expected_batches(LENGTH, BATCH, shards, shard, 0, 4)
    return [[row[1] for row in batch] for batch in batches]


@pytest.mark.ranks(2, 4)
def test_a_resumed_job_ends_on_the_same_weights_under_another_arrangement(ranks, shared_dir):
    count = 1 if ranks < 4 else 2
    with job(Echo(LENGTH), batch_size=BATCH, arch="scatter", num_pre=count) as pipeline:
        if pipeline:
            seen, unbroken = train(pipeline, shared_dir / "unbroken", 9)
            assert seen == stream(hvd.size(), hvd.rank())[:9]
            # The last rank leaves, when the others have taken their next batch.
            leave_after = 3 if hvd.rank() == hvd.size() - 1 else None
            first, _ = train(pipeline, shared_dir / "broken", 9, leave_after)
            assert first == seen[:3]
    with job(Echo(LENGTH), batch_size=BATCH, arch="single_bcast", num_pre=count) as pipeline:
        if pipeline:
            assert train(pipeline, shared_dir / "broken", 9) == (seen[3:], unbroken)
            assert train(pipeline, shared_dir / "broken", 9) == ([], unbroken)
            assert (
                train(pipeline, shared_dir / "broken", 10)[0]
                == stream(hvd.size(), hvd.rank())[9:10]
            )
            assert hvd.allgather_object(unbroken, tf.Session()) == [unbroken] * hvd.size()


@pytest.mark.ranks(3)
def test_a_script_that_batches_for_itself_resumes_by_its_global_step(shared_dir):
    with job(Echo(LENGTH), batch_size=BATCH, arch="multi_bcast", num_pre=1) as pipeline:
        if pipeline:
            first, _ = train(pipeline, shared_dir, 6, singly=True)
            rest, _ = train(pipeline, shared_dir, 9, singly=True)
            assert first + rest == stream(2, hvd.rank())[:9]


@pytest.mark.ranks(3)
def test_uneven_data_stops_all_at_one_step(shared_dir):
    # The ranks have 5, 5 and 4 batches.
    with job(Echo(28), batch_size=BATCH, arch="all_shared", training=False) as pipeline:
        seen, _ = train(pipeline, shared_dir, None)
        assert len(seen) == 4
        assert tf.train.latest_checkpoint(str(shared_dir)).endswith("-4")


@pytest.mark.ranks(3)
def test_members_of_an_ensemble_train_and_resume_each_by_itself(shared_dir):
    with job(Echo(LENGTH), batch_size=BATCH, num_pre=1, delivery="replicate") as pipeline:
        if pipeline:
            with pytest.raises(UsageError, match="model of its own"):
                hvd.DistributedOptimizer(tf.train.AdamOptimizer())
            first, _ = train(pipeline, shared_dir, 2 + 5 * hvd.rank(), distribute=False)
            rest, weights = train(pipeline, shared_dir, 13, distribute=False)
            assert first + rest == stream(1, 0)[:13]
            assert (shared_dir / f"member-{hvd.rank()}" / "checkpoint").exists()
            mine, theirs = hvd.allgather_object(weights, tf.Session())
            assert mine != theirs


@pytest.mark.ranks(3)
def test_an_estimator_trains_twice_from_one_pipeline(shared_dir):
    def model_fn(features, labels, mode):
        loss, step, _ = build_step(labels)
        record = tf.py_func(lambda batch: seen.append(batch.tolist()), [labels], [])
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=tf.group(step, record))

    seen = []
    with job(Echo(LENGTH), batch_size=BATCH, num_pre=1) as pipeline:
        if pipeline:
            estimator = tf.estimator.Estimator(model_fn, None if hvd.rank() else str(shared_dir))
            for steps in (3, 4):
                hooks = [hvd.BroadcastGlobalVariablesHook(0)]
                estimator.train(pipeline.get_batch, hooks, steps=steps)
            assert seen == stream(2, hvd.rank())[:7]


@pytest.mark.ranks(3)
def test_horovods_functions_cover_the_compute_ranks():
    with job(Echo(LENGTH), batch_size=BATCH, num_pre=1) as pipeline:
        if pipeline:
            assert (hvd.size(), hvd.local_size(), hvd.local_rank()) == (2, 2, MPI.COMM_WORLD.rank)
            own = tf.constant([1.0 + hvd.rank()])
            variable = tf.Variable(own)
            stock = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(1))
            ((gradient, _),) = stock.compute_gradients(own * variable)
            results = [hvd.allreduce(own), hvd.allgather(own), hvd.broadcast(own, 1), gradient]
            with pytest.raises(UsageError, match="world_size"):
                Allgather(TopKCompressor(0.3), ResidualMemory(), 3).step(own, "own")
            fetches = [tf.concat(results, 0), hvd.size_op(), variable]
            hooks = [hvd.BroadcastGlobalVariablesHook(0)]
            with tf.train.MonitoredTrainingSession(hooks=hooks) as session:
                values, size, broadcast = session.run(fetches)
            assert (values.tolist(), size, broadcast) == ([1.5, 1, 2, 2, 1.5], 2, [1])


@pytest.mark.ranks(2)
def test_the_originals_flags_and_summaries(shared_dir):
    images = np.random.RandomState(0).randint(256, size=(20, 40, 40, 3)).astype(np.uint8)
    np.savez(shared_dir / f"{hvd.rank()}.npz", x_train=images, y_train=np.arange(20) % 2)
    flags = argparse.Namespace(
        **{"arch": "multi_bcast", "batch_size": 4, "num_pre": 1, "num_workers": 2},
        **{"num_data_readers": 2, "preprocessing_name": None, "fast_mode": True},
        **{"dataset_name": "mine", "dataset_dir": str(shared_dir / f"{hvd.rank()}.npz")},
        **{"model_name": "inception_v1", "train_dir": str(shared_dir)},
        **{"num_batching_threads": 4, "batch_queue_size": 3},
    )
    with job(None, FLAGS=flags) as pipeline:
        if pipeline:
            image, label = pipeline.get_image_labels()
            assert (image.shape, image.dtype) == ((224, 224, 3), tf.float32)
            assert (label.shape, label.dtype) == ((), tf.int64)
            summaries = tf.summary.merge_all()
            with tf.train.MonitoredTrainingSession() as session:
                pixels, summary = session.run([image, summaries])
            assert -1 <= pixels.min() < 0 < pixels.max() <= 1
            tags = {value.tag for value in tf.Summary.FromString(summary).value}
            assert tags == {"to_compute_fraction_of_3_full", "to_batch_fraction_of_12_full"}
    (events,) = (shared_dir / "rank_1").iterdir()
    tags = {
        value.tag
        for event in tf.train.summary_iterator(str(events))
        for value in event.summary.value
    }
    assert tags == {"to_bcast_fraction_of_4_full"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"arch": "ring"}, "got 'ring'"),
        ({"num_workers": 3}, "has 1 rank"),
        ({"batch_sizes": 3}, "Did you mean batch_size"),
        ({"batch_size": 0}, "batch_size is 0; it must be a whole number, 1 or more"),
        ({"batch_size": 99}, "--batch-size 23"),
        ({"on_bad_record": "mend"}, "one of fail, skip"),
        ({"dataset": None}, "needs dataset_dir"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Pipeline(**{"dataset": Echo(LENGTH), "batch_size": 2, **arguments})
