"""`--schedule` and SIGTERM on the command line."""

import argparse
import re
import signal

import pytest

from gradwire.jobs import size_schedule
from tests.cli.jobs import ONE_THREAD, WAVES_JOB, result_in, succeed, train_flags
from tests.processes import wait_until
from tests.ranks import finish, run_cli, start_cli


def test_a_schedule_gives_each_step_its_size():
    stages = size_schedule.parse(" 4@step100, 4 @ Step 150,1@step200,")
    sizes = [size_schedule.size_at(stages, step) for step in (0, 99, 100, 199, 200, 10**6)]
    assert sizes == [None, None, 4, 4, 1, 1]


@pytest.mark.parametrize(
    "text, message",
    [
        ("2:3,4:5", "size:steps, write 2@step0,4@step3; for steps:size, 3@step0,5@step2"),
        ("4@100", "not like 4@step100"),
        ("", "not like"),
        ("0@step5", "no ranks"),
        ("2@step5,3@step5", "does not come after step 5"),
    ],
)
def test_a_schedule_that_could_be_misread_is_refused(text, message):
    with pytest.raises(argparse.ArgumentTypeError, match=message):
        size_schedule.parse(text)


@pytest.mark.parametrize(
    "flags, message",
    [
        (("--np", 3, "--schedule", "2@step0"), "--np 3 contradicts"),
        (("--preprocessors", 1, "--schedule", "1@step9"), "--schedule 1@step9: "),
    ],
)
def test_a_size_that_cannot_work_is_refused_before_the_first_step(data, tmp_path, flags, message):
    job = run_cli(*train_flags(data, tmp_path / "job", *flags))
    assert job.returncode == 2 and message in job.stderr and not (tmp_path / "job").exists()


def test_a_schedule_does_what_separate_runs_do(tmp_path):
    flags = (*WAVES_JOB[:2], "--compressor", "topk", "--model-dir")
    for ranks, steps in [(2, 2), (1, 5)]:
        succeed(*flags, tmp_path / "by hand", "--np", ranks, "--steps", steps)
    schedule = ("--steps", 5, "--schedule", "2@step0,1@step2,3@step5")
    job = succeed(*flags, tmp_path / "scheduled", *schedule)
    assert re.findall(r"Waves on (\d) rank", job.stdout) == ["2", "1"]
    for key in ("weights_sha256", "steps", "metrics"):
        assert result_in(tmp_path / "scheduled")[key] == result_in(tmp_path / "by hand")[key]


def test_sigterm_saves_one_step_on_all_ranks_and_the_job_goes_on_exactly(calm, tmp_path):
    flags = (*WAVES_JOB, "--model-dir", tmp_path)
    process = start_cli(*flags, "--np", 3, "--preprocessors", 1, env=ONE_THREAD)
    wait_until(lambda: list(tmp_path.glob("model.ckpt-20.*")), 120)
    process.send_signal(signal.SIGTERM)
    stopped = finish(process)
    assert stopped.returncode == 143 and not (tmp_path / "result.json").exists()
    step = re.search(r"step (\d+)", stopped.stderr.splitlines()[-1]).group(1)
    assert (tmp_path / f"model.ckpt-{step}.ranks.json").exists()

    assert succeed(*flags).stderr == ""
    assert result_in(tmp_path)["weights_sha256"] == calm["weights_sha256"]
