"""`--schedule` on the command line."""

import argparse

import pytest

from gradwire.jobs import size_schedule
from tests.cli.jobs import train_flags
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
