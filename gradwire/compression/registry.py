"""The built-in parts by name, and `grace_from_params`."""

import difflib
import functools
import inspect
import warnings
from typing import Any, Collection, Dict, List, Mapping, Type

from gradwire.compression.communicators import (
    Allgather,
    Allreduce,
    Alltoall,
    Broadcast,
    Communicator,
    is_summable,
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
from gradwire.errors import GradwireWarning, UsageError

COMPRESSORS: Dict[str, Type[Compressor]] = {
    "adapsparse": AdapSparseCompressor,
    "adaq": AdaqCompressor,
    "dgc": DgcCompressor,
    "efsignsgd": EFSignSGDCompressor,
    "fp16": FP16Compressor,
    "inceptionn": INCEPTIONNCompressor,
    "natural": NaturalCompressor,
    "none": NoneCompressor,
    "onebit": OneBitCompressor,
    "powersgd": PowerSGDCompressor,
    "qsgd": QSGDCompressor,
    "randomk": RandomKCompressor,
    "signsgd": SignSGDCompressor,
    "signum": SignumCompressor,
    "sketch": SketchCompressor,
    "terngrad": TernGradCompressor,
    "threshold": ThresholdCompressor,
    "topk": TopKCompressor,
    "u8bit": U8bitCompressor,
}
MEMORIES: Dict[str, Type[Memory]] = {
    "none": NoneMemory,
    "residual": ResidualMemory,
    "dgc": DgcMemory,
    "efsignsgd": EFSignSGDMemory,
    "powersgd": PowerSGDMemory,
}
COMMUNICATORS: Dict[str, Type[Communicator]] = {
    "allreduce": Allreduce,
    "allgather": Allgather,
    "alltoall": Alltoall,
    "broadcast": Broadcast,
}

AUTO = "auto"

_GRACE_RATIO = 0.3
_GRACE_SPELLINGS = {"inceptionnc": "inceptionn"}

# These describe the job, or join two parts. They are not settings of the compression.
_NOT_SETTINGS = ("compressor", "memory", "world_size", "q_memory", "compress_seed")

# Scripts pass all of their settings, among which these plain names would mean something else.
_KEYS = {"beta": "memory_beta", "gamma": "memory_gamma", "seed": "compress_seed"}


class UnknownPart(UsageError, NotImplementedError):
    """GRACE raises NotImplementedError for a name that it does not know."""


def grace_from_params(params: Mapping[str, Any]) -> Communicator:
    """Builds a communicator, with its compressor and memory, from names and numbers.

    The keys are `compressor`, `memory`, `communicator`, and the arguments of the chosen parts, such
    as `compress_ratio`. A memory or communicator that is left out is the one that suits the
    compressor. Other keys are ignored, as scripts pass all of their settings.

    The compressor "auto" times the first steps, the link and the codecs, and then picks all three.
    """
    choice = complete(params)
    if choice["compressor"] == AUTO:
        from gradwire.compression.planning.auto import (
            Auto,  # It builds its settings with this function.
        )

        dense = {key: value for key, value in choice.items() if key.startswith("dense_")}
        return Auto(params.get("world_size"), **dense)
    if "compress_ratio" in choice and params.get("compress_ratio") is None:
        choice["compress_ratio"] = _GRACE_RATIO
        _warn_of_default_ratio()
    given = {**params, **choice}
    given["compressor"] = _construct(COMPRESSORS[choice["compressor"]], given)
    given["q_memory"] = getattr(given["compressor"], "q_memory", None)
    given["memory"] = _construct(MEMORIES[choice["memory"]], given)
    grc: Communicator = _construct(COMMUNICATORS[choice["communicator"]], given)
    return grc


def complete(params: Mapping[str, Any]) -> Dict[str, Any]:
    """The names of all three parts, and the value of each of their settings."""
    choice = {"compressor": _choose("compressor", [*COMPRESSORS, AUTO], params, "none")}
    if choice["compressor"] == AUTO:
        return _complete_auto(params)
    compressor = _construct(COMPRESSORS[choice["compressor"]], params)
    choice["memory"] = _choose("memory", MEMORIES, params, compressor._usual_memory)
    usual = "allreduce" if is_summable(compressor) else "allgather"
    choice["communicator"] = _choose("communicator", COMMUNICATORS, params, usual)
    for part in (type(compressor), MEMORIES[choice["memory"]], Communicator):
        settings = _settings(part, params)
        choice.update({key: settings[key] for key in settings if key not in _NOT_SETTINGS})
    return choice


def _complete_auto(params: Mapping[str, Any]) -> Dict[str, Any]:
    for part in ("memory", "communicator"):
        if str(params.get(part) or AUTO).lower() != AUTO:
            raise UsageError(
                f"Compressor 'auto' chooses the {part} too. Leave {part} {params[part]!r} out, or "
                "name a compressor."
            )
    settings = _settings(Communicator, params)
    dense = {key: settings[key] for key in settings if key not in _NOT_SETTINGS}
    return {"compressor": AUTO, "memory": AUTO, "communicator": AUTO, **dense}


@functools.lru_cache(maxsize=None)
def _warn_of_default_ratio() -> None:
    warnings.warn(
        f"compress_ratio was left out, so it is {_GRACE_RATIO}, as in the latest GRACE. Earlier "
        "versions used 0.01, which sends 30 times less. Pass the one that you mean.",
        GradwireWarning,
        stacklevel=3,
    )


def _choose(kind: str, table: Collection[str], params: Mapping[str, Any], default: str) -> str:
    given = params.get(kind)
    name = default if given is None else str(given).lower()
    name = _GRACE_SPELLINGS.get(name, name)
    if name not in table:
        close: List[str] = difflib.get_close_matches(name, list(table), 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise UnknownPart(f"There is no {kind} {given!r}.{hint} Choose from {', '.join(table)}.")
    return name


def _settings(part: type, params: Mapping[str, Any]) -> Dict[str, Any]:
    """The value of each of a part's arguments, in order and by key."""
    defaults = {
        _KEYS.get(name, name): parameter.default
        for name, parameter in inspect.signature(part).parameters.items()
    }
    return {key: defaults[key] if params.get(key) is None else params[key] for key in defaults}


def _construct(part: type, params: Mapping[str, Any]) -> Any:
    return part(**dict(zip(inspect.signature(part).parameters, _settings(part, params).values())))
