"""`python run.py test tests/real/check_other_versions.py`: versions that users' own stacks have.

They are installed in `versions-check` under $GRADWIRE_HOME, and left there.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gradwire.files import gradwire_home
from gradwire.stack import Stack
from gradwire.stack.installation import Installation, InstallStage
from gradwire.stack.private import compiling, conda_step
from tests.ranks import CHECKOUT, run_cli

FOLDER = gradwire_home() / "versions-check"
LIBRARY = ("compression", "frontends", "optimizers", "gathering", "kungfu", "checkpoints")

IMPORT_ALL = """
import importlib, os, pkgutil, re, sys, traceback, warnings
warnings.filterwarnings("error", category=SyntaxWarning, module=re.escape(os.getcwd()))
# TensorFlow's one module that refuses 3.8. It only notes where each op was built.
noting = sys.modules["tensorflow_core.python._tf_stack"] = type(sys)("_tf_stack")
noting.StackFrame = traceback.FrameSummary
noting.extract_stack = lambda *_: traceback.extract_stack()
import horovod, numpy, gradwire, grace_dl.tensorflow
names = [each.name for each in pkgutil.walk_packages(gradwire.__path__, "gradwire.")]
for name in names:
    importlib.import_module(name)
print(sys.version[:3], numpy.__version__[:4], horovod.__version__, len(names) > 200)
"""


def from_conda_forge(name, *packages):
    folder = FOLDER / name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "lock.txt").write_text("\n".join(packages))
    Installation(folder, [conda_step(name, str(folder / "lock"), folder, 0)]).complete(name)
    return folder / "env"


@pytest.fixture(scope="module")
def old_horovod():
    folder = FOLDER / "horovod"
    stack = Stack(Path(sys.executable), is_private=True)
    command = compiling(stack, "--target", str(folder / "site"), "horovod==0.27.0")
    step = InstallStage(
        "Horovod 0.27.0", [command], {**os.environ, "MAKEFLAGS": "-j2"}, [folder / "site"]
    )
    Installation(folder, [step]).complete("Compiling")
    return folder / "site"


def test_the_library_on_horovod_0_27_0(old_horovod):
    env = {"PYTHONPATH": old_horovod}
    assert "Horovod     0.27.0" in run_cli("doctor", env=env).stdout
    folders = [f"tests/{name}" for name in LIBRARY]
    result = run_cli("test", "-q", "--tb=short", *folders, env=env, cwd=CHECKOUT, timeout=3000)
    print(result.stdout)
    assert result.returncode == 0


def test_every_module_imports_under_python_3_8(old_horovod, tmp_path):
    """PyPI has no TensorFlow 1.15 for 3.8, so the compiled parts are those for 3.7."""
    python = from_conda_forge("python", "python=3.8.20=*", "pip=24.0=*") / "bin" / "python"
    packages = "numpy==1.22.2 h5py==2.10.0 pandas==1.5.3 Pillow==9.5.0 scikit-image==0.19.3 psutil"
    pip = [python, "-I", "-m", "pip", "install", "--quiet", *packages.split(), "PyYAML"]
    subprocess.run(pip, check=True, timeout=600)
    ours = Path(pytest.__file__).parents[1]
    shared = tmp_path / "horovod"
    subprocess.run(["cp", "-r", old_horovod / "horovod", shared], check=True)
    for library in shared.rglob("*.cpython-37m-*"):
        library.rename(str(library).replace("37m", "38"))
    code = f"import sys; sys.path += [{str(tmp_path)!r}, {str(ours)!r}]\n{IMPORT_ALL}"
    environ = {"HOME": str(Path.home()), "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": "python"}
    options = {"capture_output": True, "text": True, "timeout": 300}
    result = subprocess.run([python, "-B", "-c", code], env=environ, cwd=CHECKOUT, **options)

    assert result.stdout == "3.8 1.22 0.27.0 True\n", result.stderr


def test_open_mpi_5_is_refused_by_name(tmp_path):
    prefix = from_conda_forge("openmpi", "openmpi=5.0.8=*")
    venv = [sys.executable, "-m", "venv", "--without-pip", "--system-site-packages", tmp_path]
    subprocess.run(venv, check=True)
    (tmp_path / "bin" / "mpirun").symlink_to(prefix / "bin" / "mpirun")
    result = run_cli("doctor", python=[tmp_path / "bin" / "python"])

    assert result.returncode == 1 and "is Open MPI 5's" in result.stderr, result.stderr
