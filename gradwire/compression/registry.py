"""The built-in parts by name, and `grace_from_params`."""

import difflib
import inspect
from typing import Any, Dict, List, Mapping, Type, TypeVar

from gradwire.compression.communicator import Allgather, Allreduce, Communicator, is_summable
from gradwire.compression.compressor import CompiledCompressor
from gradwire.compression.compressors.fp16 import FP16Compressor
from gradwire.compression.compressors.none import NoneCompressor
from gradwire.compression.compressors.topk import TopKCompressor
from gradwire.compression.memory import Memory, NoneMemory, ResidualMemory
from gradwire.errors import UsageError

COMPRESSORS: Dict[str, Type[CompiledCompressor]] = {
    "none": NoneCompressor,
    "fp16": FP16Compressor,
    "topk": TopKCompressor,
}
MEMORIES: Dict[str, Type[Memory]] = {"none": NoneMemory, "residual": ResidualMemory}
COMMUNICATORS: Dict[str, Type[Communicator]] = {"allreduce": Allreduce, "allgather": Allgather}

T = TypeVar("T")


class UnknownPart(UsageError, NotImplementedError):
    """GRACE raises NotImplementedError for a name that it does not know."""


def grace_from_params(params: Mapping[str, Any]) -> Communicator:
    """Builds a communicator, with its compressor and memory, from names and numbers.

    The keys are `compressor`, `memory`, `communicator`, `world_size`, and the arguments of the
    chosen parts, such as `compress_ratio`. A memory or communicator that is left out is the one
    that suits the compressor. Other keys are ignored, as scripts pass all of their settings.
    """
    choice = complete(params)
    compressor = _construct(COMPRESSORS[choice["compressor"]], choice)
    memory = _construct(MEMORIES[choice["memory"]], choice)
    return COMMUNICATORS[choice["communicator"]](compressor, memory, params.get("world_size"))


def complete(params: Mapping[str, Any]) -> Dict[str, Any]:
    """The names of all three parts, and the value of every argument that they take."""
    choice = {"compressor": _choose("compressor", COMPRESSORS, params, "none")}
    compressor = _construct(COMPRESSORS[choice["compressor"]], params)
    choice["memory"] = _choose("memory", MEMORIES, params, compressor._usual_memory)
    usual = "allreduce" if is_summable(compressor) else "allgather"
    choice["communicator"] = _choose("communicator", COMMUNICATORS, params, usual)
    for part in (COMPRESSORS[choice["compressor"]], MEMORIES[choice["memory"]]):
        choice.update(_arguments(part, params))
    return choice


def _choose(kind: str, table: Mapping[str, Any], params: Mapping[str, Any], default: str) -> str:
    given = params.get(kind)
    name = default if given is None else str(given).lower()
    if name not in table:
        close: List[str] = difflib.get_close_matches(name, table, 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise UnknownPart(f"There is no {kind} {given!r}.{hint} Choose from {', '.join(table)}.")
    return name


def _arguments(part: type, params: Mapping[str, Any]) -> Dict[str, Any]:
    return {
        name: parameter.default if params.get(name) is None else params[name]
        for name, parameter in inspect.signature(part).parameters.items()
    }


def _construct(part: Type[T], params: Mapping[str, Any]) -> T:
    return part(**_arguments(part, params))
