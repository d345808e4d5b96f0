"""Which built-in memories go with which compressors."""

from typing import Any

from gradwire.compression.catalog import MEMORIES
from gradwire.compression.compressor import Compressor
from gradwire.compression.memory import Memory, NoneMemory, ResidualMemory
from gradwire.errors import UsageError

_FOR_ANY_COMPRESSOR = {"none": NoneMemory, "residual": ResidualMemory}


def usual_memory(compressor: Any) -> Memory:
    if not isinstance(compressor, Compressor):
        return NoneMemory()
    return compressor._own_memory() or MEMORIES[compressor.usual_memory].load()()


def check_pair(compressor: Any, memory: Any) -> None:
    """Users' own parts go with anything. Among the built-in ones, some exist only as a pair."""
    key = getattr(memory, "_key", None)
    if key is None or not _is_built_in(compressor):
        return
    wanted = compressor.usual_memory
    if key == wanted:
        memory._check_partner(compressor)
    elif key not in _FOR_ANY_COMPRESSOR or wanted not in _FOR_ANY_COMPRESSOR:
        raise UsageError(
            f"{type(compressor).__name__} does not work with {type(memory).__name__}. Use "
            f"{type(usual_memory(compressor)).__name__}, which is memory {wanted!r}."
        )


def _is_built_in(compressor: Any) -> bool:
    lineage = type(compressor).__mro__
    return any(each.__module__.startswith("gradwire.compression.compressors.") for each in lineage)
