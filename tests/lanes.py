"""Runs the tests in two processes, since many of them leave a core idle. `--lanes 1` does not.

Each process takes the next unit that none has taken: the tests that share a launch, a folder
whose tests share fixtures, or a module. The first process reports for all.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from gradwire.runtime.processes import signal_on_parent_death

FOLDER = "GRADWIRE_TEST_LANES"

# The long units go first, so that the lanes end together.
FIRST = ("tests/cli", "tests/launcher", "1 ranks", "tests/released", "tests/test_examples")


def pytest_addoption(parser):
    parser.addoption("--lanes", type=int, default=2, help="how many processes run tests")


def unit_of(item):
    if item.get_closest_marker("ranks"):
        return f"{item.callspec.params['ranks']} ranks"
    module = item.nodeid.partition("::")[0]
    return "tests/cli" if module.startswith("tests/cli/") else module


def units_of(items):
    """Those that the lanes share, and those that must have the machine to themselves."""
    units = {}
    for item in items:
        units.setdefault(unit_of(item), []).append(item)
    names = sorted(units, key=lambda name: [*map(name.startswith, FIRST), True].index(True))
    numbered = list(enumerate(units[name] for name in names))
    # Beside a busy process, each collective waits for the scheduler, and takes thrice as long.
    alone = [unit for unit, name in zip(numbered, names) if name in ("2 ranks", "3 ranks")]
    return [unit for unit in numbered if unit not in alone], alone


def run_free_units(units, folder, config):
    for number, unit in units:
        try:
            (folder / f"unit-{number}").mkdir()
        except FileExistsError:
            continue
        for item, following in zip(unit, [*unit[1:], None]):
            config.hook.pytest_runtest_protocol(item=item, nextitem=following)


class Recorder:
    def __init__(self, config, file):
        self.config, self.file = config, file

    def pytest_runtest_logreport(self, report):
        fields = self.config.hook.pytest_report_to_serializable(config=self.config, report=report)
        print(json.dumps(fields), file=self.file, flush=True)


def start_lane(config, folder, number):
    own = ("-p", "no:cacheprovider", "--basetemp", config._tmp_path_factory.mktemp("lane"))
    with (folder / f"{number}.log").open("w") as log:
        return subprocess.Popen(
            [sys.executable, "-m", "pytest", *config.invocation_params.args, *own],
            cwd=config.invocation_params.dir,
            env={**os.environ, FOLDER: str(folder)},
            stdout=log,
            stderr=log,
            preexec_fn=signal_on_parent_death(signal.SIGKILL),
        )


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    config, (units, alone) = session.config, units_of(session.items)
    if FOLDER in os.environ:
        folder = Path(os.environ.pop(FOLDER))
        with (folder / f"{os.getpid()}.reports").open("w") as file:
            config.pluginmanager.register(Recorder(config, file))
            run_free_units(units, folder, config)
        return True
    option = config.option
    is_watched = option.maxfail or option.usepdb or option.capture == "no" or option.collectonly
    if min(option.lanes, len(units)) < 2 or is_watched or session.testsfailed:
        return None
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        lanes = [start_lane(config, folder, number) for number in range(1, option.lanes)]
        run_free_units(units, folder, config)
        codes = [lane.wait() for lane in lanes]
        for line in [line for path in folder.glob("*.reports") for line in path.open()]:
            report = config.hook.pytest_report_from_serializable(
                config=config, data=json.loads(line)
            )
            if isinstance(report.longrepr, list):  # That of a skip.
                report.longrepr = tuple(report.longrepr)
            config.hook.pytest_runtest_logreport(report=report)
        run_free_units(alone, folder, config)
        if not set(codes) <= {pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED}:
            logs = "\n".join(path.read_text()[-5000:] for path in folder.glob("*.log"))
            raise session.Failed(f"A lane ended with exit code {codes}.\n{logs}")
    return True
