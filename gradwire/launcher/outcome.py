"""How one start of a job ended, and the words for it."""

import signal
from typing import NamedTuple, Optional, Tuple

from gradwire.errors import UsageError
from gradwire.launcher.stopping import Departure, Interruption
from gradwire.runtime.failure import Failure
from gradwire.runtime.leaving import STOPPED_EXIT_CODE
from gradwire.runtime.processes import shell_exit_code

_FINAL_CODES = (UsageError.exit_code, 128 + signal.SIGINT)


class ExitReport(NamedTuple):
    """`summary` is the last line, and `details` go before it."""

    exit_code: int
    summary: str = ""
    details: str = ""
    may_restart: bool = False
    resize: Optional[Tuple[int, str]] = None


def of_saved(step: int) -> ExitReport:
    return ExitReport(STOPPED_EXIT_CODE, f"stopped by SIGTERM; step {step} is saved.")


def of_interruption(interruption: Interruption, why_unsaved: Optional[str]) -> ExitReport:
    """`why_unsaved` is None unless the ranks were given time to save."""
    ending = f"nothing was saved, as {why_unsaved}" if why_unsaved else "all ranks have ended."
    return ExitReport(128 + interruption.number, f"{interruption.describe()}; {ending}")


def of_failure(rank: int, failure: Failure, mpirun_log: str) -> ExitReport:
    return ExitReport(
        failure.exit_code,
        f"error on rank {rank}: {failure.cause}",
        mpirun_log + failure.traceback,
        may_restart=not failure.would_repeat and failure.exit_code not in _FINAL_CODES,
    )


def of_mpirun(return_code: int, log: str, had_started: bool) -> ExitReport:
    """An mpirun that gives up before it has started a rank would only do so again."""
    code = shell_exit_code(return_code) or 1
    summary = f"error: mpirun ended with code {code}."
    return ExitReport(code, summary, log, may_restart=had_started or return_code < 0)


def of_normal_end(departure: Departure, most_ranks: int) -> ExitReport:
    if departure.has_stopped:
        return ExitReport(STOPPED_EXIT_CODE, "stopped by SIGTERM; no rank named a saved step.")
    fault = departure.resize_fault(most_ranks)
    return ExitReport(1, f"error: {fault}") if fault else ExitReport(0, resize=departure.resize())
