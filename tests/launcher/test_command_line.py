"""Reading the command line, which needs no stack."""

import sys

import pytest

from gradwire.cli.main import COMMANDS, _Parser
from tests.ranks import run_cli

WITHOUT_PACKAGES = (sys.executable, "-S")


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_help_needs_only_the_standard_library(command, tmp_path):
    home = tmp_path / "home"
    result = run_cli(*command, "--help", python=WITHOUT_PACKAGES, env={"GRADWIRE_HOME": home})

    assert (result.returncode, result.stderr) == (0, "")
    assert all(name in result.stdout for name in command or COMMANDS)
    assert not home.exists()


@pytest.mark.parametrize(
    "arguments, complaint",
    [
        (["lunch"], "no command 'lunch'"),
        (["launch"], "Name the script"),
        (["launch", "absent.py"], "absent.py: no such script"),
        (["launch", "python", "train.py"], "Give the script alone"),
        (["launch", "--np", "0", __file__], "at least 1, not 0"),
        (["launch", "--np", "two", __file__], "'two'"),
        (["setup", "--fast"], "--fast"),
    ],
)
def test_a_usage_error_is_one_line_before_any_set_up(arguments, complaint, tmp_path):
    result = run_cli(*arguments, python=WITHOUT_PACKAGES, env={"GRADWIRE_HOME": tmp_path})

    assert result.returncode == 2
    (message,) = result.stderr.splitlines()
    assert complaint in message


def test_flags_take_underscores_and_values_keep_theirs():
    parser = _Parser()
    parser.add_argument("--model-dir")
    parser.add_argument("--batch-size")
    args = parser.parse_args(["--model_dir=my_run", "--batch_size", "a_b"])

    assert (args.model_dir, args.batch_size) == ("my_run", "a_b")
