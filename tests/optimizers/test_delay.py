"""Updates that are used later: stopping, resuming, and saving the mean model."""

import contextlib
import json
import shutil
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import gradwire.keras
import gradwire.tensorflow as hvd
from gradwire import kungfu
from gradwire.checkpoints import writing
from gradwire.checkpoints.weights import read_weights
from gradwire.errors import DataError
from gradwire.runtime import leaving
from tests.checkpoints.test_hook import Killed, on_first, warnings_of
from tests.cli.jobs import WAVES, result_in
from tests.graph_helpers import LinearLoss, from_all_ranks, started_session
from tests.jobs.commands import run
from tests.jobs.test_fine_tuning import copy_without_checkpoint
from tests.kungfu.simulation import assert_close
from tests.optimizers.test_updates import grace
from tests.ranks import run_cli

pytestmark = pytest.mark.unoptimized


def build(compressor="topk+sign", use_resource=False, **options):
    """The loss is linear, so no exchange may move the mean model from that of plain SGD."""
    model, step = LinearLoss([(60,), (7,)], use_resource), tf.train.get_or_create_global_step()
    optimizer = tf.train.MomentumOptimizer(0.1, 0.0)
    optimizer = hvd.DistributedOptimizer(
        optimizer, grace=grace(compressor), exchange="updates", **options
    )
    return model, step, optimizer.minimize(model.loss, step)


def mean_after(steps, ranks):
    """`steps` are those that each rank has taken."""
    with tf.Graph().as_default():
        gradients = LinearLoss([(60,)]).gradients
    steps = np.broadcast_to(steps, ranks)
    taken = [gradients(rank, step)[0] for rank in range(ranks) for step in range(steps[rank])]
    return -0.1 * np.sum(taken, 0) / ranks


def job(folder, last_step, before_step=lambda number: None, sync_delay=3, **options):
    """Returns the step that this rank has reached, and its weights."""
    with tf.Graph().as_default():
        model, step, train = build(sync_delay=sync_delay, **options)
        final = tf.train.FinalOpsHook([step, model.variables[0]])
        hooks = [hvd.RankCheckpointHook(folder, 4, last_step), final]
        with tf.train.MonitoredTrainingSession(hooks=hooks) as session:
            while not session.should_stop():
                number = session.run(step)
                if before_step(number):
                    break
                session.run(train, model.feed(number))
        return final.final_ops_values


def killed_at(step):
    def kill(number):
        if number == step:
            raise Killed

    return kill


def saved_in(folder):
    return from_all_ranks(hvd.rank() == 0 and read_weights(folder, ["w0"])[1]["w0"])[0]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("options", [{}, {"compressor": "randomk", "sync_every": 2}])
def test_resume_is_exact_with_messages_in_flight(options, shared_dir):
    calm = job(shared_dir / "calm", 11, **options)
    with pytest.raises(Killed):
        job(shared_dir / "killed", 11, killed_at(6), **options)
    np.testing.assert_equal(job(shared_dir / "killed", 11, **options), calm)
    assert_close(saved_in(shared_dir / "killed"), mean_after(11, 3))


@pytest.mark.ranks(2)
def test_another_delay_goes_on_from_the_mean_model(shared_dir):
    for last_step, delay in ((3, 0), (9, 4), (12, 1), (14, 0)):
        job(shared_dir, last_step, sync_delay=delay)
        assert_close(saved_in(shared_dir), mean_after(last_step, 2))


@pytest.mark.ranks(3)
def test_sigterm_on_one_rank_stops_all_at_the_exchange_that_tells_of_it(shared_dir):
    def signal(number):
        leaving._StopRequest.is_asked_to_stop |= (number, hvd.rank()) == (4, 1)

    forgotten = mock.patch.object(leaving._StopRequest, "is_asked_to_stop", False)
    with forgotten, mock.patch.object(leaving, "exit_after_stop") as stop:
        reached, _ = job(shared_dir / "stopped", 20, signal, sync_delay=2)
    assert reached == stop.call_args[0][0] == 7
    calm = job(shared_dir / "calm", 10, sync_delay=2)
    np.testing.assert_equal(job(shared_dir / "stopped", 10, sync_delay=2), calm)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("leaves_at, others_reach", [(3, 4), (4, 7)])
def test_a_rank_that_leaves_stops_the_others_soon_after(leaves_at, others_reach, shared_dir):
    """At a checkpoint, or once the step that lacks its message has made its own update."""
    reached, _ = job(shared_dir, 20, lambda at: (at, hvd.rank()) == (leaves_at, 1), sync_delay=2)
    assert from_all_ranks(reached) == [others_reach, leaves_at]
    assert job(shared_dir, 9, sync_delay=2)[0] == 9


