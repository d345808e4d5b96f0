"""Reads the command line and runs one command."""

import argparse
import signal
import sys
import textwrap
from pathlib import Path
from typing import Any, Callable, List, NamedTuple, NoReturn, Optional, Sequence

from gradwire import __version__
from gradwire.cli import config, flags, tools, trained, training
from gradwire.errors import GradwireError, UsageError, did_you_mean, tell
from gradwire.files import reporting_storage_errors
from gradwire.runtime.failure import end_rank
from gradwire.runtime.placement import ALONE, find_placement
from gradwire.stack.choice import OpsNotBuiltError


class Command(NamedTuple):
    add_arguments: Callable[[argparse.ArgumentParser], object]
    run: Callable[[argparse.Namespace], int]
    """Its docstring, of one line, is the command's help."""
    passes_arguments_on: bool = False


COMMANDS = {
    "train": Command(training.add_train, training.train),
    "evaluate": Command(trained.add_evaluate, trained.evaluate),
    "predict": Command(trained.add_predict, trained.predict),
    "sample": Command(trained.add_sample, trained.sample),
    "export": Command(trained.add_export, trained.export),
    "convert": Command(tools.add_convert, tools.convert),
    "pipeline": Command(training.add_pipeline, training.pipeline),
    "tune": Command(training.add_tune, training.tune),
    "compare": Command(training.add_compare, training.compare),
    "estimate": Command(training.add_estimate, training.estimate),
    "launch": Command(tools.add_launch, tools.launch),
    "setup": Command(tools.add_setup, tools.setup),
    "doctor": Command(flags.add_ranks, tools.doctor),
    "bench": Command(tools.add_bench, tools.bench),
    "test": Command(tools.add_test, tools.test, passes_arguments_on=True),
}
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
        sentence = message if message.endswith((".", "?")) else f"{message}."
        raise UsageError(f"{sentence} See `{self.prog} --help`.")


def main(argv: Optional[Sequence[str]] = None) -> int:
    try:
        with reporting_storage_errors("a file"):
            return _run(list(sys.argv[1:] if argv is None else argv))
    except OpsNotBuiltError as error:
        return error.exit_code
    except GradwireError as error:
        # Rank 0 has read the same command line, so this gives it the first word.
        if (find_placement() or ALONE).rank > 0:
            end_rank(error)
        tell(f"gradwire: error: {error}")
        return error.exit_code
    except KeyboardInterrupt:
        tell("gradwire: interrupted.")
        return 128 + signal.SIGINT


def _run(argv: List[str]) -> int:
    if argv[:1] == ["--version"]:
        print(f"gradwire {__version__}")
        return 0
    is_checkout = Path(sys.argv[0]).name == "run.py"
    command_line = [*(["python", sys.argv[0]] if is_checkout else ["gradwire"]), *argv]
    is_named = bool(argv) and not argv[0].startswith("-")
    name = argv.pop(0) if is_named else DEFAULT_COMMAND
    if name not in COMMANDS:
        if argv[:1] in (["-h"], ["--help"]):
            print(_overview())
            return 0
        raise UsageError(
            f"There is no command {name!r}.{did_you_mean(name, COMMANDS)} The commands are "
            f"{', '.join(COMMANDS)}."
        )
    command = COMMANDS[name]
    parser = _Parser(
        prog=f"gradwire {name}",
        usage="%(prog)s [option ...]" if is_named else "gradwire [COMMAND] [option ...]",
        description=command.run.__doc__ if is_named else _overview(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command.add_arguments(parser)
    args, others = parser.parse_known_args(argv)
    if others and not command.passes_arguments_on:
        guess = did_you_mean(others[0].partition("=")[0], parser._option_string_actions)
        parser.error(f"unrecognized arguments: {' '.join(others)}.{guess}")
    if getattr(args, "config", None) is not None:
        config.fill_in(parser, args)
    args.others, args.command_line = others, command_line
    return command.run(args)


def _overview() -> str:
    rows = [
        textwrap.fill(f"  {name:<10}{command.run.__doc__}", 80, subsequent_indent=" " * 12)
        for name, command in COMMANDS.items()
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
