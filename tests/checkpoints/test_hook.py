"""`RankCheckpointHook` in users' own jobs."""

import functools
import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.checkpoints.store import Manifest, Store
from gradwire.checkpoints.weights import restore_weights
from gradwire.compression import Allgather, TopKCompressor
from gradwire.errors import DataError, GradwireWarning, TrainingError, UsageError
from tests import user_parts
from tests.graph_helpers import (
    LinearLoss,
    assert_same_on_all_ranks,
    from_all_ranks,
    gradient,
    started_session,
    topk,
)

pytestmark = pytest.mark.ranks(1, 3)

SGD = tf.train.GradientDescentOptimizer


class Killed(Exception):
    """Leaves a session without its final checkpoint."""


def job(folder, last_step, killed_at=None, own_memory=False, passes=1, shape=(60,), scales=False):
    """Returns the steps that it took, and all variables at the end."""
    with tf.Graph().as_default():
        model = LinearLoss([shape, (7,)])
        grc = Allgather(TopKCompressor(0.1), user_parts.VariableMemory()) if own_memory else topk()
        optimizer = tf.train.AdamOptimizer(0.1)
        optimizer = hvd.DistributedOptimizer(optimizer, grace=grc, backward_passes_per_step=passes)
        step = tf.train.get_or_create_global_step()
        if scales:
            optimizer = hvd.LossScaleOptimizer(optimizer, growth_interval=2)
        train = optimizer.minimize(model.loss, step)
        hooks = [
            hvd.RankCheckpointHook(folder, save_steps=3, last_step=last_step, keep=2),
            hvd.BroadcastGlobalVariablesHook(0),
            tf.train.FinalOpsHook(tf.global_variables()),
        ]
        taken = []
        with tf.train.MonitoredTrainingSession(hooks=hooks) as session:
            while not session.should_stop():
                number = session.run(step)
                if number == killed_at:
                    raise Killed
                session.run(train, model.feed(number))
                taken.append(number)
        return taken, hooks[-1].final_ops_values


def on_first(action):
    from_all_ranks(None)
    if hvd.rank() == 0:
        action()
    from_all_ranks(None)


def flip_bits(path):
    data = path.read_bytes()
    path.write_bytes(data[:99] + b"\x55\xaa" + data[101:])


def cut_short(path):
    path.write_bytes(path.read_bytes()[:20])


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = action()
    return result, [str(each.message) for each in caught if each.category is GradwireWarning]


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("options", [{"own_memory": True}, {"passes": 2}])
def test_resume_is_exact(shared_dir, options):
    _, expected = job(shared_dir / "calm", 10, scales=True, **options)
    with pytest.raises(Killed):
        job(shared_dir / "killed", 10, killed_at=5, scales=True, **options)
    taken, values = job(shared_dir / "killed", 10, scales=True, **options)
    assert taken == list(range(3, 10))
    np.testing.assert_equal(values, expected)
    assert_same_on_all_ranks(values)


@pytest.mark.ranks(2)
@pytest.mark.unoptimized
def test_a_finished_job_takes_no_step_and_then_only_the_remainder(shared_dir):
    assert job(shared_dir, 4)[0] == [0, 1, 2, 3]
    assert job(shared_dir, 4)[0] == []
    assert job(shared_dir, 7)[0] == [4, 5, 6]
    from_all_ranks(None)
    assert Store(shared_dir).steps() == [7, 6] and not list(shared_dir.glob("*ckpt-[34].*"))
    assert tf.train.latest_checkpoint(str(shared_dir)) == str(shared_dir / "model.ckpt-7")


@pytest.mark.ranks(2)
@pytest.mark.unoptimized
def test_a_checkpoint_counts_only_when_every_part_is_whole(shared_dir):
    """Each run mends the checkpoint, for the next kind of damage."""
    _, expected = job(shared_dir, 6)
    for suffix, damage in [
        ("rank-1.npz", Path.unlink),
        ("rank-1.npz", flip_bits),
        ("data-00000-of-00001", flip_bits),
        ("index", cut_short),
        ("ranks.json", cut_short),
    ]:
        on_first(functools.partial(damage, shared_dir / f"model.ckpt-6.{suffix}"))
        (taken, values), warned = warnings_of(lambda: job(shared_dir, 6))
        assert taken == [3, 4, 5], suffix
        np.testing.assert_equal(values, expected)
        if hvd.rank() == 0:
            assert len(warned) == 1 and "model.ckpt-6" in warned[0] and "from step 3" in warned[0]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("last_step", [3, 4])
