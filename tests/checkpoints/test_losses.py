"""Checkpoints by the clock, and jobs that go on without a host. A folder stands for each disk."""

import contextlib
import json
import os
import shutil
import time
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.checkpoints.store import Store
from gradwire.checkpoints.weights import read_weights
from gradwire.errors import DataError
from gradwire.jobs.directory import with_weights
from gradwire.runtime.leaving import MIN_HOSTS, RESTART_CAUSE
from tests.checkpoints.test_hook import Killed, on_first, warnings_of
from tests.checkpoints.test_hook import job as hook_job
from tests.cli.jobs import WAVES
from tests.graph_helpers import LinearLoss, from_all_ranks, topk
from tests.jobs.commands import run
from tests.optimizers.test_delay import mean_after, on_a_slow_link
from tests.optimizers.test_updates import grace

pytestmark = [pytest.mark.unoptimized, pytest.mark.ranks(3)]

RULES = {
    "gradients": lambda: {"grace": topk()},
    "updates": lambda: {"grace": grace("topk+sign"), "exchange": "updates", "sync_delay": 2},
}


def job(folder, last_step, rule="gradients", killed_at=None, **saving):
    """Returns the steps that it took, and this rank's weights at their start and their end."""
    named = mock.patch("socket.gethostname", return_value=folder.name)
    with named, tf.Graph().as_default():
        model, step = LinearLoss([(60,), (7,)]), tf.train.get_or_create_global_step()
        optimizer = hvd.DistributedOptimizer(tf.train.MomentumOptimizer(0.1, 0.0), **RULES[rule]())
        train = optimizer.minimize(model.loss, step)
        hook = hvd.RankCheckpointHook(folder, last_step=last_step, **{"save_secs": 0, **saving})
        with tf.train.SingularMonitoredSession([hook]) as session:
            read, taken = session.raw_session().run, []
            first = read(model.variables[0]).copy()
            while not session.should_stop():
                taken.append(read(step))
                if taken[-1] == killed_at:
                    raise Killed
                session.run(train, model.feed(taken[-1]))
                time.sleep(saving.get("save_secs", 0))
            return taken, first, read(model.variables[0]).copy()


def disk(shared_dir, *hosts):
    return shared_dir / hosts[hvd.rank()]


def with_min_hosts():
    return mock.patch.dict(os.environ, {MIN_HOSTS: "1"})


@pytest.mark.parametrize("rule", RULES)
def test_checkpoints_by_the_clock_change_no_weight_and_push_out_no_other(rule, shared_dir):
    *_, calm = job(shared_dir / "calm", 30, rule)
    folder, saving = disk(shared_dir, "a", "b", "a"), {"save_steps": 5, "keep": 9}
    with pytest.raises(Killed):
        job(folder, 30, rule, killed_at=19, save_secs=0.03, **saving)
    from_all_ranks(None)
    store = Store(shared_dir / "a")
    timed = [step for step in store.steps() if store.read_manifest(step).is_timed]
    assert 1 <= len(timed) <= 2 and sorted(set(store.steps()) - set(timed)) == [5, 10, 15]
    assert tf.train.latest_checkpoint(str(store.directory)) == store.prefix(15)
    taken, _, weights = job(folder, 30, rule, **saving)
    assert taken[0] == timed[0] > 15
    np.testing.assert_equal(weights, calm)
    assert store.steps() == [30, 25, 20, 15, 10, 5]


@pytest.mark.parametrize("rule", RULES)
def test_any_host_can_be_the_first_and_the_old_one_catches_up(rule, shared_dir):
    calm = shared_dir / "calm"
    job(disk(shared_dir, "a", "b", "c"), 4, rule)
    job(calm, 4, rule)
    for hosts, last_step in (("bca", 7), ("abc", 10)):
        taken, _, weights = job(disk(shared_dir, *hosts), last_step, rule)
        expected, _, calm_weights = job(calm, last_step, rule)
        assert taken == expected
        np.testing.assert_equal(weights, calm_weights)


def test_without_the_first_host_only_its_unsent_part_is_lost(shared_dir):
    job(disk(shared_dir, "a", "b", "c"), 5)
    store = Store(shared_dir / "a")
    parts = [store.read_part(store.read_manifest(5), rank) for rank in range(3)]
    survivors = disk(shared_dir, "b", "c", "c")
    with pytest.raises(DataError, match=r"Rank 0's part of .* has stayed on a, .* --min-hosts"):
        job(survivors, 5)
    with with_min_hosts():
        (taken, _, last), warned = warnings_of(lambda: job(survivors, 6))
    assert taken == [5] and (hvd.rank() or "by step 5 is lost with a" in warned[0])
    store = Store(shared_dir / "b")
    residuals = [store.read_part(store.read_manifest(6), rank) for rank in range(3)]
    owed = sum(each["w0:0/residual"] for each in residuals) + parts[0]["w0:0/residual"]
    np.testing.assert_allclose(last - 0.1 * owed / 3, mean_after(6, 3), atol=1e-5)


