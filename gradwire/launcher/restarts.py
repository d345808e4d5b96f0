"""Starts a job as often as it takes: after a failure, at another size, or on other hosts."""

import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Callable, Dict, Optional, Sequence

from gradwire.launcher.hosts import Host
from gradwire.launcher.mpirun import Launch
from gradwire.launcher.options import JobOptions
from gradwire.launcher.output import Output
from gradwire.launcher.roster import Roster
from gradwire.launcher.stopping import Interruption
from gradwire.launcher.supervisor import ExitReport, Supervisor
from gradwire.runtime.leaving import INIT_CHECKPOINT, MIN_HOSTS, MOST_RANKS, RESTART_CAUSE
from gradwire.runtime.processes import handling_signals

# A program that crashes by itself would otherwise be started on one host after another, for ever.
_MOST_FRUITLESS_STARTS, _FRUITFUL_SECONDS = 6, 600.0


class Restarts:
    """`launch_on` plans a start on some hosts, or with None on all. With a `roster`, they vary."""

    def __init__(
        self,
        launch_on: Callable[[Optional[Sequence[Host]]], Launch],
        options: JobOptions,
        output: Output,
        roster: Optional[Roster] = None,
    ) -> None:
        self._launch_on, self._options, self._roster = launch_on, options, roster
        self._output, self._interruption = output, Interruption()
        self._variables: Dict[str, str] = {MIN_HOSTS: str(options.min_hosts)} if roster else {}
        self._restarts = self._fruitless_starts = 0

    def run(self, ranks: int) -> int:
        """Returns the job's exit code."""
        sys.stdout.flush()
        sys.stderr.flush()
        interruption, roster = self._interruption, self._roster
        signals = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
        with handling_signals(signals, interruption.note), ThreadPoolExecutor() as reapers:
            while True:
                hosts = None
                if roster:
                    if not self._await_hosts(roster):
                        break
                    hosts, ranks = roster.take_places()
                    self._say(f"{ranks} rank(s) on {', '.join(each.address for each in hosts)}.")
                launch = self._launch_on(hosts)
                launch = launch.setting({**self._variables, MOST_RANKS: str(launch.most_ranks)})
                job = Supervisor(launch, ranks, self._options, self._output, interruption, roster)
                started, outcome = time.monotonic(), job.run(reapers)
                if job.has_saved or time.monotonic() > started + _FRUITFUL_SECONDS:
                    self._fruitless_starts = 0
                if outcome.resize:
                    ranks, self._variables[INIT_CHECKPOINT] = outcome.resize
                    self._variables.pop(RESTART_CAUSE, None)
                    if roster:
                        roster.most_ranks = ranks
                elif self._starts_again(outcome):
                    self._variables[RESTART_CAUSE] = outcome.summary
                else:
                    if outcome.summary:
                        self._output.conclude(f"{outcome.details}gradwire: {outcome.summary}\n")
                    return outcome.exit_code
                if interruption.number:
                    break
        if roster and roster.successor:
            self._say(f"the job goes on from {roster.successor}, so this launcher ends.")
        if interruption.number:
            self._say(f"{interruption.describe()}; all ranks have ended.")
            return 128 + interruption.number
        return 1

    def _starts_again(self, outcome: ExitReport) -> bool:
        if outcome.is_for_other_hosts:
            self._say(outcome.summary)
            return True
        roster = self._roster if outcome.may_be_of_a_host else None
        self._fruitless_starts += 1
        if roster and self._fruitless_starts >= _MOST_FRUITLESS_STARTS:
            self._say(f"{self._fruitless_starts} starts in a row have failed without a checkpoint.")
        elif roster and roster.note_failure(outcome.lost_rank, self._is_interrupted):
            self._say(f"starting again, after an {outcome.summary}")
            return True
        if not outcome.may_restart or self._restarts == self._options.max_restarts:
            return False
        self._restarts += 1
        if not self._is_interrupted():
            count = f"restart {self._restarts} of {self._options.max_restarts}"
            self._say(f"{count}, after an {outcome.summary}")
        return True

    def _await_hosts(self, roster: Roster) -> bool:
        """Whether there are enough in time."""
        least, seconds = self._options.min_hosts or 1, self._options.host_timeout
        roster.call_roll(self._is_interrupted)
        if RESTART_CAUSE not in self._variables:
            roster.raise_any_error()
        if len(roster.present) < least and not self._is_interrupted():
            self._say(
                f"{len(roster.present)} host(s) are there, and --min-hosts is {least}. Waiting up "
                f"to {seconds:g} s for more (--host-timeout)."
            )
        deadline = time.monotonic() + seconds
        while len(roster.present) < least and not (self._is_interrupted() or roster.successor):
            if time.monotonic() > deadline:
                self._say(
                    f"error: fewer than {least} host(s) were there for {seconds:g} s. The "
                    "checkpoints are kept, and the same command goes on from the newest."
                )
                return False
            time.sleep(0.1)
            roster.poll()
        return not (self._is_interrupted() or roster.successor)

    def _is_interrupted(self) -> bool:
        return bool(self._interruption.number)

    def _say(self, text: str) -> None:
        self._output.conclude(f"gradwire: {text}\n")
