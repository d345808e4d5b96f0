"""Compressors, memories and communicators, with GRACE's interface.

grc = Allgather(TopKCompressor(0.01), ResidualMemory(), hvd.size())
"""

# ruff: noqa: E402 - an unsupported stack is refused before it is imported.
from gradwire.runtime import check_stack

check_stack()

from gradwire.compression.communicator import Allgather, Allreduce, Communicator
from gradwire.compression.compressor import Compressor
from gradwire.compression.compressors.fp16 import FP16Compressor
from gradwire.compression.compressors.none import NoneCompressor
from gradwire.compression.compressors.topk import TopKCompressor
from gradwire.compression.memory import Memory, NoneMemory, ResidualMemory
from gradwire.compression.registry import grace_from_params

__all__ = [
    "Allgather",
    "Allreduce",
    "Communicator",
    "Compressor",
    "FP16Compressor",
    "Memory",
    "NoneCompressor",
    "NoneMemory",
    "ResidualMemory",
    "TopKCompressor",
    "grace_from_params",
]
