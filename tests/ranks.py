"""Runs the command line and MPI jobs from tests, each with a time limit."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[1]
RUN_PY = CHECKOUT / "run.py"
TIMEOUT_SECONDS = 180


def start_cli(*args, env=None, python=(sys.executable,), program=RUN_PY, **options):
    """Starts `run.py`. `env` is added to this process's environment; None removes a variable."""
    merged = {**os.environ, **(env or {})}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    options.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.Popen(
        [*map(str, python), str(program), *map(str, args)],
        env={name: str(value) for name, value in merged.items() if value is not None},
        text=True,
        **options,
    )


def finish(process, timeout=TIMEOUT_SECONDS):
    """Waits for a process. On a time-out, kills it, which ends its ranks, and fails the test."""
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        process.kill()
        stdout, stderr = process.communicate(timeout=30)
        pytest.fail(f"{process.args} did not end within {timeout} s.\n{stdout}\n{stderr}")
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run_cli(*args, timeout=TIMEOUT_SECONDS, env=None, **options):
    """Runs `run.py` to its end, and returns a CompletedProcess with its output as text."""
    return finish(start_cli(*args, env=env, **options), timeout)


def launch(script, ranks, *args, timeout=TIMEOUT_SECONDS, env=None, **options):
    """Runs the script at the path `script` on `ranks` ranks, through `run.py launch`."""
    return run_cli("launch", "--np", ranks, script, *args, timeout=timeout, env=env, **options)
