"""Counts the jobs that mpirun starts for the tests, and fails a run that starts too many.

Each costs a second, and two more for each rank that imports TensorFlow. A test that needs no
process of its own takes `@pytest.mark.ranks`, and runs a command with tests/jobs/commands.py.
"""

import collections
import os
import shlex

import pytest

MOST_LAUNCHES = 135

# Open MPI starts every rank through this program, so no way of starting a job escapes the count.
AGENT_VARIABLE = "OMPI_MCA_orte_fork_agent"
AGENT = """#!/bin/sh
[ "$OMPI_COMM_WORLD_RANK" != 0 ] || echo "${{PYTEST_CURRENT_TEST%%::*}}" >> {record}
exec "$@"
"""


class LaunchLimit:
    def __init__(self, folder):
        self.record, self.launches = folder / "launches", []
        self.record.touch()
        agent = folder / "agent"
        agent.write_text(AGENT.format(record=shlex.quote(str(self.record))))
        agent.chmod(0o755)
        os.environ[AGENT_VARIABLE] = str(agent)

    def pytest_sessionfinish(self, session):
        self.launches = self.record.read_text().splitlines()
        if len(self.launches) > session.config.option.most_launches:
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter, config):
        count, most = len(self.launches), config.option.most_launches
        if count <= most:
            terminalreporter.write_sep("=", f"{count} real launches, of at most {most}")
            return
        terminalreporter.write_sep(
            "=", f"FAILED: {count} real launches, of at most {most}", red=True
        )
        for module, launches in collections.Counter(self.launches).most_common():
            terminalreporter.write_line(f"{launches:4} {module or 'started on another host'}")


def pytest_addoption(parser):
    parser.addoption(
        "--most-launches", type=int, default=MOST_LAUNCHES, help="how many jobs mpirun may start"
    )


def pytest_sessionstart(session):
    # A lane inherits the agent of the process that has started it.
    if AGENT_VARIABLE not in os.environ:
        folder = session.config._tmp_path_factory.mktemp("launches")
        session.config.pluginmanager.register(LaunchLimit(folder))
