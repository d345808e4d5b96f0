"""The parent of one rank: passes on its output, reports how it ended, and leaves no process."""

import contextlib
import os
import re
import select
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Dict, List, Optional

from gradwire.errors import SetupError
from gradwire.launcher.channel import Channel, Message, MessageReader
from gradwire.launcher.process_state import BUSY, ProcessWatch
from gradwire.launcher.rendezvous import INVITATION, connect
from gradwire.runtime.failure import REPORT_PIPE
from gradwire.runtime.placement import ALONE, find_placement
from gradwire.runtime.processes import (
    adopt_orphans,
    has_pending_sigterm,
    kill_descendants,
    signal_on_parent_death,
)

_POLL_SECONDS = 0.2
_LOOK_SECONDS = 0.5
_REPORTS = 0  # Beside streams 1 and 2.

# What Open MPI maps into a process once mpirun has registered it.
_MPI_STARTED = re.compile(rb"/mca_pml_|/(vader|sm)_segment\.")


class Agent:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._rank: Optional["subprocess.Popen[bytes]"] = None
        self._streams: Dict[int, int] = {}
        self._reports = MessageReader()
        self._parent = os.getppid()
        self._evicted = False
        self._terminated = False
        self._has_told = False
        self._joined = False
        self._next_look = 0.0
        self._watch: Optional[ProcessWatch] = None
        self._beat_seconds = 0.0
        self._next_beat = 0.0

    def serve(self) -> None:
        """Returns when the launcher hangs up or dies, or when mpirun ends the job."""
        wakeup = self._wake_on_signals()
        self._channel.send(kind="hello", rank=(find_placement() or ALONE).rank)
        while not self._evicted:
            sources = [wakeup, self._channel.fileno(), *self._streams]
            for source in select.select(sources, [], [], _POLL_SECONDS)[0]:
                if source == wakeup:
                    os.read(wakeup, 512)
                elif source in self._streams:
                    self._relay(source)
                else:
                    messages = self._channel.receive()
                    if messages is None:
                        return
                    self._obey(messages)
            # Slurm may signal nothing but the task that it has started, which is mpirun's daemon.
            if not self._has_told and (self._terminated or has_pending_sigterm(self._parent)):
                self._has_told = True
                self._channel.send(kind="terminated")
            self._watch_rank()
            self._beat()

    def _wake_on_signals(self) -> int:
        read_end, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=self._await_sigterm, args=(write_end,), daemon=True).start()
        # mpirun sends these to the whole group, and they are meant for the rank.
        for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda *_: None)
        return read_end

    def _await_sigterm(self, wakeup: int) -> None:
        """From mpirun, SIGKILL is about to follow. From anyone else, the rank may want to save."""
        while True:
            if signal.sigwaitinfo([signal.SIGTERM]).si_pid == self._parent:
                self._evicted = True
            else:
                self._terminated = True
            os.write(wakeup, b"\0")

    def _obey(self, messages: List[Message]) -> None:
        for message in messages:
            if message["kind"] == "start":
                self._start(message["command"], message["variables"])
                self._beat_seconds = message["beat_seconds"]
                # The launcher must be the first to give up, so that it can name the cause.
                self._channel.give_up_after(message["patience"] and message["patience"] + 5)
            elif self._rank:
                self._rank.send_signal(message["number"])

    def _start(self, command: List[str], variables: Dict[str, str]) -> None:
        die_with_agent = signal_on_parent_death(signal.SIGKILL)

        def prepare() -> None:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM, signal.SIGINT])
            die_with_agent()

        write_ends = {}
        for stream in (_REPORTS, 1, 2):
            read_end, write_ends[stream] = os.pipe()
            self._streams[read_end] = stream
        self._rank = subprocess.Popen(
            command,
            env={**os.environ, **variables, REPORT_PIPE: f"{os.getpid()}:{write_ends[_REPORTS]}"},
            stdout=write_ends[1],
            stderr=write_ends[2],
            pass_fds=[write_ends[_REPORTS]],
            preexec_fn=prepare,
        )
        self._watch = ProcessWatch(self._rank.pid)
        for write_end in write_ends.values():
            os.close(write_end)

    def _relay(self, source: int) -> None:
        data = os.read(source, 1 << 16)
        stream = self._streams[source]
        if not data:
            del self._streams[source]
            os.close(source)
        elif stream == _REPORTS:
            for message in self._reports.feed(data):
                self._channel.send(**message)
        else:
            self._channel.send(kind="output", stream=stream, text=data.decode("latin-1"))

    def _watch_rank(self) -> None:
        if self._rank is None:
            return
        # Without its daemon, a rank would exit with a code that explains nothing.
        if os.getppid() != self._parent:
            self._evicted = True
        if self._evicted:
            self._rank.kill()
            self._rank.wait()
        return_code = self._rank.poll()
        if return_code is None:
            self._look_for_mpi(self._rank.pid)
            return
        self._rank = None
        kill_descendants()
        while self._streams:
            ready = select.select(list(self._streams), [], [], 0)[0]
            if not ready:
                break
            self._relay(ready[0])
        self._channel.send(kind="ended", return_code=return_code, evicted=self._evicted)

    def _beat(self) -> None:
        """Goes on after the rank has ended: only a link that carries something is seen to die."""
        if self._beat_seconds and time.monotonic() >= self._next_beat:
            self._next_beat = time.monotonic() + self._beat_seconds
            state = self._watch.look() if self._watch and self._rank else BUSY
            self._channel.send(kind="beat", state=state)

    def _look_for_mpi(self, process: int) -> None:
        if self._joined or time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _LOOK_SECONDS
        with contextlib.suppress(OSError):
            if _MPI_STARTED.search(Path(f"/proc/{process}/maps").read_bytes()):
                self._joined = True
                self._channel.send(kind="joined")


def main() -> None:
    adopt_orphans()
    try:
        connection = connect(os.environ.pop(INVITATION))
    except SetupError as error:
        sys.exit(f"gradwire: {error}")  # The launcher shows it with mpirun's log.
    try:
        Agent(Channel(connection)).serve()
    finally:
        kill_descendants()
