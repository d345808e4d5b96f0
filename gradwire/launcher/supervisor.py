"""Starts a job once, listens to the agents, and ends the whole job when one rank fails."""

import dataclasses
import selectors
import signal
import time
from concurrent.futures import Executor
from typing import Dict, NamedTuple, Optional, Set, Tuple

from gradwire.errors import UsageError
from gradwire.launcher.channel import Channel, Message
from gradwire.launcher.first_failure import LOST, Verdict
from gradwire.launcher.freezing import FreezeWatch, beat_seconds
from gradwire.launcher.mpirun import Launch, Mpirun
from gradwire.launcher.options import JobOptions
from gradwire.launcher.output import Output
from gradwire.launcher.remote import forwarded
from gradwire.launcher.rendezvous import Listener
from gradwire.launcher.roster import SILENT_SECONDS, Roster
from gradwire.launcher.stopping import Departure, Interruption
from gradwire.runtime.failure import Failure
from gradwire.runtime.leaving import STOPPED_EXIT_CODE
from gradwire.runtime.processes import shell_exit_code

_POLL_SECONDS = 0.1
_ECHO_SECONDS = 2.0  # For the first cause to arrive after its echo.
_STOP_SECONDS = 3.0  # For ranks to obey a signal before they are killed.

# Under --min-hosts, so that ranks which are cut off have ended when the next ones start.
_CUT_OFF_SECONDS = 20.0

_FINAL_CODES = (UsageError.exit_code, 128 + signal.SIGINT)


class ExitReport(NamedTuple):
    """How one start of a job ended. `summary` is the last line, and `details` go before it."""

    exit_code: int
    summary: str = ""
    details: str = ""
    may_restart: bool = False
    resize: Optional[Tuple[int, str]] = None
    is_for_other_hosts: bool = False
    """Whether it was ended because a host is to leave or to join."""
    may_be_of_a_host: bool = False
    """Whether the loss of a host could explain the failure."""
    lost_rank: Optional[int] = None
    """The one that was killed, or has frozen or vanished, if that was the first cause."""


