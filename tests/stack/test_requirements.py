"""An unsupported TensorFlow or Horovod is refused with the remedy."""

import subprocess
import sys

import pytest

from gradwire.runtime import check_stack
from gradwire.stack.choice import own_stack_fault
from tests.ranks import CHECKOUT

CHECK = "from gradwire.runtime import check_stack; check_stack()"
VERSION_HEADER = "tensorflow/include/tensorflow/core/public/version.h"


def header(version):
    parts = zip(("MAJOR", "MINOR", "PATCH"), version.split("."))
    return "".join(f"#define TF_{name}_VERSION {number}\n" for name, number in parts)


SUPPORTED = {
    "tensorflow/__init__.py": "raise AssertionError('the check must not import it')",
    VERSION_HEADER: header("1.15.5"),
    "horovod/__init__.py": "__version__ = '0.28.1'",
    "horovod/tensorflow/mpi_lib.so": "gloo",
}


def complaint_about(files, folder, source=CHECK):
    """Checks a stack that has only these files. Those given as None are left out."""
    for name, text in files.items():
        if text is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    environ = {"PYTHONPATH": f"{folder}:{CHECKOUT}"}
    command = [sys.executable, "-S", "-c", source]
    return subprocess.run(command, env=environ, capture_output=True, text=True, timeout=60).stderr


def test_the_stack_that_runs_the_tests_is_accepted_also_once_imported():
    import horovod.tensorflow  # noqa: F401

    check_stack()
    assert own_stack_fault(dev=True) is None


def test_the_smallest_supported_stack_is_accepted(tmp_path):
    assert complaint_about(SUPPORTED, tmp_path) == ""


@pytest.mark.parametrize(
    "extra, fault",
    [({}, "pip install mpi4py"), ({"mpi4py/__init__.py": ""}, "built without MPI")],
)
def test_a_stack_that_cannot_run_a_job_is_passed_over(extra, fault, tmp_path):
    source = "from gradwire.stack.choice import own_stack_fault as f; raise SystemExit(f(True))"

    assert fault in complaint_about({**SUPPORTED, **extra}, tmp_path, source)


@pytest.mark.parametrize(
    "changes, fault, remedy",
    [
        ({"tensorflow/__init__.py": None}, "has no TensorFlow 1.15", "gradwire launch"),
        ({VERSION_HEADER: header("2.11.0")}, "is TensorFlow 2.11.0", "gradwire launch"),
        ({VERSION_HEADER: header("1.14.0")}, "is TensorFlow 1.14.0", "gradwire launch"),
        ({"horovod/__init__.py": None}, "has no Horovod", "horovod==0.28.1"),
        ({"horovod/__init__.py": "__version__ = '0.21.0'"}, "older than 0.27.0", "horovod==0.28.1"),
        ({"horovod/tensorflow/mpi_lib.so": None}, "without TensorFlow", "HOROVOD_WITH_TENSORFLOW"),
        (
            {"horovod/tensorflow/__init__.py": "def allreduce(tensor, grace=None): pass"},
            "GRACE's patch",
            "--force-reinstall",
        ),
        (
            {"horovod/common/basics.py": "def init(self, groups=None): pass"},
            "the groups fork",
            "--force-reinstall",
        ),
    ],
)
def test_an_unsupported_stack_is_refused_with_the_remedy(changes, fault, remedy, tmp_path):
    complaint = complaint_about({**SUPPORTED, **changes}, tmp_path).partition("SetupError: ")[2]

    assert fault in complaint and remedy in complaint
