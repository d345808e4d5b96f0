"""The one list of the built-in parts: each name, with the module and the class behind it.

The command line reads it under a Python that has no TensorFlow.
"""

import importlib
from typing import Iterable, NamedTuple, Optional, Set, Tuple

from gradwire.errors import did_you_mean


class Entry(NamedTuple):
    module: str
    """Within `gradwire.compression`."""
    class_name: str
    settings: Tuple[str, ...] = ()
    """The keys of its constructor's arguments."""

    def load(self) -> type:
        part: type = getattr(importlib.import_module(self.module, __package__), self.class_name)
        return part


PARTS = ("compressor", "memory", "communicator")

_RATIOS = ("compress_ratio", "ratio_warmup_steps", "ratio_by_name")
_DENSE = ("dense_steps", "dense_below", "dense_names")
RESUMABLE_SETTINGS = (*_RATIOS, "dense_steps", "ranks_per_host")
"""With another value of any other setting, a checkpoint's state would mean something else."""

COMPRESSORS = {
    "adapsparse": Entry(".compressors.sparsifiers", "AdapSparseCompressor", _RATIOS),
    "adaq": Entry(".compressors.sparsifiers", "AdaqCompressor", _RATIOS),
    "dgc": Entry(".compressors.dgc", "DgcCompressor", _RATIOS),
    "efsignsgd": Entry(".compressors.signs", "EFSignSGDCompressor", ("lr",)),
    "fp16": Entry(".compressors.quantisers", "FP16Compressor"),
    "inceptionn": Entry(".compressors.quantisers", "INCEPTIONNCompressor", ("error_bound",)),
    "natural": Entry(".compressors.quantisers", "NaturalCompressor"),
    "none": Entry(".compiled", "NoneCompressor"),
    "onebit": Entry(".compressors.quantisers", "OneBitCompressor"),
    "powersgd": Entry(".compressors.powersgd", "PowerSGDCompressor", ("momentum_factor",)),
    "qsgd": Entry(".compressors.quantisers", "QSGDCompressor", ("quantum_num",)),
    "randomk": Entry(".compressors.sparsifiers", "RandomKCompressor", _RATIOS),
    "signsgd": Entry(".compressors.signs", "SignSGDCompressor"),
    "signum": Entry(".compressors.signs", "SignumCompressor", ("momentum",)),
    "sketch": Entry(".compressors.quantisers", "SketchCompressor", ("quantiles",)),
    "terngrad": Entry(".compressors.quantisers", "TernGradCompressor"),
    "threshold": Entry(".compressors.sparsifiers", "ThresholdCompressor", ("threshold",)),
    "topk": Entry(".compressors.sparsifiers", "TopKCompressor", _RATIOS),
    "u8bit": Entry(".compressors.quantisers", "U8bitCompressor"),
}
SPARSIFIERS = ("adapsparse", "dgc", "randomk", "threshold", "topk")
CODERS = {
    "sign": "signsgd",
    **{name: name for name in ("fp16", "natural", "onebit", "qsgd", "sketch", "terngrad", "u8bit")},
}
"""What may follow a sparsifier and a `+`, with the compressor that it stands for."""
STACKED = {
    f"{first}+{second}": (first, coder) for first in SPARSIFIERS for second, coder in CODERS.items()
}

MEMORIES = {
    "none": Entry(".memory", "NoneMemory"),
    "residual": Entry(".memory", "ResidualMemory", ("memory_beta", "memory_gamma")),
    "dgc": Entry(".compressors.dgc", "DgcMemory", ("momentum", "gradient_clipping")),
    "efsignsgd": Entry(".compressors.signs", "EFSignSGDMemory", ("lr",)),
    "powersgd": Entry(".compressors.powersgd", "PowerSGDMemory", ("compress_rank",)),
}
COMMUNICATORS = {
    "allreduce": Entry(".communicators", "Allreduce", _DENSE),
    "allgather": Entry(".communicators", "Allgather", _DENSE),
    "alltoall": Entry(".alltoall", "Alltoall", _DENSE),
    "broadcast": Entry(".communicators", "Broadcast", _DENSE),
    "hierarchical": Entry(".hierarchical", "Hierarchical", ("ranks_per_host", *_DENSE)),
}

AUTO = "auto"
"""In place of a compressor's name: measure the job, and then choose all three parts."""

NAMES = (*COMPRESSORS, *STACKED, AUTO)


def setting_names(compressor: Optional[str]) -> Set[str]:
    """Those of a compressor, or without one of all, and those of any memory and communicator."""
    names: Iterable[str] = COMPRESSORS
    if compressor and compressor != AUTO:
        names = STACKED.get(compressor, [compressor])
    entries = [*(COMPRESSORS[name] for name in names), *MEMORIES.values(), *COMMUNICATORS.values()]
    return {key for entry in entries for key in entry.settings}


def describe_names(misspelt: str = "") -> str:
    """The choices among `NAMES`, as sentences."""
    return (
        f"{did_you_mean(misspelt, NAMES)} Choose from {', '.join([*COMPRESSORS, AUTO])}; or one of "
        f"{', '.join(SPARSIFIERS)}, then +, and one of {', '.join(CODERS)}."
    )