@pytest.mark.unoptimized
def test_a_damaged_checkpoint_is_kept_but_hides_no_earlier_end(shared_dir, last_step):
    job(shared_dir, 6)
    on_first((shared_dir / "model.ckpt-6.rank-1.npz").unlink)
    (_, values), _ = warnings_of(lambda: job(shared_dir, last_step))
    from_all_ranks(None)
    weights = tf.get_variable("w0", [60])
    with tf.Session() as session:
        assert restore_weights(session, shared_dir, [weights]).endswith(f"-{last_step}")
        np.testing.assert_array_equal(session.run(weights), values[0])
    assert tf.train.load_variable(str(shared_dir), "global_step") == last_step
    assert tf.train.load_variable(str(shared_dir / "damaged/model.ckpt-6"), "global_step") == 6


@pytest.mark.ranks(2)
@pytest.mark.unoptimized
def test_what_cannot_be_resumed_is_refused_on_every_rank(shared_dir):
    job(shared_dir, 2)
    with pytest.raises(UsageError, match=r"its w0 has shape \(60,\), not \(61,\)"):
        job(shared_dir, 4, shape=(61,))
    on_first((shared_dir / "model.ckpt-2.rank-1.npz").unlink)
    with pytest.raises(DataError, match="No checkpoint .* is whole: .*rank-1.npz"):
        job(shared_dir, 4)
    manifest = shared_dir / "model.ckpt-2.ranks.json"
    on_first(lambda: manifest.write_text(json.dumps({"version": 99})))
    with pytest.raises(DataError, match="format version 99.*Upgrade gradwire"):
        job(shared_dir, 4)


@pytest.mark.ranks(2)
@pytest.mark.unoptimized
def test_a_part_that_cannot_be_written_fails_all_ranks_and_costs_no_checkpoint(shared_dir):
    job(shared_dir, 3)
    on_first((shared_dir / "model.ckpt-6.rank-1.npz").mkdir)
    with pytest.raises(TrainingError, match="Rank 1 cannot use"):
        job(shared_dir, 7)
    on_first((shared_dir / "model.ckpt-6.rank-1.npz").rmdir)
    assert job(shared_dir, 4)[0] == [3]


def test_another_rank_count_keeps_the_mean_of_the_residuals(shared_dir):
    model = LinearLoss([(20,)])
    step = tf.train.get_or_create_global_step()
    residuals = [gradient(20, rank) for rank in range(4)]

    def write_checkpoint_of_four_ranks():
        store = Store(shared_dir)
        tf.train.Saver().save(started_session(), store.prefix(0), write_meta_graph=False)
        parts = [store.write_part(0, r, {"w0:0/residual": residuals[r]}) for r in range(4)]
        store.publish(Manifest(0, parts), keep=1)

    on_first(write_checkpoint_of_four_ranks)
    train = hvd.DistributedOptimizer(SGD(1), grace=topk(0.5)).minimize(model.loss, step)
    with tf.train.MonitoredTrainingSession(hooks=[hvd.RankCheckpointHook(shared_dir)]) as session:
        for _ in range(2):
            session.run(train, {model.inputs[0]: np.zeros(20)})
        weights = session.run(model.variables[0])
    np.testing.assert_allclose(-weights, np.mean(residuals, 0), atol=1e-6)


@pytest.mark.ranks(2)
@pytest.mark.unoptimized
def test_a_checkpoint_written_without_gradwire_restores_and_ours_without_it(shared_dir):
    def plain_graph():
        model = LinearLoss([(60,), (7,)])
        step = tf.train.get_or_create_global_step()
        return model, tf.train.AdamOptimizer(0.1).minimize(model.loss, step), step

    def train_plainly():
        model, train, step = plain_graph()
        with started_session() as session:
            for number in range(5):
                session.run(train, model.feed(number))
            tf.train.Saver().save(session, str(shared_dir / "old" / "model.ckpt"), step)

    on_first(train_plainly)
    (taken, values), warned = warnings_of(lambda: job(shared_dir / "old", 7, scales=True))
    assert taken == [5, 6] and len(warned) == (hvd.rank() == 0)
    on_first(lambda: shutil.move(str(shared_dir / "old"), str(shared_dir / "moved")))
    with tf.Graph().as_default(), tf.Session() as session:
        model, _, _ = plain_graph()
        tf.train.Saver().restore(session, tf.train.latest_checkpoint(str(shared_dir / "moved")))
        np.testing.assert_array_equal(session.run(model.variables[0]), values[0])


