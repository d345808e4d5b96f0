"""The real job's step on one core, beside PyTorch's and beside that with the stock kernels."""

import os
from pathlib import Path
from typing import Dict, List, Sequence
from unittest import mock

from benchmarks import pytorch_peer, turns
from benchmarks.harness import GRADWIRE, UNET, print_table
from gradwire.cc_ops.kernel_choice import describe_kernels
from gradwire.files import gradwire_home

_ENCODER = ("--model", Path(__file__).with_name("transformer.py"))
_LEAST_SCORING = ("inversion_images=0", "report_samples=0", "iw_images=0", "held_out_patches=8")
# Each with about as many steps as take PyTorch's five seconds.
_JOBS = {
    "unet": ((*UNET,), 200),
    "ncf": (("--model", "ncf"), 2000),
    "flow": (("--model", "flow", "--set", *_LEAST_SCORING), 500),
    "encoder-128": (_ENCODER, 300),
    "encoder-256": ((*_ENCODER, "--set", "width=256"), 120),
}
_HELD_TO_AVX2 = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "GRADWIRE_SIMD": "avx2",
    # It would take code that it has compiled for other instructions, and crash.
    "TORCHINDUCTOR_CACHE_DIR": str(gradwire_home() / "pytorch-avx2"),
}


def _contenders(network: str, has_stock: bool) -> Dict[str, List[turns.Command]]:
    cores = [str(core) for core in sorted(os.sched_getaffinity(0))[:2]]
    flags, steps = _JOBS[network]

    def job(own: Sequence[str], *more: object) -> List[turns.Command]:
        return [["taskset", "-c", ",".join(own), *GRADWIRE, "--np", len(own), *more, *flags]]

    contenders = {"gradwire": job(cores[:1], "--steps", steps)}
    if has_stock:
        contenders["stock kernels"] = job(cores[:1], "--steps", steps // 2, "--kernels", "stock")
    if network == "unet":
        contenders["two ranks, topk"] = job(cores, "--steps", steps, "--compressor", "topk")
    for name, command in pytorch_peer.lone_commands(network).items():
        contenders[name] = [["taskset", "-c", cores[0], *command]]
    return contenders


def _measure(title: str, has_stock: bool) -> None:
    rows = []
    for network in _JOBS:
        seconds = turns.step_seconds(_contenders(network, has_stock))
        best = min((each for name, each in seconds.items() if "PyTorch" in name), default=None)
        for name, each in seconds.items():
            rows.append([network, name, f"{1000 * each:.2f}", f"{each / best:.2f}" if best else ""])
    print_table(title, ["", "", "ms", "over PyTorch's best"], rows)


def main() -> None:
    pytorch_peer.install()
    _measure(f"The job's step. Kernels: {describe_kernels()}", has_stock=True)
    if "AVX-512" in describe_kernels():
        # TensorFlow's own products cannot be held.
        with mock.patch.dict(os.environ, _HELD_TO_AVX2):
            _measure("With the instructions held to AVX2", has_stock=False)
