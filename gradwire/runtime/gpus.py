"""Gives each local rank a GPU, and says why TensorFlow 1.15 cannot use one."""

import ctypes
import functools
import itertools
import os
import re
import shutil
import subprocess
from typing import List, NamedTuple, Optional, Tuple

from gradwire.runtime.placement import ALONE, find_placement
from gradwire.runtime.requirements import tensorflow_file

# The compute capabilities that CUDA 10.0 builds of TensorFlow have kernels for.
_OLDEST, _NEWEST = 3.5, 7.5
_PARTS_OF_CUDA = ("cudart", "cublas", "cufft", "curand", "cusolver", "cusparse")
CUDA_10_LIBRARIES = (*(f"lib{part}.so.10.0" for part in _PARTS_OF_CUDA), "libcudnn.so.7")
_DRIVER = "libcuda.so.1"
_BUILD_INFO = "python/platform/build_info.py"


class Gpu(NamedTuple):
    number: str
    uuid: str
    name: str
    capability: Optional[float]


def gpu_for_rank(local_rank: Optional[int] = None) -> Optional[str]:
    """The value for `ConfigProto.gpu_options.visible_device_list`, or None without a GPU.

    Pinning is left to the session because narrowing CUDA_VISIBLE_DEVICES to one GPU would break
    the usual `visible_device_list = str(hvd.local_rank())`. Ranks share GPUs if there are too few.
    """
    gpus = visible_gpus()
    if not gpus or not _is_cuda_build():
        return None
    if local_rank is None:
        local_rank = (find_placement() or ALONE).local_rank
    return str(local_rank % len(gpus))


def visible_gpus() -> List[Gpu]:
    """The NVIDIA GPUs that CUDA_VISIBLE_DEVICES leaves to this process."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return list(_installed_gpus())
    # As in CUDA, the list ends at the first entry that names no GPU.
    found = (_find_gpu(entry.strip()) for entry in chosen.split(","))
    return [gpu for gpu in itertools.takewhile(bool, found) if gpu]


def gpu_warnings(local_ranks: int) -> List[str]:
    """What keeps this stack from giving each of `local_ranks` ranks a working GPU."""
    gpus = visible_gpus()
    if not gpus:
        fault = _driver_fault()
        return [f"this job has GPUs, but trains on the CPU: nvidia-smi {fault}"] if fault else []
    needs = dict.fromkeys((gpu.name, _unmet_need(gpu)) for gpu in gpus)
    warnings = [
        f"TensorFlow 1.15 cannot use the {name} here: it needs {need}. "
        "Set CUDA_VISIBLE_DEVICES= to train on the CPU without this warning."
        for name, need in needs
        if need
    ]
    if not warnings and local_ranks > len(gpus):
        warnings.append(f"{local_ranks} ranks share {len(gpus)} GPU(s) on this host.")
    return warnings


def _unmet_need(gpu: Gpu) -> Optional[str]:
    capability = gpu.capability or _NEWEST
    if capability < _OLDEST:
        return f"compute capability {_OLDEST} or more, and this GPU has {capability}"
    # The wheels on PyPI say "10". Others are a vendor's builds, which bring their own CUDA.
    is_vendors = _is_cuda_build() and _cuda_version() not in ("10", "10.0")
    if capability > _NEWEST and not is_vendors:
        return (
            f"a build for CUDA 11 or later, such as NVIDIA's nvidia-tensorflow, because CUDA 10.0 "
            f"ends at compute capability {_NEWEST} and this GPU has {capability}"
        )
    if not _is_cuda_build():
        return "tensorflow-gpu, CUDA 10.0 and cuDNN 7, which `gradwire setup --gpu` installs"
    missing = [] if is_vendors else [name for name in CUDA_10_LIBRARIES if not _loads(name)]
    if missing:
        return f"CUDA 10.0 and cuDNN 7 on LD_LIBRARY_PATH ({', '.join(missing)} did not load)"
    if not _loads(_DRIVER):
        return f"NVIDIA's driver ({_DRIVER} did not load)"
    return None


def _driver_fault() -> Optional[str]:
    """Why no GPU is listed, where a scheduler or the user has named some."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES", "0" if os.path.exists("/dev/nvidia0") else "")
    if not re.match(r"\d|GPU-", chosen) or not shutil.which("nvidia-smi"):
        return None
    if _installed_gpus():
        return f"lists none that CUDA_VISIBLE_DEVICES={chosen} names."
    said = _nvidia_smi("index,uuid,name")[1].strip().splitlines()
    return f"says: {said[0]}" if said else "does not answer."


def _find_gpu(entry: str) -> Optional[Gpu]:
    for gpu in _installed_gpus():
        if entry == gpu.number or (entry.startswith("GPU-") and gpu.uuid.startswith(entry)):
            return gpu
    return None


@functools.lru_cache(maxsize=None)
def _installed_gpus() -> Tuple[Gpu, ...]:
    # Older drivers do not know the last field.
    rows = _query("index,uuid,name,compute_cap") or _query("index,uuid,name")
    return tuple(
        Gpu(number, uuid, name, float(rest[0]) if rest and rest[0][:1].isdigit() else None)
        for number, uuid, name, *rest in rows
    )


def _query(fields: str) -> List[List[str]]:
    has_answered, text = _nvidia_smi(fields)
    rows = [line.split(", ") for line in text.splitlines()]
    return [row for row in rows if has_answered and len(row) >= 3]


@functools.lru_cache(maxsize=None)
def _nvidia_smi(fields: str) -> Tuple[bool, str]:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return False, ""
    return result.returncode == 0, result.stdout or result.stderr


def _is_cuda_build() -> bool:
    return "is_cuda_build = True" in tensorflow_file(_BUILD_INFO)


def _cuda_version() -> str:
    match = re.search(r"cuda_version_number = ['\"]([\d.]+)", tensorflow_file(_BUILD_INFO))
    return match.group(1) if match else ""


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