def test_moving_statistics_are_averaged_before_a_checkpoint(shared_dir, ranks):
    outputs = tf.layers.batch_normalization(tf.fill([4, 2], 6.0 * hvd.rank()), training=True)
    optimizer = hvd.DistributedOptimizer(SGD(1), grace=topk())
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        train = optimizer.minimize(tf.reduce_sum(outputs), tf.train.get_or_create_global_step())
    with tf.train.MonitoredTrainingSession(hooks=[hvd.RankCheckpointHook(shared_dir)]) as session:
        session.run(train)
    saved = tf.train.load_variable(str(shared_dir), "batch_normalization/moving_mean")
    np.testing.assert_allclose(saved, 0.01 * 3 * (ranks - 1), rtol=1e-4)


@pytest.mark.ranks(2)
def test_an_estimator_resumes_exactly_with_its_saveable_input(shared_dir):
    def input_fn():
        rows = tf.data.Dataset.from_tensor_slices(gradient((60, 30), 0))
        rows = rows.shard(hvd.size(), hvd.rank()).shuffle(6, seed=1)
        iterator = tf.data.make_one_shot_iterator(rows)
        saveable = tf.data.experimental.make_saveable_from_iterator(iterator)
        tf.add_to_collection(tf.GraphKeys.SAVEABLE_OBJECTS, saveable)
        return iterator.get_next()

    def model_fn(features, mode, params):
        loss = tf.reduce_sum((tf.get_variable("w", initializer=tf.zeros([30])) - features) ** 2)
        optimizer = hvd.DistributedOptimizer(SGD(0.1), grace=params["grace"])
        train = optimizer.minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)

    def train_until(folder, *last_steps):
        estimator = tf.estimator.Estimator(model_fn, str(folder), params={"grace": topk()})
        for last_step in last_steps:
            estimator.train(input_fn, [hvd.RankCheckpointHook(folder, 4, last_step)])
            assert estimator.get_variable_value("global_step") == last_step
        return estimator.get_variable_value("w")

    expected = train_until(shared_dir / "calm", 9)
    np.testing.assert_array_equal(train_until(shared_dir / "resumed", 5, 5, 9), expected)
    assert (shared_dir / "resumed" / f"model.ckpt-9.rank-{hvd.rank()}.input.index").exists()


@pytest.mark.ranks(2, 3)
@pytest.mark.unoptimized
def test_a_finished_estimator_whose_directory_only_rank_0_has(shared_dir):
    def model_fn(features, mode):
        loss = tf.reduce_sum(tf.get_variable("w", [30]) * features)
        optimizer = hvd.DistributedOptimizer(SGD(0.1), grace=topk())
        train = optimizer.minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)

    class CountsSteps(tf.train.SessionRunHook):
        steps = 0

        def after_run(self, context, values):
            self.steps += 1

    for run, (max_steps, expected) in enumerate([(4, 4), (4, 0), (6, 2)]):
        folder = shared_dir / ("kept" if hvd.rank() == 0 else f"{run}-{hvd.rank()}")
        hooks = [hvd.BroadcastGlobalVariablesHook(0), CountsSteps()]
        estimator = tf.estimator.Estimator(model_fn, str(folder))
        estimator.train(lambda: tf.ones([30]), hooks, max_steps=max_steps)
        assert hooks[1].steps == expected


@pytest.mark.ranks(1)
def test_a_second_saver_on_the_directory_is_refused(shared_dir):
    tf.train.get_or_create_global_step()
    hooks = [hvd.RankCheckpointHook(shared_dir)]
    with pytest.raises(UsageError, match="save_checkpoint_secs=None"):
        tf.train.MonitoredTrainingSession(checkpoint_dir=str(shared_dir), hooks=hooks)
