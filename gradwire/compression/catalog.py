"""The one list of the built-in parts: each name, with the module and the class behind it.

The command line reads it under a Python that has no TensorFlow.
"""

import importlib
from typing import NamedTuple

from gradwire.errors import did_you_mean


class Entry(NamedTuple):
    module: str
    """Within `gradwire.compression`."""
    class_name: str

    def load(self) -> type:
        part: type = getattr(importlib.import_module(self.module, __package__), self.class_name)
        return part


COMPRESSORS = {
    "adapsparse": Entry(".compressors.adapsparse", "AdapSparseCompressor"),
    "adaq": Entry(".compressors.adaq", "AdaqCompressor"),
    "dgc": Entry(".compressors.dgc", "DgcCompressor"),
    "efsignsgd": Entry(".compressors.efsignsgd", "EFSignSGDCompressor"),
    "fp16": Entry(".compressors.fp16", "FP16Compressor"),
    "inceptionn": Entry(".compressors.inceptionn", "INCEPTIONNCompressor"),
    "natural": Entry(".compressors.natural", "NaturalCompressor"),
    "none": Entry(".compressors.none", "NoneCompressor"),
    "onebit": Entry(".compressors.onebit", "OneBitCompressor"),
    "powersgd": Entry(".compressors.powersgd", "PowerSGDCompressor"),
    "qsgd": Entry(".compressors.qsgd", "QSGDCompressor"),
    "randomk": Entry(".compressors.randomk", "RandomKCompressor"),
    "signsgd": Entry(".compressors.signsgd", "SignSGDCompressor"),
    "signum": Entry(".compressors.signum", "SignumCompressor"),
    "sketch": Entry(".compressors.sketch", "SketchCompressor"),
    "terngrad": Entry(".compressors.terngrad", "TernGradCompressor"),
    "threshold": Entry(".compressors.threshold", "ThresholdCompressor"),
    "topk": Entry(".compressors.topk", "TopKCompressor"),
    "u8bit": Entry(".compressors.u8bit", "U8bitCompressor"),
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
    "residual": Entry(".memory", "ResidualMemory"),
    "dgc": Entry(".memories.dgc", "DgcMemory"),
    "efsignsgd": Entry(".memories.efsignsgd", "EFSignSGDMemory"),
    "powersgd": Entry(".memories.powersgd", "PowerSGDMemory"),
}
COMMUNICATORS = {
    "allreduce": Entry(".communicators", "Allreduce"),
    "allgather": Entry(".communicators", "Allgather"),
    "alltoall": Entry(".alltoall", "Alltoall"),
    "broadcast": Entry(".communicators", "Broadcast"),
    "hierarchical": Entry(".hierarchical", "Hierarchical"),
}

AUTO = "auto"
"""In place of a compressor's name: measure the job, and then choose all three parts."""

NAMES = (*COMPRESSORS, *STACKED, AUTO)


def describe_names(misspelt: str = "") -> str:
    """The choices among `NAMES`, as sentences."""
    return (
        f"{did_you_mean(misspelt, NAMES)} Choose from {', '.join([*COMPRESSORS, AUTO])}; or one of "
        f"{', '.join(SPARSIFIERS)}, then +, and one of {', '.join(CODERS)}."
    )
