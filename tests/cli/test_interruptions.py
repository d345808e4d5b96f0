"""One job that is killed and stopped in turn, beside one that is left alone."""

import re
import signal
import time

import psutil

from tests.cli.jobs import ONE_THREAD, WAVES_JOB, result_in, succeed
from tests.processes import is_running, wait_until
from tests.ranks import finish, start_cli

WITH_A_PREPROCESSOR = ("--np", 3, "--preprocessors", 1)


def start_until(step, model_dir, *flags):
    """Returns the job when it has only just begun the checkpoint of `step`."""
    process = start_cli(*WAVES_JOB, "--model-dir", model_dir, *flags, env=ONE_THREAD)
    wait_until(lambda: list(model_dir.glob(f"model.ckpt-{step}.*")), 120, pause=0.01)
    return process


def kill_rank(process, rank):
    """Requires all ranks to end soon, and the last line to name this one."""
    family = psutil.Process(process.pid).children(recursive=True)
    (victim,) = [
        each
        for each in family
        if not each.children() and each.environ().get("OMPI_COMM_WORLD_RANK") == str(rank)
    ]
    victim.kill()
    killed_at = time.monotonic()
    killed = finish(process)
    assert time.monotonic() - killed_at < 30
    assert killed.returncode != 0 and f"rank {rank}" in killed.stderr.splitlines()[-1]
    wait_until(lambda: not any(is_running(each.pid) for each in family))
    return killed


def next_checkpoint(model_dir):
    """The step of one that no run has begun, and that the next run reaches well after its start."""
    names = [path.name for path in model_dir.glob("model.ckpt-*")]
    return 40 + max(int(re.match(r"model.ckpt-(\d+)", name)[1]) for name in names)


def test_a_killed_rank_a_killed_preprocessor_and_sigterm_change_no_bit(calm, tmp_path):
    job = tmp_path / "job"

    kill_rank(start_until(40, job), rank=1)

    killed = kill_rank(start_until(next_checkpoint(job), job, *WITH_A_PREPROCESSOR), rank=2)
    assert "Resuming" in killed.stdout

    process = start_until(next_checkpoint(job), job, *WITH_A_PREPROCESSOR)
    process.send_signal(signal.SIGTERM)
    stopped = finish(process)
    assert stopped.returncode == 143 and not (job / "result.json").exists()
    *notes, last = stopped.stderr.splitlines()
    assert all("was cut off while it was written" in line for line in notes)
    step = re.search(r"step (\d+)", last)[1]
    assert (job / f"model.ckpt-{step}.ranks.json").exists()

    flags = (
        "--model-dir",
        job,
        "--preprocessors",
        1,
        "--also-compute",
        "--pipeline",
        "multi_bcast",
    )
    resumed = succeed(*WAVES_JOB, *flags)
    assert "Resuming" in resumed.stdout and "Waited for input" in resumed.stdout
    assert resumed.stderr == ""
    for key in ("weights_sha256", "steps", "skipped_steps", "dropped_examples", "metrics"):
        assert result_in(job)[key] == calm.result[key]
