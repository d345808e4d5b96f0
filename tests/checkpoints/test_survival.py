"""Checkpoints without a shared directory, of replicas that differ, and under mishaps."""

import contextlib
import fcntl
import os
import subprocess
import sys
import time

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.checkpoints import file_transfer as transfer
from gradwire.checkpoints import lock
from gradwire.checkpoints.store import Manifest, Store
from gradwire.errors import TrainingError, UsageError
from gradwire.rank_state import rank_state
from tests.checkpoints.test_hook import SGD, Killed, job, on_first, warnings_of
from tests.graph_helpers import LinearLoss, from_all_ranks, gradient, started_session, topk
from tests.jobs.test_job_folders import full_disk

pytestmark = pytest.mark.unoptimized


def own_folder(shared_dir):
    """Ranks 0 and 2 share a host."""
    return shared_dir / f"host-{hvd.rank() % 2}"


@pytest.mark.ranks(3)
def test_resume_is_exact_without_a_shared_directory(shared_dir):
    _, expected = job(shared_dir / "calm", 10)
    transfer._CHUNK_BYTES, chunk_bytes = 100, transfer._CHUNK_BYTES
    with pytest.raises(Killed):
        job(own_folder(shared_dir), 10, killed_at=5)
    taken, values = job(own_folder(shared_dir), 10)
    transfer._CHUNK_BYTES = chunk_bytes
    assert taken == list(range(3, 10))
    np.testing.assert_equal(values, expected)
    # Rank 0's directory alone is enough, wherever it is taken.
    np.testing.assert_equal(job(shared_dir / "host-0", 12)[1], job(shared_dir / "calm", 12)[1])


@pytest.mark.ranks(2)
def test_a_remote_rank_falls_back_with_the_others(shared_dir):
    _, expected = job(own_folder(shared_dir), 6)
    on_first((shared_dir / "host-0" / "model.ckpt-6.rank-1.npz").unlink)
    assert job(own_folder(shared_dir), 6)[0] == []  # Its host has a copy.
    for lost in ("rank-1.npz", "ranks.json"):
        paths = list(shared_dir.glob(f"host-*/**/model.ckpt-6.{lost}"))
        on_first(lambda paths=paths: [path.unlink() for path in paths])
        (taken, values), warned = warnings_of(lambda: job(own_folder(shared_dir), 6))
        assert taken == [3, 4, 5]
        np.testing.assert_equal(values, expected)
        if hvd.rank() == 0:
            (message,) = warned
            assert "host-0/model.ckpt-6" in message and "from step 3" in message


@pytest.mark.ranks(3)
def test_remote_ranks_get_the_mean_residual_of_another_size(shared_dir):
    model = LinearLoss([(20,)])
    step = tf.train.get_or_create_global_step()

    def write_checkpoint_of_two_ranks():
        store = Store(shared_dir / "host-0")
        parts = [store.write_part(0, r, {"w0:0/residual": gradient(20, r)}) for r in range(2)]
        tf.train.Saver().save(started_session(), store.prefix(0), write_meta_graph=False)
        store.publish(Manifest(0, parts), keep=1)

    on_first(write_checkpoint_of_two_ranks)
    train = hvd.DistributedOptimizer(SGD(1), grace=topk(1.0)).minimize(model.loss, step)
    hooks = [hvd.RankCheckpointHook(own_folder(shared_dir))]
    with tf.train.MonitoredTrainingSession(hooks=hooks) as session:
        session.run(train, {model.inputs[0]: np.zeros(20)})
        weights = session.run(model.variables[0])
    np.testing.assert_allclose(-weights, (gradient(20, 0) + gradient(20, 1)) / 2, atol=1e-6)


def independent_job(
    folder, last_step, mark=lambda replicas: None, before_step=lambda step: None, **saving
):
    """Ranks that never exchange anything. Returns the weights at the start and at the end."""
    with tf.Graph().as_default():
        model = LinearLoss([(5,)])
        step = tf.train.get_or_create_global_step()
        train = tf.train.MomentumOptimizer(1, 0.5).minimize(model.loss, step)
        mark(rank_state())
        hook = hvd.RankCheckpointHook(
            folder, last_step=last_step, **{"keep": 99, "save_steps": 4, **saving}
        )
        with tf.train.SingularMonitoredSession([hook]) as session:
            read = session.raw_session().run
            first = read(model.variables[0]).copy()
            while not session.should_stop():
                before_step(read(step))
                session.run(train, model.feed(read(step)))
            return first, read(model.variables[0]).copy()


def may_differ(replicas):
    replicas.may_differ = True


@pytest.mark.ranks(3)
def test_replicas_that_may_differ_resume_their_own_and_publish_their_mean(shared_dir):
    _, halfway = independent_job(own_folder(shared_dir), 5, may_differ)
    saved = tf.train.load_variable(str(shared_dir / "host-0"), "w0")
    np.testing.assert_allclose(saved, np.mean(from_all_ranks(halfway), 0), rtol=1e-6, atol=1e-6)
    first, last = independent_job(own_folder(shared_dir), 9, may_differ)
    np.testing.assert_array_equal(first, halfway)
    np.testing.assert_array_equal(last, independent_job(shared_dir / "calm", 9, may_differ)[1])