@contextlib.contextmanager
def on_a_slow_link():
    with mock.patch.object(writing, "is_quick", lambda group, size, seconds: size == 0):
        yield


@pytest.mark.ranks(3)
def test_on_a_slow_link_each_host_keeps_its_part(shared_dir):
    calm, first = job(shared_dir / "calm", 11), shared_dir / "host-0"
    own = shared_dir / f"host-{hvd.rank() % 2}"
    with on_a_slow_link():
        with pytest.raises(Killed):
            job(own, 11, killed_at(6))
        assert not list(first.glob("*rank-1*"))
        with pytest.raises(DataError, match=r"only rank 0's own weights.* up to step 4"):
            read_weights(first, ["w0"])
        assert tf.train.latest_checkpoint(str(first)) is None
        job(own, 4)
        assert_close(saved_in(first), mean_after(4, 3))
        np.testing.assert_equal(job(own, 11), calm)
    assert_close(saved_in(first), mean_after(11, 3))

    with pytest.raises(DataError, match=r"Rank 1's part of .*ckpt-11 has stayed on .* copy its"):
        job(first, 13)
    on_first(lambda: shutil.copytree(shared_dir / "host-1" / "remote", first / "remote"))
    np.testing.assert_equal(job(first, 13), job(shared_dir / "calm", 13))


@pytest.mark.ranks(2)
def test_a_part_that_has_stayed_behind_is_fetched_for_the_mean(shared_dir):
    own = shared_dir / f"host-{hvd.rank()}"
    with on_a_slow_link():
        with pytest.raises(Killed):
            job(own, 9, killed_at(5))
        job(own, 7, sync_delay=1)
    assert_close(saved_in(shared_dir / "host-0"), mean_after(7, 2))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("peers", ["open", "closed", "at the mean"])
def test_a_saver_on_rank_0_writes_the_mean_model(peers, shared_dir):
    model, _, train = build(use_resource=peers == "closed", sync_delay=2)
    session, saver = started_session(), tf.train.Saver()
    for number in range(5):
        session.run(train, model.feed(number))
    own = session.run(model.variables[0]).copy()
    if peers == "closed" and hvd.rank() > 0:
        session.close()
    with kungfu.mean_model(session) if peers == "at the mean" else contextlib.nullcontext():
        if hvd.rank() == 0:
            saver.save(session, str(shared_dir / "model"))
    assert_close(saved_in(shared_dir), mean_after(5, 3))
    if hvd.rank() == 0:
        np.testing.assert_equal(session.run(model.variables[0]), own)


@pytest.mark.ranks(2)
def test_a_saver_keeps_what_the_script_has_set_and_tells_sessions_apart(shared_dir):
    model, _, train = build(sync_delay=1)
    best, saver = tf.Variable(0.0, False, name="best"), tf.train.Saver()
    longer, shorter = started_session(), started_session()
    best.load(0.75 * (hvd.rank() == 0), shorter)
    for session, steps in ((longer, 6), (shorter, 3)):
        for number in range(steps):
            session.run(train, model.feed(number))
    with kungfu.mean_model(shorter):
        pass
    from_all_ranks(None)
    if hvd.rank() == 0:
        first = saver.save(shorter, str(shared_dir / "shorter"))
        saver.restore(longer, first)
        for prefix in (first, saver.save(longer, str(shared_dir / "restored"))):
            assert_close(tf.train.load_variable(prefix, "w0"), mean_after(3, 2))
            assert tf.train.load_variable(prefix, "best") == 0.75
    from_all_ranks(None)


@pytest.mark.ranks(2)
def test_keras_and_object_checkpoints_on_rank_0_hold_the_mean_model(shared_dir):
    def network():
        return tf.keras.Sequential([tf.keras.layers.Dense(4, input_shape=[20])])

    model, random = network(), np.random.RandomState(hvd.rank())
    optimizer = gradwire.keras.DistributedOptimizer(
        tf.keras.optimizers.Adam(0.05), grace=grace("topk+sign"), exchange="updates"
    )
    model.compile(optimizer, "mse")
    model.fit(random.randn(64, 20), random.randn(64, 4), batch_size=8, verbose=0)
    own = model.get_weights()[0].copy()
    mean = np.mean(from_all_ranks(own), 0)
    assert np.abs(mean - own).max() > 0.01
    if hvd.rank() == 0:
        model.save(str(shared_dir / "whole.h5"))
        for name in ("weights.h5", "objects"):
            model.save_weights(str(shared_dir / name))
        np.testing.assert_equal(model.get_weights()[0], own)
        for name in ("whole.h5", "weights.h5", "objects"):
            with tf.Graph().as_default(), tf.Session().as_default():
                loaded = network()
                loaded.load_weights(str(shared_dir / name))
                np.testing.assert_allclose(loaded.get_weights()[0], mean, atol=1e-6)
    from_all_ranks(None)


