"""`python run.py test tests/real/check_gpu_stack.py`. It needs no GPU, and so trains on the CPU.

It sets the stack up in `gpu-check` under $GRADWIRE_HOME, which takes 4 GB, and leaves it there.
"""

import http.server
import json
import os
import subprocess
import sys
import threading

import pytest

from gradwire.files import gradwire_home
from gradwire.runtime.gpus import CUDA_10_LIBRARIES
from tests.ranks import CHECKOUT, run_cli

HOME = gradwire_home() / "gpu-check"


def run(*args, **env):
    """Under a Python that sees no packages, and so no stack of its own."""
    env = {"GRADWIRE_HOME": HOME, **env}
    return run_cli(*args, python=(sys.executable, "-S"), env=env, timeout=1800, cwd=CHECKOUT)


@pytest.fixture(scope="module")
def python():
    result = run("setup", "--gpu")
    assert result.returncode == 0, result.stderr
    return result.stdout.split()[-1]


def with_a_card(folder, capability):
    """Only nvidia-smi is made up."""
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\necho '0, GPU-0f, Card, {capability}'\n")
    (folder / "nvidia-smi").chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


def test_tensorflow_itself_loads_each_cuda_library(python):
    # The call that TensorFlow makes on finding a GPU. Its C++ library does the searching.
    code = """
import ctypes, glob, os, tensorflow_core as tf
library = ctypes.PyDLL(glob.glob(os.path.dirname(tf.__file__) + "/libtensorflow_framework.so.1")[0])
status = ctypes.create_string_buffer(64)
library._ZN15stream_executor8internal9DsoLoader26MaybeTryDlopenGPULibrariesEv(status)
"""
    said = subprocess.run([python, "-I", "-c", code], env={}, capture_output=True, text=True).stderr
    for name in CUDA_10_LIBRARIES:
        assert f"Successfully opened dynamic library {name}" in said, said


def test_the_main_job_trains_with_our_ops(python, tmp_path):
    result = run("--model", "unet", "--compressor", "topk", "--model-dir", tmp_path)
    assert result.returncode == 0 and "libcu" not in result.stderr, result.stderr
    assert json.loads((tmp_path / "result.json").read_text())["metrics"]["dice_defective"] > 0.5
    assert "1.15.5, CUDA build" in run("doctor").stdout


@pytest.mark.parametrize(
    "capability, cause", [(7.0, "NVIDIA's driver (libcuda.so.1"), (8.0, "nvidia-tensorflow")]
)
def test_a_card_that_cannot_be_used_is_explained_in_the_first_line(
    python, capability, cause, tmp_path
):
    said = run("doctor", **with_a_card(tmp_path, capability)).stderr
    assert cause in said.splitlines()[0]
    assert "Could not load dynamic library 'libcuda.so.1'" in said


def test_every_op_in_a_models_scope_has_a_kernel_for_gpus(python):
    result = run("test", "--lanes", 1, "tests/jobs/test_placement.py")
    assert result.returncode == 0, result.stdout


def test_a_conda_mirror_is_asked_in_place_of_conda_forge(tmp_path):
    asked = []

    class Mirror(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_error(404)

        do_GET = do_HEAD

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        mirror = f"http://127.0.0.1:{server.server_port}/mirror"
        result = run(
            "setup", GRADWIRE_HOME=tmp_path, GRADWIRE_CONDA_MIRROR=mirror, no_proxy="127.0.0.1"
        )
        server.shutdown()

    assert result.returncode == 1 and any(path.startswith("/mirror/linux-64/") for path in asked)
