"""`@pytest.mark.ranks(2, 3)` runs a test's body on every rank of a real job, at each size.

All such tests of one size share a launch. They may take `ranks`, the size; `shared_dir`, an empty
folder that all ranks see; and parameters that are Python literals.
"""

import contextlib
import gc
import inspect
import json
import os
import re
import sys

import pytest
from hypothesis import HealthCheck, settings

from tests.ranks import CHECKOUT, run_cli
from tests.shortcuts import quick_graphs, unoptimized_sessions

# Each case has a limit of its own, in tests/rank_worker.py. This one is far beyond any honest run,
# since a launch of hundreds of cases may get only a quarter of a slow machine.
LAUNCH_SECONDS = 3600

_OF_SCHEDULERS = re.compile("SLURM_.*|PBS_NODEFILE|LSB_DJOB_HOSTFILE|.*_orte_default_hostfile")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    # The tests' jobs stay on this host, even inside an allocation.
    for name in filter(_OF_SCHEDULERS.fullmatch, list(os.environ)):
        del os.environ[name]
    # Hundreds of processes would otherwise each compile gradwire and the tests anew.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    # Collecting after each test walks through its graphs once, and not again and again.
    gc.disable()
    # TensorFlow imports distutils, which would otherwise bring all of setuptools along.
    os.environ.setdefault("SETUPTOOLS_USE_DISTUTILS", "stdlib")
    # XLA compiles nothing here, and yet would look up a kernel for each op of each graph.
    os.environ.setdefault("TF_XLA_FLAGS", "--tf_xla_clustering_fuel=0")
    config.addinivalue_line("markers", "unoptimized: TensorFlow does not rewrite the test's graphs")
    config.addinivalue_line("markers", "ranks(*sizes): run on every rank of a job of each size")


def pytest_runtest_logstart():
    gc.collect(0)


def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker("ranks")
    if marker:
        if "ranks" not in metafunc.fixturenames:
            metafunc.fixturenames.append("ranks")
        metafunc.parametrize("ranks", marker.args, ids=[f"{size}ranks" for size in marker.args])


@pytest.fixture
def shared_dir():
    """Stands in for the folder that tests/rank_worker.py makes."""


@pytest.fixture(autouse=True, scope="session")
def with_quick_graphs():
    with quick_graphs():
        yield


@pytest.fixture(autouse=True)
def unoptimized_if_marked(request):
    is_marked = request.node.get_closest_marker("unoptimized")
    with unoptimized_sessions() if is_marked else contextlib.nullcontext():
        yield


_failures, _seconds = {}, {}


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item, call):
    """For `--durations`, which would give the whole launch to its first test."""
    report = (yield).get_result()
    if call.when == "call":
        report.duration = _seconds.get(item.nodeid, report.duration)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("ranks"):
        return None
    if pyfuncitem.nodeid not in _failures:
        _launch_from(pyfuncitem)
    if _failures[pyfuncitem.nodeid]:
        pytest.fail(_failures[pyfuncitem.nodeid], pytrace=False)
    return True


def _launch_from(first):
    """Runs `first` and the later tests of its size, up to the first one that fails."""
    size = first.callspec.params["ranks"]
    items = first.session.items
    batch = [
        item
        for item in items[items.index(first) :]
        if item.get_closest_marker("ranks") and item.callspec.params["ranks"] == size
    ]
    folder = first.config._tmp_path_factory.mktemp(f"{size}ranks")
    (folder / "cases.json").write_text(json.dumps([_describe(item) for item in batch]))
    _failures[first.nodeid] = "The launch timed out."
    arguments = ("launch", "--np", size, "-m", "tests.rank_worker", folder)
    job = run_cli(*arguments, timeout=LAUNCH_SECONDS, cwd=CHECKOUT)
    for number, item in enumerate(batch):
        passed = all((folder / f"{number}.passed-{rank}").exists() for rank in range(size))
        is_last = number == len(batch) - 1
        failed = not passed or (is_last and job.returncode != 0)
        _failures[item.nodeid] = f"Exit code {job.returncode}.\n{job.stderr}" if failed else None
        if failed:
            return
        _seconds[item.nodeid] = float((folder / f"{number}.passed-0").read_text())


def _describe(item):
    wanted = inspect.signature(item.function).parameters
    params = {name: value for name, value in item.callspec.params.items() if name in wanted}
    return {
        "module": item.module.__name__,
        "name": item.originalname,
        "params": repr(params),
        "wants_folder": "shared_dir" in wanted,
        "is_unoptimized": bool(item.get_closest_marker("unoptimized")),
    }