OVERFLOWING = """
import horovod.tensorflow as hvd
import tensorflow.compat.v1 as tf
from gradwire.training.train_op import minimize

def input_fn(mode):
    return tf.data.Dataset.range(1000 if mode == "train" else 2).batch(1)

def model_fn(features, mode, params):
    step = tf.train.get_global_step()
    rows = tf.sin(tf.to_float(features * tf.range(20, dtype="int64")))
    loss = tf.reduce_sum((tf.get_variable("w", [20]) - rows) ** 2)
    if mode != "train":
        return tf.estimator.EstimatorSpec(mode, loss=loss)
    loss /= tf.to_float(tf.not_equal(step % 4, 1) | (hvd.rank() == 0))
    optimizer = tf.train.AdamOptimizer(0.1)
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op={})
"""


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "op", ["minimize(optimizer, loss, params)", "optimizer.minimize(loss, step)"]
)
def test_a_job_in_which_one_rank_overflows_resumes_exactly(op, shared_dir):
    calm, resumed, model = shared_dir / "calm", shared_dir / "resumed", shared_dir / "model.py"
    on_first(lambda: model.write_text(OVERFLOWING.format(op)))
    flags = ("--model", model, "--loss-scale", "dynamic", "--sync", "updates")
    flags += ("--compressor", "topk+sign", "--steps", 12, "--checkpoint-every", 7)
    assert "% apart" in run(*flags, "--set", "sync_delay=3", "--model-dir", calm)
    copy_without_checkpoint(12, calm, resumed)
    run(*flags, "--model-dir", resumed)
    result = result_in(resumed)
    assert result["weights_sha256"] == result_in(calm)["weights_sha256"]
    assert (result["steps"], result["skipped_steps"]) == (12, 3) and 0 < result["models_apart"] < 9


@pytest.mark.ranks(2)
def test_a_new_job_on_one_host_stores_no_delay_and_a_stored_one_keeps_its_rule(shared_dir):
    settings = shared_dir / "settings.json"
    flags = (*WAVES[:2], "--sync", "updates", "--compressor", "topk", "--model-dir", shared_dir)
    run(*flags, "--steps", 2)
    fields = json.loads(settings.read_text())
    assert fields["sync_params"] == {"sync_every": 1, "sync_delay": 0, "sync_correction": True}
    on_first(lambda: settings.write_text(json.dumps({**fields, "sync_params": {"sync_every": 1}})))
    warnings_of(lambda: run(*flags, "--steps", 3))  # Such a job had no corrections to drop.
    assert json.loads(settings.read_text())["sync_params"]["sync_correction"] is False


SAVES_LATE = """
import sys, time
import horovod.tensorflow as hvd
import tensorflow.compat.v1 as tf

def train():
    weights = tf.get_variable("weights", initializer=tf.zeros([100]))
    loss = tf.reduce_sum(weights * tf.range(100.0) * (1 + 2 * hvd.rank()))
    step = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(1)).minimize(loss)
    session = tf.Session()
    session.run(tf.global_variables_initializer())
    for _ in range(5):
        session.run(step)
    if hvd.rank() == 0:
        time.sleep(1)
        tf.train.Saver().save(session, sys.argv[1])
        hvd.shutdown()
        tf.train.Saver().save(session, sys.argv[1] + "-later")

hvd.init()
train()
"""


def test_an_unchanged_script_saves_the_mean_after_its_peer_has_finished(tmp_path):
    (tmp_path / "script.py").write_text(SAVES_LATE)
    flags = ("--compressor", "topk+sign", "--sync", "updates", "--sync-delay", 2)
    ended = run_cli("launch", *flags, tmp_path / "script.py", tmp_path / "model")
    assert ended.returncode == 0 and "the mean of 2 ranks' models" in ended.stderr, ended.stderr
    for name in ("model", "model-later"):
        saved = tf.train.load_variable(str(tmp_path / name), "weights")
        np.testing.assert_allclose(saved, -10 * np.arange(100), rtol=1e-4, atol=1e-3)
