"""Thread, allocator and MPI settings for one rank. The user's and the site's always win."""

import ctypes
import functools
import json
import os
from typing import Dict, Mapping, MutableMapping, Optional

from gradwire.runtime import open_mpi
from gradwire.runtime.cores import threads_per_rank
from gradwire.runtime.failure import install_exception_hook
from gradwire.runtime.placement import ALONE, Placement, find_placement

# Lists what gradwire set, so that a job started from inside another is tuned afresh.
_OUR_DEFAULTS = "GRADWIRE_DEFAULTS"

_MEBIBYTE = 1 << 20

# Open MPI's default flags, less "put". Its handshake waits behind the other direction's data on the
# same socket, so that an allreduce gets two thirds of the link.
_TCP_WITHOUT_PUT = "313"

# Name, mallopt's number for it, and values in order of preference: glibc before 2.35 refuses an
# mmap threshold above 32 MiB. The padding exceeds a thread's 64 MiB heap, so that those stay too.
_ALLOCATOR = (
    ("TRIM_THRESHOLD", -1, (1024 * _MEBIBYTE,)),
    ("TOP_PAD", -2, (128 * _MEBIBYTE,)),
    ("MMAP_THRESHOLD", -3, (1024 * _MEBIBYTE, 32 * _MEBIBYTE)),
)


@functools.lru_cache(maxsize=None)
def prepare_rank() -> None:
    """Tunes this process, and makes an uncaught exception end its job at once.

    Call it before Horovod's `init` and the first session. Later calls do nothing.
    """
    placement = find_placement()
    apply_defaults(os.environ, rank_defaults(placement))
    _keep_freed_memory()
    if placement:
        install_exception_hook()


def rank_defaults(placement: Optional[Placement]) -> Dict[str, str]:
    """The environment variables that suit a rank, or a process outside any job."""
    job = placement or ALONE
    threads = threads_per_rank()
    defaults = {
        "TF_NUM_INTRAOP_THREADS": str(threads),
        # With a single inter-op thread, one blocking op stalls the whole graph.
        "TF_NUM_INTEROP_THREADS": str(max(2, threads)),
        "OMP_NUM_THREADS": str(threads),
        # Otherwise the first rank to see a GPU takes all of its memory.
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        # Otherwise Horovod's background thread spins inside MPI and takes half a core.
        "OMPI_MCA_mpi_yield_when_idle": "1",
        "OMPI_MCA_btl_base_warn_component_unused": "0",
    }
    if job.size >= 2:
        # A pipeline names its preprocessing ranks only after Horovod has started.
        defaults["HOROVOD_DYNAMIC_PROCESS_SETS"] = "1"
    if job.size >= 3:
        # Timing decides what is fused, and with it the order in which three terms are added.
        defaults["HOROVOD_FUSION_THRESHOLD"] = "0"
    if job.local_size < job.size:
        # Otherwise every rank says that it found no InfiniBand library.
        defaults["OMPI_MCA_mca_base_component_show_load_errors"] = "0"
        defaults["OMPI_MCA_btl_tcp_flags"] = _TCP_WITHOUT_PUT
        if not open_mpi.infiniband_devices():
            # UCX takes time to start, and would choose RoCE on cards that nobody has set up for it.
            defaults["OMPI_MCA_pml"] = "ob1"
    else:
        defaults["OMPI_MCA_pml"] = "ob1"
        defaults["OMPI_MCA_btl"] = "self,vader"
        # The faster mechanism needs ptrace, which containers usually forbid.
        defaults["OMPI_MCA_btl_vader_single_copy_mechanism"] = "none"
        defaults["OMPI_MCA_btl_tcp_if_include"] = "lo"
    if open_mpi.settings(os.environ).get("pml") == "ucx":
        # Otherwise UCX declines a host without InfiniBand, and nothing else may be chosen.
        defaults["OMPI_MCA_opal_common_ucx_tls"] = "any"
        defaults["OMPI_MCA_opal_common_ucx_devices"] = "any"
    if placement is None:
        # A lone process then needs no daemon, and so no ssh.
        defaults["OMPI_MCA_ess_singleton_isolated"] = "1"
    return defaults


def apply_defaults(environ: MutableMapping[str, str], defaults: Mapping[str, str]) -> None:
    """Sets the variables that are not yet set, here or in Open MPI's files, and records which."""
    unset = {name: value for name, value in defaults.items() if name not in environ}
    added = open_mpi.left_open(unset, environ)
    environ.update(added)
    environ[_OUR_DEFAULTS] = json.dumps({**json.loads(environ.get(_OUR_DEFAULTS, "{}")), **added})


def without_defaults(environ: Mapping[str, str]) -> Dict[str, str]:
    """A copy of the environment with only the user's own settings."""
    ours = json.loads(environ.get(_OUR_DEFAULTS, "{}"))
    return {
        name: value
        for name, value in environ.items()
        if name != _OUR_DEFAULTS and ours.get(name) != value
    }


def release_freed_memory() -> None:
    """For after rare work with large buffers, which each thread's heap would otherwise keep."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim is not None:
        trim(0)


def _keep_freed_memory() -> None:
    """Stops glibc from handing large tensors back to the system after every step."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is None:
        return
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    for name, number, values in _ALLOCATOR:
        if f"MALLOC_{name}_" in os.environ or f"glibc.malloc.{name.lower()}" in tunables:
            continue
        for value in values:
            if mallopt(number, value):
                break
