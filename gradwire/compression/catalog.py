"""The one list of the built-in parts: each name, with the module and the class behind it.

The command line reads it under a Python that has no TensorFlow.
"""

import importlib
from typing import NamedTuple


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
}

AUTO = "auto"
"""In place of a compressor's name: measure the job, and then choose all three parts."""
