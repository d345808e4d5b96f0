"""Runs the tests in several processes, each on half of the cores. `--lanes 1` does not.

Ranks spin while they wait for each other, so a lane keeps to one half of the cores. Two lanes share
each half, and fill each other's pauses. Lane n starts with unit n, and then takes the next that
none has taken. A unit is the tests that share a launch, a folder whose tests share fixtures, or a
module.

The first process runs a few folders on all cores. It then takes modules too, and reports for all.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from gradwire.runtime.processes import signal_on_parent_death

FOLDER = "GRADWIRE_TEST_LANES"

# The launcher's tests mostly sleep, and those of the ops need threads on several cores.
ON_ALL_CORES = ("tests/launcher/", "tests/cc_ops/")

# The long units go first, so that the lanes end together.
FIRST = (
    "3 ranks",
    "2 ranks",
    "1 ranks",
    "tests/cli",
    "4 ranks",
    "tests/test_examples",
    "tests/checkpoints",
)


def pytest_addoption(parser):
    parser.addoption("--lanes", type=int, default=4, help="how many processes share the tests")


def unit_of(item):
    if item.get_closest_marker("ranks"):
        return f"{item.callspec.params['ranks']} ranks"
    module = item.nodeid.partition("::")[0]
    return "tests/cli" if module.startswith("tests/cli/") else module


def place_of(name):
    places = [place for place, start in enumerate(FIRST) if name.startswith(start)]
    return min(places, default=len(FIRST))


def is_long(unit):
    return unit_of(unit[0]).endswith(("ranks", "tests/cli"))


def units_of(items):
    """The units that the lanes share, and the tests that the first process keeps."""
    units, kept = {}, []
    for item in items:
        name = unit_of(item)
        if name.startswith(ON_ALL_CORES):
            kept.append(item)
        else:
            units.setdefault(name, []).append(item)
    return [units[name] for name in sorted(units, key=place_of)], kept


def run_tests(items, config):
    for item, following in zip(items, [*items[1:], None]):
        config.hook.pytest_runtest_protocol(item=item, nextitem=following)


def run_free_units(units, folder, config):
    """Takes the units with their numbers."""
    for number, unit in units:
        try:
            (folder / f"unit-{number}").mkdir()
        except FileExistsError:
            continue
        run_tests(unit, config)


class Recorder:
    """In a lane, writes each report as a line."""

    def __init__(self, config, file):
        self.config, self.file = config, file

    def pytest_runtest_logreport(self, report):
        fields = self.config.hook.pytest_report_to_serializable(config=self.config, report=report)
        print(json.dumps(fields), file=self.file, flush=True)


class Lane:
    """A lane's process, as the first process sees it."""

    def __init__(self, config, folder, cores):
        self.config, self.folder, self.relayed_bytes = config, folder, 0
        folder.mkdir()
        (folder / "reports").touch()
        end_with_parent = signal_on_parent_death(signal.SIGKILL)

        def prepare():
            os.sched_setaffinity(0, cores)
            end_with_parent()

        own = ("-p", "no:cacheprovider", "--basetemp", config._tmp_path_factory.mktemp("lane"))
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "pytest", *config.invocation_params.args, *own],
                cwd=config.invocation_params.dir,
                env={**os.environ, FOLDER: str(folder)},
                stdout=log,
                stderr=log,
                preexec_fn=prepare,
            )

    def relay_reports(self):
        """Returns whether there may be more."""
        is_running, hook = self.process.poll() is None, self.config.hook
        with (self.folder / "reports").open("rb") as file:
            file.seek(self.relayed_bytes)
            *whole_lines, _ = file.read().split(b"\n")
        for line in whole_lines:
            self.relayed_bytes += len(line) + 1
            report = hook.pytest_report_from_serializable(config=self.config, data=json.loads(line))
            if isinstance(report.longrepr, list):  # That of a skip.
                report.longrepr = tuple(report.longrepr)
            hook.pytest_runtest_logreport(report=report)
        return is_running


def shares_of_cores(count):
    cores = sorted(os.sched_getaffinity(0))
    halves = min(2, count, len(cores))
    return [cores[number % halves :: halves] for number in range(count)]


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    config, (units, kept) = session.config, units_of(session.items)
    if FOLDER in os.environ:
        folder = Path(os.environ.pop(FOLDER))
        with (folder / "reports").open("a") as file:
            config.pluginmanager.register(Recorder(config, file))
            own = int(folder.name.rpartition("-")[2])
            numbered = list(enumerate(units))
            order = [*numbered[own : own + 1], *numbered[config.option.lanes :]]
            run_free_units(order, folder.parent, config)
        return True
    option = config.option
    is_watched = option.maxfail or option.usepdb or option.capture == "no" or option.collectonly
    if min(option.lanes, len(units)) < 2 or is_watched or session.testsfailed:
        return None
    with tempfile.TemporaryDirectory() as folder:
        lanes = [
            Lane(config, Path(folder, f"lane-{number}"), cores)
            for number, cores in enumerate(shares_of_cores(option.lanes))
        ]
        run_tests(kept, config)
        modules = [each for each in enumerate(units) if not is_long(each[1])]
        run_free_units(modules, Path(folder), config)
        running = lanes
        while running:
            time.sleep(0.5)
            running = [lane for lane in running if lane.relay_reports()]
        for lane in lanes:
            code = lane.process.returncode
            if code not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
                log = (lane.folder / "log").read_text()[-5000:]
                raise session.Failed(f"A lane ended with exit code {code}.\n{log}")
    return True
