"""Reads the command line and runs one command."""

import argparse
import importlib
import signal
import sys
import textwrap
from typing import Any, List, NoReturn, Optional, Sequence

from gradwire import __version__
from gradwire.errors import GradwireError, UsageError
from gradwire.files import reporting_storage_errors
from gradwire.runtime.failure import end_rank
from gradwire.runtime.placement import find_placement
from gradwire.stack.choice import OpsNotBuiltError

# Each is a module of gradwire.cli with `add_arguments(parser)` and `run(args) -> int`. Its
# docstring, of one line, is its help.
COMMANDS = (
    "train",
    "evaluate",
    "predict",
    "sample",
    "export",
    "convert",
    "pipeline",
    "tune",
    "compare",
    "estimate",
    "launch",
    "setup",
    "doctor",
    "bench",
    "test",
)
DEFAULT_COMMAND = "train"


class _Parser(argparse.ArgumentParser):
    """Takes `_` for `-` in flags, and raises its errors."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def _parse_optional(self, arg_string: str) -> Any:
        # Respelt only for the look-up, so values and a script's own arguments stay as typed.
        flag, equals, value = arg_string.partition("=")
        if flag.startswith("--") and flag not in self._option_string_actions:
            arg_string = flag.replace("_", "-") + equals + value
        return super()._parse_optional(arg_string)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def main(argv: Optional[Sequence[str]] = None) -> int:
    try:
        with reporting_storage_errors("a file"):
            return _run(list(sys.argv[1:] if argv is None else argv))
    except OpsNotBuiltError as error:
        return error.exit_code
    except GradwireError as error:
        placement = find_placement()
        # Rank 0 has read the same command line, so this gives it the first word.
        if placement and placement.rank > 0:
            end_rank(error)
        print(f"gradwire: error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("gradwire: interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT


def _run(argv: List[str]) -> int:
    if argv[:1] == ["--version"]:
        print(f"gradwire {__version__}")
        return 0
    is_named = bool(argv) and not argv[0].startswith("-")
    name = argv.pop(0) if is_named else DEFAULT_COMMAND
    if name not in COMMANDS:
        if argv[:1] in (["-h"], ["--help"]):
            print(_overview())
            return 0
        raise UsageError(f"There is no command {name!r}. The commands are {', '.join(COMMANDS)}.")
    command = _load(name)
    parser = _Parser(
        prog=f"gradwire {name}",
        usage="%(prog)s [option ...]" if is_named else "gradwire [COMMAND] [option ...]",
        description=command.__doc__ if is_named else _overview(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command.add_arguments(parser)
    if getattr(command, "PASSES_ARGUMENTS_ON", False):
        args, others = parser.parse_known_args(argv)
        args.others = others
    else:
        args = parser.parse_args(argv)
    return int(command.run(args))


def _load(name: str) -> Any:
    return importlib.import_module(f"gradwire.cli.{name}")


def _overview() -> str:
    rows = [
        textwrap.fill(f"  {name:<10}{_load(name).__doc__}", 80, subsequent_indent=" " * 12)
        for name in COMMANDS
    ]
    return "\n".join(
        [
            "Gradient compression and distributed training for TensorFlow 1.15 on Horovod.",
            "",
            "commands:",
            *rows,
            "",
            f"`{DEFAULT_COMMAND}` is the default, and has the options below.",
            "`gradwire COMMAND --help` describes the others.",
        ]
    )
