"""Compressors, memories and communicators, with GRACE's interface.

grc = Allgather(TopKCompressor(0.01), ResidualMemory(), hvd.size())
"""

# ruff: noqa: E402 - an unsupported stack is refused before it is imported.
from gradwire.runtime import check_stack

check_stack()

from gradwire.compression.communicators import (
    Allgather,
    Allreduce,
    Alltoall,
    Broadcast,
    Communicator,
)
from gradwire.compression.compressor import Compressor
from gradwire.compression.compressors.adapsparse import AdapSparseCompressor
from gradwire.compression.compressors.adaq import AdaqCompressor
from gradwire.compression.compressors.dgc import DgcCompressor
from gradwire.compression.compressors.efsignsgd import EFSignSGDCompressor
from gradwire.compression.compressors.fp16 import FP16Compressor
from gradwire.compression.compressors.inceptionn import INCEPTIONNCompressor
from gradwire.compression.compressors.natural import NaturalCompressor
from gradwire.compression.compressors.none import NoneCompressor
from gradwire.compression.compressors.onebit import OneBitCompressor
from gradwire.compression.compressors.powersgd import PowerSGDCompressor
from gradwire.compression.compressors.qsgd import QSGDCompressor
from gradwire.compression.compressors.randomk import RandomKCompressor
from gradwire.compression.compressors.signsgd import SignSGDCompressor
from gradwire.compression.compressors.signum import SignumCompressor
from gradwire.compression.compressors.sketch import SketchCompressor
from gradwire.compression.compressors.terngrad import TernGradCompressor
from gradwire.compression.compressors.threshold import ThresholdCompressor
from gradwire.compression.compressors.topk import TopKCompressor
from gradwire.compression.compressors.u8bit import U8bitCompressor
from gradwire.compression.memories.dgc import DgcMemory
from gradwire.compression.memories.efsignsgd import EFSignSGDMemory
from gradwire.compression.memories.powersgd import PowerSGDMemory
from gradwire.compression.memory import Memory, NoneMemory, ResidualMemory
from gradwire.compression.registry import grace_from_params

__all__ = [
    "AdapSparseCompressor",
    "AdaqCompressor",
    "Allgather",
    "Allreduce",
    "Alltoall",
    "Broadcast",
    "Communicator",
    "Compressor",
    "DgcCompressor",
    "DgcMemory",
    "EFSignSGDCompressor",
    "EFSignSGDMemory",
    "FP16Compressor",
    "INCEPTIONNCompressor",
    "Memory",
    "NaturalCompressor",
    "NoneCompressor",
    "NoneMemory",
    "OneBitCompressor",
    "PowerSGDCompressor",
    "PowerSGDMemory",
    "QSGDCompressor",
    "RandomKCompressor",
    "ResidualMemory",
    "SignSGDCompressor",
    "SignumCompressor",
    "SketchCompressor",
    "TernGradCompressor",
    "ThresholdCompressor",
    "TopKCompressor",
    "U8bitCompressor",
    "grace_from_params",
]
