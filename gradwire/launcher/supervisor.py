"""Runs mpirun, listens to the keepers, and ends the whole job when one rank fails."""

import os
import selectors
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from typing import Dict, Mapping, Optional, Sequence, Set

from gradwire.launcher.channel import ADDRESS, Channel, Message
from gradwire.launcher.output import Output
from gradwire.launcher.verdict import LOST, Verdict
from gradwire.runtime.processes import handling_signals, shell_exit_code, signal_on_parent_death

_POLL_SECONDS = 0.1
_ECHO_SECONDS = 2.0  # For the first cause to arrive after its echo.
_STOP_SECONDS = 3.0  # For ranks to obey a signal before they are killed.
_MPIRUN_SECONDS = 5.0  # For mpirun to clean up and exit.


def supervise(
    mpirun: Sequence[str], environ: Mapping[str, str], command: Sequence[str], ranks: int
) -> int:
    """Runs `mpirun`, which starts keepers, has each run `command`, and returns the exit code."""
    sys.stdout.flush()
    sys.stderr.flush()
    address = f"gradwire-{os.urandom(8).hex()}"
    with socket.socket(socket.AF_UNIX) as listener, tempfile.TemporaryFile() as mpirun_log:
        listener.bind("\0" + address)
        listener.listen(ranks)
        job = _Job(listener, command, ranks)
        with handling_signals([signal.SIGINT, signal.SIGTERM, signal.SIGHUP], job.interrupt):
            process = subprocess.Popen(
                mpirun,
                env={**environ, ADDRESS: address},
                stdout=mpirun_log,
                stderr=mpirun_log,
                preexec_fn=signal_on_parent_death(signal.SIGTERM),
            )
            try:
                job.watch(process)
            finally:
                job.hang_up()
                _reap(process, patient=job.is_complete)
        mpirun_log.seek(0)
        return job.conclude(process.returncode, mpirun_log.read().decode(errors="replace"))


def _reap(mpirun: "subprocess.Popen[bytes]", patient: bool) -> None:
    """Waits for mpirun, first of its own accord if `patient`, then with more and more force."""
    for seconds, force in (
        (_MPIRUN_SECONDS if patient else 0, mpirun.terminate),
        (_MPIRUN_SECONDS, mpirun.kill),
    ):
        try:
            mpirun.wait(seconds)
        except subprocess.TimeoutExpired:
            force()
    mpirun.wait()


class _Job:
    def __init__(self, listener: socket.socket, command: Sequence[str], ranks: int) -> None:
        self._listener = listener
        self._command = list(command)
        self._size = ranks
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._keepers: Dict[Channel, int] = {}
        self._joined: Set[int] = set()
        self._ended: Set[int] = set()
        self._output = Output()
        self._verdict = Verdict()
        self._interruption: Optional[int] = None
        self._echo_deadline: Optional[float] = None
        self._stop_deadline: Optional[float] = None

    @property
    def is_complete(self) -> bool:
        return len(self._ended) == self._size

    def interrupt(self, number: int) -> None:
        if self._stop_deadline is None:
            self._interruption = number

    def watch(self, mpirun: "subprocess.Popen[bytes]") -> None:
        """Returns when all ranks have ended, or will not end unless they are killed."""
        while not self.is_complete:
            mpirun_has_gone = mpirun.poll() is not None
            events = self._selector.select(_POLL_SECONDS)
            for key, _ in events:
                if key.data is None:
                    self._accept()
                else:
                    self._receive(key.data)
            self._output.flush()
            if self._stop_deadline is not None:
                if time.monotonic() > self._stop_deadline:
                    return
            elif self._must_stop() or (mpirun_has_gone and not events):
                self._stop()
            else:
                self._release_ended_ranks()
            if mpirun_has_gone and not events and not self._keepers:
                return

    def hang_up(self) -> None:
        for channel in list(self._keepers):
            self._close(channel)
        self._selector.close()
        self._listener.close()

    def conclude(self, mpirun_code: int, mpirun_log: str) -> int:
        """Prints the first cause, if there is one, and returns the job's exit code."""
        self._output.flush(everything=True)
        if self._interruption is not None:
            name = signal.Signals(self._interruption).name
            self._output.conclude(f"gradwire: interrupted by {name}; all ranks have ended.\n")
            return 128 + self._interruption
        if self._output.is_broken:
            self._output.conclude("gradwire: error: the job's output could not be written.\n")
            return 128 + signal.SIGPIPE
        blamed = self._verdict.first_cause()
        if blamed:
            rank, failure = blamed
            # Only mpirun can say more about a rank that reported nothing itself.
            self._output.conclude((mpirun_log if failure is LOST else "") + failure.describe(rank))
            return failure.exit_code
        if self.is_complete and self._stop_deadline is None:
            return 0
        code = shell_exit_code(mpirun_code) or 1
        self._output.conclude(f"{mpirun_log}gradwire: error: mpirun ended with code {code}.\n")
        return code

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        # An abstract socket has no file permissions to keep other users out.
        if struct.unpack("iII", credentials)[1] != os.geteuid():
            connection.close()
            return
        channel = Channel(connection)
        self._selector.register(channel, selectors.EVENT_READ, channel)
        self._keepers[channel] = -1

    def _receive(self, channel: Channel) -> None:
        messages = channel.receive()
        if messages is None:
            rank = self._keepers[channel]
            if rank >= 0 and rank not in self._ended:
                self._ended.add(rank)
                if self._stop_deadline is None:
                    self._verdict.lose(rank)
            self._close(channel)
            return
        for message in messages:
            self._handle(channel, message)

    def _handle(self, channel: Channel, message: Message) -> None:
        kind, rank = message["kind"], self._keepers[channel]
        if kind == "hello":
            self._keepers[channel] = message["rank"]
            if self._stop_deadline is None:
                channel.send(kind="start", command=self._command)
            else:
                self._ended.add(message["rank"])
        elif kind == "output":
            self._output.add(rank, message["stream"], message["text"].encode("latin-1"))
        elif kind == "joined":
            self._joined.add(rank)
        elif kind == "ended":
            self._ended.add(rank)
        # What happens to ranks once they are being stopped is not a cause.
        if self._stop_deadline is None:
            self._verdict.record(rank, message)

    def _must_stop(self) -> bool:
        if self._interruption or self._output.is_broken or self._verdict.has_cause:
            return True
        if self._verdict.has_echo and self._echo_deadline is None:
            self._echo_deadline = time.monotonic() + _ECHO_SECONDS
        return self._echo_deadline is not None and time.monotonic() > self._echo_deadline

    def _stop(self) -> None:
        self._stop_deadline = time.monotonic() + _STOP_SECONDS
        number = signal.SIGINT if self._interruption == signal.SIGINT else signal.SIGTERM
        for channel in self._keepers:
            channel.send(kind="signal", number=int(number))

    def _release_ended_ranks(self) -> None:
        """Lets mpirun see that ranks have ended, once it can tell whether that was too early.

        mpirun ends a job in which a rank left without starting or finishing MPI, but only if
        another rank has started MPI by then. Told sooner, it lets the others wait for ever.
        """
        if self._joined - self._ended and not self._verdict.has_echo:
            for channel, rank in list(self._keepers.items()):
                if rank in self._ended:
                    self._close(channel)

    def _close(self, channel: Channel) -> None:
        self._selector.unregister(channel)
        del self._keepers[channel]
        channel.close()
