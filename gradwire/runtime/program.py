"""Runs a script, a module or a line of code as Python would, in a prepared process.

Being the caller is the only way to see a `SystemExit` before Python starts waiting for threads
and for MPI, by which time the other ranks have failed and taken the blame.
"""

import faulthandler
import gc
import io
import logging
import os
import re
import runpy
import sys
import types
import warnings
from typing import List, Optional

from gradwire.errors import GradwireError, tell
from gradwire.runtime.environment import apply_defaults, prepare_rank
from gradwire.runtime.failure import end_rank, report
from gradwire.runtime.gpus import gpu_warnings, visible_gpus
from gradwire.runtime.placement import find_placement

# At Python's 700, collecting garbage takes a quarter of the import of TensorFlow.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000

_NOTICES = re.compile(
    r"From .*(is deprecated|has been deprecated)"
    r"|\s*The TensorFlow contrib module will not be included",
    re.DOTALL,
)


def run_program(python_args: List[str]) -> None:
    """Takes `script.py ...`, `-m module ...` or `-c code ...`."""
    placement = find_placement()
    faulthandler.enable()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="surrogateescape")  # File names need not be UTF-8.
    hide_startup_noise()
    prepare_rank()
    if placement and placement.local_rank == 0:
        for warning in gpu_warnings(placement.local_size):
            tell(f"gradwire: warning: {warning}")
        if visible_gpus():
            report(kind="gpus")
    process = os.getpid()
    try:
        run_as_main(python_args)
    except SystemExit as request:
        if not placement or os.getpid() != process:
            raise
        if request.code not in (None, 0):
            end_rank(request)
    except BaseException as error:
        error.__traceback__ = _without_our_frames(error.__traceback__)
        if placement:
            sys.excepthook(type(error), error, error.__traceback__)
        elif not isinstance(error, (GradwireError, KeyboardInterrupt)):
            raise
        end_rank(error)  # Reached in a job only if the script has replaced the hook.
    report(kind="finished")


def run_as_main(python_args: List[str]) -> None:
    first, *rest = python_args
    if first == "-m":
        # Files in the working folder must not shadow what gradwire's own programs import.
        if not rest[0].startswith("gradwire."):
            sys.path[0] = os.getcwd()
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.path[0] = ""
        sys.argv = ["-c", *rest[1:]]
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(first))
        sys.argv = python_args
        runpy.run_path(first, run_name="__main__")


def _without_our_frames(trace: Optional[types.TracebackType]) -> Optional[types.TracebackType]:
    while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy", "pkgutil"):
        trace = trace.tb_next
    return trace


def hide_startup_noise() -> None:
    """Hides what TensorFlow says on every start. It reads its log level once, on import."""
    apply_defaults(os.environ, {"TF_CPP_MIN_LOG_LEVEL": "1"})
    logging.getLogger("tensorflow").addFilter(_is_news)
    for category in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings("ignore", category=category, module=r"tensor(flow|board)")


def _is_news(record: logging.LogRecord) -> bool:
    if record.levelno != logging.WARNING:
        return True
    try:
        return not _NOTICES.match(record.getMessage())
    except (TypeError, ValueError):
        return True  # A malformed call, which the handler reports.