@dataclasses.dataclass
class Supervisor:
    """A job runs, may then be saving after SIGTERM, and may then be ending by force."""

    _launch: Launch
    _size: int
    _options: JobOptions
    _output: Output
    _interruption: Interruption
    _roster: Optional[Roster] = None

    def __post_init__(self) -> None:
        launch = self._launch
        self._selector = selectors.DefaultSelector()
        self._listener = Listener(self._selector, launch.addresses)
        self._agents: Dict[Channel, int] = {}
        self._has_started = False
        self._joined: Set[int] = set()
        self._ended: Set[int] = set()
        self._frozen: Set[int] = set()
        self._reported: Set[int] = set()
        self._verdict = Verdict()
        self._departure = Departure()
        self._freezes = FreezeWatch(
            self._size, launch.freeze_seconds, launch.idle_seconds, launch.stall_check
        )
        self._is_interrupted = False
        self._change: Optional[str] = None
        """Of the hosts, once the ranks have been asked to stop for it."""
        self._echo_deadline: Optional[float] = None
        self._save_deadline: Optional[float] = None
        self._stop_deadline: Optional[float] = None
        self._notice_time: Optional[float] = None

    def run(self, reapers: Executor) -> ExitReport:
        """Runs mpirun, which starts agents, and has each of them run the command.

        After a failure, mpirun takes a second or two to end. The next start need not wait for that.
        """
        mpirun = Mpirun(self._launch, self._size, self._listener.invitation)
        try:
            self._watch(mpirun)
            early_log = mpirun.read_log()
        finally:
            self._hang_up()
            reaped = reapers.submit(mpirun.reap, self.is_complete, self._has_lost_a_host())
        if not (self.is_complete and self._verdict.causes):
            reaped.result()
        return self._conclude(mpirun, early_log)

    @property
    def is_complete(self) -> bool:
        return len(self._ended) == self._size

    @property
    def has_saved(self) -> bool:
        return self._departure.has_saved

    def _watch(self, mpirun: Mpirun) -> None:
        """Returns when all ranks have ended, or will not end unless they are killed."""
        while not self.is_complete:
            mpirun_has_gone = mpirun.has_gone
            events = self._selector.select(_POLL_SECONDS)
            for key, _ in events:
                if key.data is self._listener:
                    self._accept(key.fileobj)
                else:
                    self._receive(key.data)
            self._output.flush()
            if not mpirun_has_gone and mpirun.was_sent_sigterm():
                self._interruption.note(signal.SIGTERM)
            if self._stop_deadline is None:
                self._steer(mpirun_has_gone)
            elif time.monotonic() > self._stop_deadline or self._interruption.is_repeated:
                return
            elif len(self._ended | self._frozen) == self._size:
                return  # A frozen rank obeys no signal, so it is left to be killed.
            elif self._notice_time and time.monotonic() > self._notice_time:
                self._notice_time = None
                self._output.conclude(
                    f"gradwire: the ranks have {self._options.stop_timeout:g} s to end "
                    "(--stop-timeout). Ctrl-C kills them now.\n"
                )
            if mpirun_has_gone and not events and not self._agents:
                return

    def _hang_up(self) -> None:
        for channel in list(self._agents):
            self._close(channel)
        self._listener.close()
        self._selector.close()

    def _conclude(self, mpirun: Mpirun, early_log: str) -> ExitReport:
        """`early_log` lacks mpirun's complaints about the way in which we have ended the job."""
        self._output.flush(everything=True)
        blamed, step = self._verdict.first_cause(), self._departure.saved_step
        if self._change and not self._interruption.number and not self._has_finished():
            saved = "no checkpoint was saved" if step is None else f"step {step} is saved"
            if step is not None or not blamed or self._roster and self._roster.leavers():
                return ExitReport(1, f"{self._change}; {saved}.", is_for_other_hosts=True)
        if step is not None:
            return ExitReport(STOPPED_EXIT_CODE, f"stopped by SIGTERM; step {step} is saved.")
        # A failure that came before the signal is the news, unless the same signal caused it.
        signalled = 128 + self._interruption.number
        is_own_failure = blamed and blamed[1].exit_code != signalled
        if self._is_interrupted or (self._interruption.number and not is_own_failure):
            return ExitReport(signalled, f"{self._interruption.describe()}; {self._aftermath()}")
        if self._output.is_broken:
            return ExitReport(128 + signal.SIGPIPE, "error: the job's output could not be written.")
        if blamed:
            rank, failure = blamed
            # Only mpirun can say more about a rank that reported nothing itself.
            log = early_log if rank not in self._reported else ""
            may_pass = not failure.would_repeat and failure.exit_code not in _FINAL_CODES
            return ExitReport(
                failure.exit_code,
                f"error on rank {rank}: {failure.cause}",
                (mpirun.read_log() if failure is LOST else log) + failure.traceback,
                may_restart=may_pass,
                may_be_of_a_host=may_pass,
                lost_rank=rank if failure.is_from_outside else None,
            )
        if self.is_complete and self._stop_deadline is None:
            return self._normal_end()
        code = shell_exit_code(mpirun.return_code) or 1
        summary = f"error: mpirun ended with code {code}."
        # An mpirun that gives up before it has started a rank would only do so again.
        may_restart = self._has_started or mpirun.return_code < 0
        return ExitReport(code, summary, mpirun.read_log(), may_restart, may_be_of_a_host=True)

    def _has_finished(self) -> bool:
        """Whether all ranks have come to their own end."""
        was_stopped = self._departure.has_stopped or self._stop_deadline is not None
        return self.is_complete and not was_stopped and not self._verdict.first_cause()

    def _has_lost_a_host(self) -> bool:
        return self._roster is not None and self._roster.lost_rank() is not None

    def _normal_end(self) -> ExitReport:
        if self._departure.has_stopped:
            return ExitReport(STOPPED_EXIT_CODE, "stopped by SIGTERM; no rank named a saved step.")
        fault = self._departure.resize_fault(self._launch.most_ranks)
        if fault:
            return ExitReport(1, f"error: {fault}")
        return ExitReport(0, resize=self._departure.resize())

    def _aftermath(self) -> str:
        """Of a signal after which no step was saved."""
        if self._save_deadline is None:
            return "all ranks have ended."
        blamed = self._verdict.first_cause()
        if blamed:
            why = f"rank {blamed[0]} failed: {blamed[1].cause}"
        elif self._interruption.is_urgent:
            why = "another signal followed."
        elif self._stop_deadline is None:
            why = "the ranks ended without a checkpoint."
        else:
            seconds = self._options.stop_timeout
            why = f"the ranks did not stop within {seconds:g} s (--stop-timeout)."
        return f"nothing was saved, as {why}"

    def _accept(self, ready: object) -> None:
        connection = self._listener.admit(ready)
        if connection:
            channel = Channel(connection)
            self._selector.register(channel, selectors.EVENT_READ, channel)
            self._agents[channel] = -1

    def _receive(self, channel: Channel) -> None:
        messages = channel.receive()
        if messages is None:
            rank = self._agents[channel]
            if rank >= 0 and rank not in self._ended:
                self._ended.add(rank)
                if self._stop_deadline is None:
                    self._verdict.fail(rank, LOST)
            self._close(channel)
            return
        for message in messages:
            self._handle(channel, message)

    def _handle(self, channel: Channel, message: Message) -> None:
        kind, rank = message["kind"], self._agents[channel]
        if kind == "hello":
            rank = message["rank"]
            self._welcome(channel, rank)
        elif kind == "output":
            stream, text = message["stream"], message["text"].encode("latin-1")
            self._output.add(rank, stream, text, self._freezes.sift)
        elif kind == "joined":
            self._joined.add(rank)
        elif kind == "failed":
            self._reported.add(rank)
        elif kind == "gpus":
            self._output.ranks_with_gpus.add(rank)
        elif self._roster and (kind == "terminated" or kind == "notice" and not self._change):
            self._roster.note_notice(rank)
        elif kind == "terminated":
            self._interruption.note(signal.SIGTERM)
        elif kind == "ended":
            self._ended.add(rank)
        self._freezes.hear(rank, message.get("state"))
        self._departure.record(rank, message)
        # What happens to ranks once they are being stopped is not a cause.
        if self._stop_deadline is None:
            self._verdict.record(rank, message)

    def _welcome(self, channel: Channel, rank: int) -> None:
        self._agents[channel] = rank
        self._has_started = True
        if self._stop_deadline is None and not self._is_interrupted:
            patience = _CUT_OFF_SECONDS if self._roster else self._launch.freeze_seconds
            channel.send(
                kind="start",
                command=self._launch.command,
                variables=forwarded(self._launch.environ) if self._launch.addresses else {},
                beat_seconds=beat_seconds(self._launch.freeze_seconds or patience),
                patience=patience,
            )
        else:
            self._ended.add(rank)

    def _steer(self, mpirun_has_gone: bool) -> None:
        if self._interruption.number and not self._is_interrupted:
            self._is_interrupted = True
            if self._departure.stoppable - self._ended and not self._interruption.is_urgent:
                self._save_deadline = time.monotonic() + self._options.stop_timeout
                for channel in self._agents:
                    channel.send(kind="signal", number=int(signal.SIGTERM))
        if self.is_complete:
            return
        frozen = self._freezes.find(self._ended)
        if frozen:
            self._verdict.fail(*frozen)
            self._frozen.add(frozen[0])
        if self._roster and not self._is_interrupted:
            self._follow(self._roster)
        if self._must_stop(mpirun_has_gone):
            self._stop()
        elif not self._is_interrupted:
            self._release_ended_ranks()

    def _follow(self, roster: Roster) -> None:
        """Gives up a host that has vanished, and has the ranks save for any other change."""
        silent = self._freezes.silent_for(SILENT_SECONDS)
        roster.poll(silent)
        lost = roster.lost_rank()
        if lost in silent and lost is not None:
            cause = f"its host, {roster.host_of(lost)}, has stopped answering"
            self._verdict.fail(lost, Failure(cause, 1, is_from_outside=True))
            self._frozen.update(silent)
        if self._change or lost is not None:
            return
        stoppable = self._departure.stoppable - self._ended
        if roster.successor:
            self._interruption.note(signal.SIGTERM)
            return
        if roster.leavers():
            self._change = f"{', '.join(roster.leavers())} must leave"
            seconds = self._options.stop_timeout if stoppable else 0
            self._save_deadline = time.monotonic() + seconds
        elif roster.newcomers() and stoppable and self._joined.issuperset(range(self._size)):
            self._change = f"{', '.join(roster.newcomers())} can join"
        else:
            return
        for channel, rank in self._agents.items():
            if rank in stoppable:
                channel.send(kind="signal", number=int(signal.SIGTERM))

    def _must_stop(self, mpirun_has_gone: bool) -> bool:
        if self._verdict.causes or self._interruption.is_urgent:
            return True
        if self._save_deadline is None:
            if self._is_interrupted or self._output.is_broken:
                return True
        elif time.monotonic() > self._save_deadline:
            return True
        if mpirun_has_gone:
            return True
        if self._verdict.echoes and self._echo_deadline is None:
            self._echo_deadline = time.monotonic() + _ECHO_SECONDS
        return self._echo_deadline is not None and time.monotonic() > self._echo_deadline

    def _stop(self) -> None:
        self._stop_deadline = time.monotonic() + _STOP_SECONDS
        # A script may answer the signal with a save of its own.
        if self._is_interrupted and self._save_deadline is None and self._launch.is_script:
            self._notice_time = self._stop_deadline
            self._stop_deadline = time.monotonic() + self._options.stop_timeout
        for channel, rank in self._agents.items():
            if self._interruption.number == signal.SIGINT:
                number = signal.SIGINT
            elif rank in self._departure.stoppable:
                number = signal.SIGKILL  # It would try to save, which takes all ranks.
            else:
                number = signal.SIGTERM
            channel.send(kind="signal", number=int(number))

    def _release_ended_ranks(self) -> None:
        """Lets mpirun see that ranks have ended, once it can tell whether that was too early.

        mpirun ends a job in which a rank left without starting or finishing MPI, but only if
        another rank has started MPI by then. Told sooner, it lets the others wait for ever.
        """
        if self._joined - self._ended and not self._verdict.echoes:
            for channel, rank in list(self._agents.items()):
                if rank in self._ended:
                    self._close(channel)

    def _close(self, channel: Channel) -> None:
        self._selector.unregister(channel)
        del self._agents[channel]
        channel.close()
