"""`--schedule` on the command line."""

import argparse

import pytest

from gradwire.errors import UsageError
from gradwire.jobs import size_schedule
from tests.cli.jobs import WAVES, train_flags
from tests.jobs.commands import run
from tests.ranks import run_cli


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


def test_a_first_size_that_contradicts_np_is_refused(data, tmp_path):
    job = run_cli(*train_flags(data, tmp_path / "job", "--np", 3, "--schedule", "2@step0"))
    assert job.returncode == 2 and "--np 3 contradicts" in job.stderr
    assert not (tmp_path / "job").exists()


@pytest.mark.ranks(2)
def test_a_size_that_cannot_work_is_refused_before_the_first_step(shared_dir):
    flags = ("--model-dir", shared_dir / "job", "--preprocessors", 1, "--schedule", "1@step9")
    with pytest.raises(UsageError, match="--schedule 1@step9: .*--also-compute"):
        run(*WAVES, *flags)
    assert not (shared_dir / "job").exists()