@pytest.mark.ranks(3)
def test_asynchronous_ranks_save_at_the_slowest_step_and_do_not_wait_for_it(shared_dir):
    def mark(replicas):
        replicas.may_differ = replicas.is_asynchronous = True

    def hold_back(step):
        (shared_dir / f"{hvd.rank()}-at-{step}").touch()
        # It only goes on if the others pass four checkpoints without it.
        while hvd.rank() == 1 and not all((shared_dir / f"{r}-at-19").exists() for r in (0, 2)):
            time.sleep(0.01)
        time.sleep(0.02 * (hvd.rank() == 1))

    _, weights = independent_job(shared_dir / "job", 20, mark, hold_back)
    from_all_ranks(None)
    store = Store(shared_dir / "job")
    assert store.steps()[0] == 20 and len(store.steps()) >= 3
    for step in store.steps():
        assert tf.train.load_variable(store.prefix(step), "global_step") == step
    np.testing.assert_array_equal(independent_job(shared_dir / "job", 20, mark)[0], weights)


@pytest.mark.ranks(2)
def test_the_last_checkpoint_of_asynchronous_ranks_comes_after_those_by_the_clock(shared_dir):
    def mark(replicas):
        replicas.may_differ = replicas.is_asynchronous = True

    last_step, saving = (60, 3)[hvd.rank()], {"save_steps": 99, "save_secs": 0.02}
    independent_job(shared_dir, last_step, mark, lambda step: time.sleep(0.01), **saving)
    from_all_ranks(None)
    (step,) = Store(shared_dir).steps()
    assert step > 3 and not Store(shared_dir).read_manifest(step).is_timed


@pytest.mark.ranks(3)
def test_replicas_that_have_drifted_apart_are_reported(shared_dir):
    _, warned = warnings_of(lambda: independent_job(shared_dir, 4))
    assert len(warned) == (hvd.rank() == 0)
    for message in warned:
        assert "at step 4, rank 1, 2 and rank 0 differ in 1 of 1 weights, such as w0" in message


@pytest.mark.ranks(2)
def test_a_local_variable_is_no_drift_and_stays_its_ranks_own(shared_dir):
    def run(folder, last_step):
        with tf.Graph().as_default():
            model, step = LinearLoss([(5,), (3,)]), tf.train.get_or_create_global_step()
            optimizer = hvd.DistributedOptimizer(tf.train.AdamOptimizer(), grace=topk())
            optimizer.register_local_var(model.variables[1])
            train = optimizer.minimize(model.loss, step)
            hooks = [hvd.RankCheckpointHook(folder, 2, last_step)]
            with tf.train.SingularMonitoredSession(hooks) as session:
                while not session.should_stop():
                    session.run(train, model.feed(session.raw_session().run(step)))
                return session.raw_session().run(model.variables)

    run(shared_dir / "resumed", 3)
    np.testing.assert_equal(run(shared_dir / "resumed", 6), run(shared_dir / "calm", 6))


@pytest.mark.ranks(2)
def test_a_disk_that_takes_no_more_costs_no_checkpoint(shared_dir):
    """A part has some 5 kB, and the variables 12 kB."""
    _, expected = job(shared_dir / "calm", 7, shape=(1000,))
    job(shared_dir / "job", 3, shape=(1000,))
    from_all_ranks(None)
    before = sorted(os.listdir(shared_dir / "job"))
    for rank, most_bytes in [(0, 2000), (0, 6000), (1, 2000)]:
        disk = full_disk(most_bytes) if hvd.rank() == rank else contextlib.nullcontext()
        message = f"Rank {rank} .*: File too large. Step 6 is not"
        with disk, pytest.raises(TrainingError, match=message):
            job(shared_dir / "job", 7, shape=(1000,))
        from_all_ranks(None)
        assert sorted(os.listdir(shared_dir / "job")) == before
    np.testing.assert_equal(job(shared_dir / "job", 7, shape=(1000,))[1], expected)


@pytest.mark.ranks(2)
def test_a_living_jobs_lock_keeps_all_ranks_out_and_a_dead_ones_does_not(shared_dir):
    holding = "import fcntl, sys; f = open(sys.argv[1], 'a'); fcntl.flock(f, 2); print(); input()"
    lock._PATIENCE_SECONDS, patience = 0.3, lock._PATIENCE_SECONDS
    if hvd.rank() == 0:
        command = [sys.executable, "-uc", holding, shared_dir / "lock"]
        other = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        other.stdout.readline()
    with pytest.raises(UsageError, match="Another job is training in"):
        job(shared_dir, 2)
    lock._PATIENCE_SECONDS = patience
    if hvd.rank() == 0:
        other.kill()
        other.wait()
    assert job(shared_dir, 2)[0] == [0, 1]
    on_first(lambda: fcntl.flock((shared_dir / "lock").open(), fcntl.LOCK_EX | fcntl.LOCK_NB))