def test_a_stop_under_min_hosts_leaves_the_first_hosts_part_on_another(shared_dir):
    with with_min_hosts():
        job(disk(shared_dir, "a", "b", "c"), 5)
        weights = job(disk(shared_dir, "b", "c", "c"), 8)[2]
    np.testing.assert_equal(weights, job(shared_dir / "calm", 8)[2])


def test_a_remote_rank_scores_the_mean_model_from_its_own_copy(shared_dir):
    folder = disk(shared_dir, "a", "b", "b")
    with on_a_slow_link():
        job(folder, 3, "updates")
    with mock.patch("socket.gethostname", lambda: folder.name), with_weights(folder, 3) as readable:
        assert folder in [readable, *readable.parents]
        np.testing.assert_allclose(read_weights(readable, ["w0"])[1]["w0"], mean_after(3, 3), 1e-4)


def test_the_copy_of_a_deleted_job_is_not_in_the_way(shared_dir):
    hook_job(disk(shared_dir, "a", "b", "a"), 3)
    on_first(lambda: shutil.rmtree(shared_dir / "a"))
    hook_job(shared_dir / "a", 3, shape=(9,))
    assert hook_job(disk(shared_dir, "a", "b", "a"), 3, shape=(9,))[0] == []


def test_under_updates_the_survivors_go_on_from_their_own_mean(shared_dir):
    with on_a_slow_link():
        *_, weights = job(disk(shared_dir, "a", "b", "c"), 5, "updates")
    with with_min_hosts():
        (_, first, _), _ = warnings_of(lambda: job(disk(shared_dir, "a", "c", "c"), 8, "updates"))
    np.testing.assert_allclose(first, np.mean(from_all_ranks(weights)[::2], 0), atol=1e-6)


@pytest.mark.parametrize("is_elastic", [False, True])
def test_an_emptied_first_disk_goes_on_from_the_copies_or_sets_them_aside(is_elastic, shared_dir):
    folder = disk(shared_dir, "a", "b", "c")
    job(folder, 5)
    on_first(lambda: shutil.rmtree(shared_dir / "a"))
    with with_min_hosts() if is_elastic else contextlib.nullcontext():
        (taken, *_), _ = warnings_of(lambda: job(folder, 6))
    assert taken[0] == (5 if is_elastic else 0)
    kept = [Store(each).steps() for each in shared_dir.glob("[bc]/earlier/*")]
    assert kept == ([] if is_elastic else [[5], [5]])


def test_another_job_at_the_same_path_on_another_host_is_left_alone(shared_dir):
    job(shared_dir / "b", 9)
    before = {path: path.read_bytes() for path in (shared_dir / "b").glob("model*")}
    for last_step in (2, 4):
        with with_min_hosts():
            assert job(disk(shared_dir, "a", "b", "a"), last_step)[0][0] == last_step - 2
    assert before == {path: path.read_bytes() for path in (shared_dir / "b").glob("model*")}


def test_a_host_that_cannot_keep_a_copy_still_takes_part(shared_dir):
    on_first((shared_dir / "file").touch)
    folder = disk(shared_dir, "a", "file/job", "a")
    with on_a_slow_link():
        job(folder, 3)
        np.testing.assert_equal(job(folder, 6)[2], job(shared_dir / "calm", 6)[2])


@pytest.mark.ranks(1)
def test_the_record_and_the_report_show_an_interruption_and_its_cost(shared_dir):
    flags = (*WAVES[:2], "--model-dir", shared_dir)
    run(*flags, "--steps", 3)
    with mock.patch.dict(os.environ, {RESTART_CAUSE: "<b> must leave"}):
        run(*flags, "--steps", 5)
    first, second = json.loads((shared_dir / "runs.json").read_text())["runs"]
    waited = second["first_step_time"] - Store(shared_dir).read_manifest(3).time
    assert "interruption" not in first and second["interruption"]["step"] == 3
    assert second["interruption"]["seconds"] == round(waited, 1) > 0
    report = (shared_dir / "report.html").read_text()
    assert "&lt;b&gt; must leave" in report and f"{waited:.1f} s" in report
