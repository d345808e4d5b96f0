"""The one list of the built-in parts: each name, with the module and the class behind it.

The command line reads it under a Python that has no TensorFlow.
"""

import importlib
from typing import NamedTuple


class Home(NamedTuple):
    module: str
    """Within `gradwire.compression`."""
    class_name: str

    def load(self) -> type:
        part: type = getattr(importlib.import_module(self.module, __package__), self.class_name)
        return part


COMPRESSORS = {
    "adapsparse": Home(".compressors.adapsparse", "AdapSparseCompressor"),
    "adaq": Home(".compressors.adaq", "AdaqCompressor"),
    "dgc": Home(".compressors.dgc", "DgcCompressor"),
    "efsignsgd": Home(".compressors.efsignsgd", "EFSignSGDCompressor"),
    "fp16": Home(".compressors.fp16", "FP16Compressor"),
    "inceptionn": Home(".compressors.inceptionn", "INCEPTIONNCompressor"),
    "natural": Home(".compressors.natural", "NaturalCompressor"),
    "none": Home(".compressors.none", "NoneCompressor"),
    "onebit": Home(".compressors.onebit", "OneBitCompressor"),
    "powersgd": Home(".compressors.powersgd", "PowerSGDCompressor"),
    "qsgd": Home(".compressors.qsgd", "QSGDCompressor"),
    "randomk": Home(".compressors.randomk", "RandomKCompressor"),
    "signsgd": Home(".compressors.signsgd", "SignSGDCompressor"),
    "signum": Home(".compressors.signum", "SignumCompressor"),
    "sketch": Home(".compressors.sketch", "SketchCompressor"),
    "terngrad": Home(".compressors.terngrad", "TernGradCompressor"),
    "threshold": Home(".compressors.threshold", "ThresholdCompressor"),
    "topk": Home(".compressors.topk", "TopKCompressor"),
    "u8bit": Home(".compressors.u8bit", "U8bitCompressor"),
}
MEMORIES = {
    "none": Home(".memory", "NoneMemory"),
    "residual": Home(".memory", "ResidualMemory"),
    "dgc": Home(".memories.dgc", "DgcMemory"),
    "efsignsgd": Home(".memories.efsignsgd", "EFSignSGDMemory"),
    "powersgd": Home(".memories.powersgd", "PowerSGDMemory"),
}
COMMUNICATORS = {
    "allreduce": Home(".communicators", "Allreduce"),
    "allgather": Home(".communicators", "Allgather"),
    "alltoall": Home(".alltoall", "Alltoall"),
    "broadcast": Home(".communicators", "Broadcast"),
}

AUTO = "auto"
"""In place of a compressor's name: measure the job, and then choose all three parts."""
