"""Starts a job again: after a failure at the same size, or at the size that its ranks ask for."""

import signal
import sys
from typing import Dict

from gradwire.launcher.mpirun import Launch
from gradwire.launcher.options import JobOptions
from gradwire.launcher.output import Output
from gradwire.launcher.stopping import Interruption
from gradwire.launcher.supervisor import supervise
from gradwire.runtime.leaving import INIT_CHECKPOINT, MOST_RANKS
from gradwire.runtime.processes import handling_signals


def run_to_the_end(launch: Launch, ranks: int, options: JobOptions) -> int:
    """Runs the job as often as it takes, and returns its exit code."""
    sys.stdout.flush()
    sys.stderr.flush()
    output, interruption = Output(), Interruption()
    variables: Dict[str, str] = {MOST_RANKS: str(launch.most_ranks)}
    restarts = 0
    with handling_signals([signal.SIGINT, signal.SIGTERM, signal.SIGHUP], interruption.note):
        while True:
            outcome = supervise(launch.setting(variables), ranks, options, output, interruption)
            if outcome.resize and not interruption.number:
                ranks, variables[INIT_CHECKPOINT] = outcome.resize
            elif outcome.may_restart and restarts < options.max_restarts:
                restarts += 1
                if not interruption.number:
                    count = f"restart {restarts} of {options.max_restarts}"
                    output.conclude(f"gradwire: {count}, after an {outcome.summary}\n")
            elif not outcome.resize:
                if outcome.summary:
                    output.conclude(f"{outcome.details}gradwire: {outcome.summary}\n")
                return outcome.exit_code
            if interruption.number:
                output.conclude(f"gradwire: {interruption.describe()}; all ranks have ended.\n")
                return 128 + interruption.number
