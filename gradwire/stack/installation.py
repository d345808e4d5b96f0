"""Runs the steps of a set-up once, under a lock, and takes up again where it was cut off."""

import contextlib
import errno
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import BinaryIO, Callable, Iterator, Mapping, NamedTuple, Optional, Sequence

from gradwire.errors import SetupError, tell
from gradwire.files import file_lock, write_text
from gradwire.text import text_if_any

_HEARTBEAT_SECONDS = 30
_LOG_LINES_SHOWN = 12

_NO_ROOM = "the disk is full. Free some space, or set GRADWIRE_HOME to a larger disk."

# What a failed step's output shows, and what that means. The first match counts.
_CAUSES = (
    (r"No space left on device|Disk quota exceeded", _NO_ROOM),
    (
        r"CERTIFICATE_VERIFY_FAILED|invalid peer certificate|certificate verify failed",
        "a server's certificate is not trusted. Set SSL_CERT_FILE to your site's certificates.",
    ),
    (
        r"NewConnectionError|ProxyError|ConnectTimeout|Read timed out|dns error"
        r"|error sending request|Connection (refused|reset)|Network is unreachable",
        "the network is out of reach. The set-up downloads from PyPI and conda-forge; "
        "check the connection, or set HTTPS_PROXY, or PIP_INDEX_URL and GRADWIRE_CONDA_MIRROR.",
    ),
    (
        r"Killed signal terminated|MemoryError|Cannot allocate memory",
        "memory ran out. Set MAKEFLAGS=-j1 to compile one file at a time.",
    ),
)


class InstallStage(NamedTuple):
    """Commands that may be run again after any failure, once `clears` is deleted."""

    title: str
    commands: Sequence[Sequence[str]]
    environ: Mapping[str, str]
    clears: Sequence[Path] = ()
    needs_bytes: int = 0
    working_folder: Optional[Path] = None
    """By default, an empty one."""
    on_failure: Optional[Callable[[str], None]] = None
    """Takes a failed command's output, and may raise an error that says more than the usual one."""
    side_by_side: bool = False
    """Whether the commands run at once."""


class Installation:
    """A folder that steps fill in order. It records how many are done, and holds their log."""

    def __init__(self, folder: Path, steps: Sequence[InstallStage]) -> None:
        self._folder = folder
        self._steps = steps
        self._progress = folder / "progress"
        self._log = folder / "setup.log"
        # Temporary files go where room has been checked, and where the next run can clear them.
        self._temporary = folder / "tmp"

    def is_complete(self) -> bool:
        """Reads one file and writes nothing."""
        return self._steps_done() == len(self._steps)

    def complete(self, announcement: str) -> None:
        """Runs the steps that are left, or waits for the process that is running them."""
        if self.is_complete():
            return
        with self._locked():
            done = self._steps_done()
            if done < len(self._steps):
                tell(announcement + (" Going on from an earlier attempt." if done else ""))
            for number, step in enumerate(self._steps[done:], done + 1):
                self._run(step, f"[{number}/{len(self._steps)}] {step.title}")
                write_text(self._progress, f"{number} {self._folder}")

    def forget(self) -> None:
        """Makes the next `complete` start from the first step."""
        with self._locked():
            if self.is_complete():
                self._progress.unlink()

    def _steps_done(self) -> int:
        count, _, folder = text_if_any(self._progress).partition(" ")
        # Installed programs have their own path built in, so a folder that has moved is void.
        return int(count) if count.isdigit() and folder == str(self._folder) else 0

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        def on_wait() -> None:
            tell(f"Waiting for another set-up of {self._folder}.")

        try:
            with file_lock(self._folder / "lock", on_wait):
                yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise SetupError(f"Cannot set up {self._folder}: {_NO_ROOM}") from None
            raise SetupError(
                f"Cannot set up {self._folder}: {error}. "
                "Set GRADWIRE_HOME to a folder that you can write to."
            ) from None

    def _run(self, step: InstallStage, label: str) -> None:
        for folder in step.clears:
            shutil.rmtree(folder, ignore_errors=True)
        free = shutil.disk_usage(self._folder).free
        if free < step.needs_bytes:
            raise SetupError(
                f"The set-up needs {step.needs_bytes / 1e9:.1f} GB more in {self._folder}, and the "
                f"disk has {free / 1e9:.1f} GB. Free some, or set GRADWIRE_HOME to a larger disk."
            )
        shutil.rmtree(self._temporary, ignore_errors=True)
        self._temporary.mkdir(exist_ok=True)
        tell(label)
        started = time.monotonic()
        batches = [step.commands] if step.side_by_side else [[one] for one in step.commands]
        for batch in batches:
            self._run_batch(batch, step, started)
        shutil.rmtree(self._temporary, ignore_errors=True)

    def _run_batch(self, batch: Sequence[Sequence[str]], step: InstallStage, since: float) -> None:
        """Runs the commands at once, and explains the first of them that has failed."""
        environ = {**step.environ, "TMPDIR": str(self._temporary)}
        folder = step.working_folder or self._temporary
        with self._log.open("ab", buffering=0) as log, contextlib.ExitStack() as cleanup:
            for command in batch:
                log.write(os.fsencode("\n$ " + " ".join(map(shlex.quote, command)) + "\n"))
            offset = log.tell()
            running = [cleanup.enter_context(_process(one, environ, folder, log)) for one in batch]
            code = next(filter(None, (_wait_showing_time(one, since) for one in running)), 0)
        if code != 0:
            raise SetupError(self._explain(step, code, offset))

    def _explain(self, step: InstallStage, code: int, offset: int) -> str:
        output = self._log.read_bytes()[offset:].decode(errors="replace")
        if step.on_failure:
            step.on_failure(output)
        cause = next((cause for sign, cause in _CAUSES if re.search(sign, output)), None)
        if shutil.disk_usage(self._folder).free < 1 << 20:
            cause = _NO_ROOM  # The log then had no room for the complaint.
        if cause is None:
            ending = f"exited with code {code}" if code > 0 else f"was killed by signal {-code}"
            last_lines = output.strip().splitlines()[-_LOG_LINES_SHOWN:]
            cause = "\n    ".join([f"a command {ending}.", *last_lines])
        return (
            f'The set-up failed at "{step.title}": {cause}\n'
            f"The log is {self._log}. Run the same command again to go on from this step."
        )


@contextlib.contextmanager
def _process(
    command: Sequence[str], environ: Mapping[str, str], folder: Path, log: BinaryIO
) -> Iterator["subprocess.Popen[bytes]"]:
    """Starts a command whose whole process group ends with the block, or with this process.

    Otherwise the compilers of a killed set-up would go on writing beside the next one. The guard
    leads the group, and kills it when its input closes, which the kernel sees to in any event.
    """
    with subprocess.Popen(
        ["/bin/sh", "-c", "read line; kill -s KILL 0"], stdin=subprocess.PIPE, preexec_fn=os.setpgrp
    ) as guard:
        yield subprocess.Popen(
            command,
            env=environ,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            preexec_fn=lambda: os.setpgid(0, guard.pid),
        )


def _wait_showing_time(process: "subprocess.Popen[bytes]", started: float) -> int:
    on_terminal = sys.stderr.isatty()
    while True:
        try:
            return process.wait(1 if on_terminal else _HEARTBEAT_SECONDS)
        except subprocess.TimeoutExpired:
            elapsed = f"      {time.monotonic() - started:.0f} s"
            print(elapsed, end="\r" if on_terminal else "\n", file=sys.stderr, flush=True)
