"""The best checkpoint, `--patience`, `--checkpoint`, and held-out metrics in TensorBoard."""

import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import tensorflow.compat.v1 as tf

from gradwire.errors import UsageError
from gradwire.runtime import leaving
from tests.cli.jobs import result_in
from tests.jobs.commands import run
from tests.jobs.plain_models import write_model

pytestmark = pytest.mark.unoptimized

LONG = ("--set", "count=200", "--checkpoint-every", 1)


def kept_steps(folder):
    return sorted(
        int(path.name.split("-")[1].split(".")[0]) for path in folder.glob("*.ranks.json")
    )


@pytest.mark.ranks(1)
def test_the_best_is_kept_across_runs_and_serves_each_command(shared_dir):
    flags, job = write_model(shared_dir), shared_dir / "job"
    run(*flags, "--set", "count=200", "--steps", 3, "--evaluations", 3)
    assert "step 3, nearness" in run(*flags, "--steps", 9, "--evaluations", 9)
    assert kept_steps(job) == [3, 7, 8, 9] and result_in(job)["best"]["step"] == 3

    for choice, nearness in (("best", 0), ("7", -4), ("last", -6)):
        run("evaluate", *flags, "--checkpoint", choice, "--out", shared_dir / choice)
        assert result_in(shared_dir / choice)["metrics"]["nearness"] == nearness
    run("evaluate", *flags, "--checkpoint", "best")
    assert result_in(job)["metrics"]["nearness"] == -6
    run("predict", *flags, "--checkpoint", "best")
    assert (job / "predictions/predictions.csv").read_text().split()[:3] == ["y", "0.0", "3.0"]
    run("export", *flags, "--checkpoint", "best")
    assert tf.train.load_variable(str(job / "export/variables/variables"), "weight") == 3
    with pytest.raises(UsageError, match="only the checkpoints of steps 3, 7, 8, 9"):
        run("export", *flags, "--checkpoint", 5)

    events = [one for path in job.glob("eval/*") for one in tf.train.summary_iterator(str(path))]
    values = [(one.step, value) for one in events for value in one.summary.value]
    scores = {step: value.simple_value for step, value in values if value.tag == "nearness"}
    assert scores == {step: -abs(step - 3) for step in range(1, 10)}


@pytest.mark.ranks(2)
def test_patience_stops_and_more_patience_goes_on(shared_dir):
    flags, job = write_model(shared_dir), shared_dir / "job"
    assert "Stopped at step 5" in run(*flags, *LONG, "--steps", 20, "--patience", 2)
    run(*flags)
    assert result_in(job)["steps"] == 5
    run(*flags, "--patience", 4)
    assert result_in(job)["steps"] == 7 and kept_steps(job) == [3, 5, 6, 7]
    run(*flags, "--patience", 0, "--steps", 9)
    assert result_in(job)["steps"] == 9 and kept_steps(job) == [3, 7, 8, 9]


@pytest.mark.ranks(1)
def test_without_metrics_the_lowest_loss_is_best(shared_dir):
    flags = write_model(shared_dir, ('METRICS = {"nearness": "max"}', ""))
    run(*flags, "--evaluations", 4)
    assert result_in(shared_dir / "job")["best"]["step"] == 4


@pytest.mark.ranks(1)
@pytest.mark.parametrize("stopped_at", [4, 5, 7])
def test_a_stop_changes_neither_the_patience_nor_the_best(shared_dir, stopped_at):
    signalling = f"""
    class Signal(tf.train.SessionRunHook):
        def after_run(self, context, values):
            import os
            if context.session.run("global_step:0") == {stopped_at}:
                os.kill(os.getpid(), 15)
    """
    peak = ("weight - 3", "weight - 4.9")
    hook = ("=train_op)", "=train_op, training_hooks=[Signal()])")
    flags, job = write_model(shared_dir, peak, hook, more=signalling), shared_dir / "job"
    length = ("--set", "count=200", "--steps", 40, "--checkpoint-every", 4, "--patience", 2)
    # In place of the end of the process, which the other tests share.
    leaves = mock.patch.object(leaving, "exit_after_stop", side_effect=InterruptedError)
    state = mock.patch.object(leaving._StopRequest, "is_asked_to_stop", False)
    with state, leaves, pytest.raises(InterruptedError):
        run(*flags, *length)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    assert kept_steps(job)[-1] < 12
    assert "Stopped at step 12" in run(*flags)
    assert result_in(job)["best"]["step"] == 4


@pytest.mark.ranks(1)
def test_the_best_outlives_the_history(shared_dir):
    flags = write_model(shared_dir)
    run(*flags, "--set", "count=200", "--steps", 4, "--evaluations", 4)
    for kept_bytes in (200, 1, None):
        job = Path(shutil.copytree(shared_dir / "job", shared_dir / f"kept-{kept_bytes}"))
        if kept_bytes:
            os.truncate(job / "history.json", kept_bytes)
        else:
            (job / "history.json").unlink()
        run(*flags[:2], "--model-dir", job, "--steps", 7, "--evaluations", 7)
        assert kept_steps(job) == [3, 5, 6, 7] and result_in(job)["best"]["step"] == 3
