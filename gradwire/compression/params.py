"""Turns names and numbers into parts, by the catalog and the parts' own signatures."""

import inspect
from typing import Any, Collection, Dict, List, Mapping, Type, TypeVar, Union

from gradwire.compression import catalog
from gradwire.compression.catalog import AUTO
from gradwire.compression.communicators import Communicator
from gradwire.compression.compressor import Compressor, is_summable
from gradwire.compression.stacked import StackedCompressor
from gradwire.errors import UsageError, did_you_mean

Params = Mapping[str, Any]
"""Settings by name. Each has the type of the argument that it sets."""
Part = TypeVar("Part")

COMPRESSORS = {name: entry.load() for name, entry in catalog.COMPRESSORS.items()}
MEMORIES = {name: entry.load() for name, entry in catalog.MEMORIES.items()}
COMMUNICATORS: Dict[str, Type[Communicator]] = {
    name: entry.load() for name, entry in catalog.COMMUNICATORS.items()
}

_GRACE_SPELLINGS = {"inceptionnc": "inceptionn"}

# These describe the job, or join two parts. They are not settings of the compression.
_NOT_SETTINGS = ("compressor", "memory", "world_size", "q_memory", "compress_seed")

# Scripts pass all of their settings, among which these plain names would mean something else.
_COMPRESSOR_KEYS = {"seed": "compress_seed"}
_MEMORY_KEYS = {"beta": "memory_beta", "gamma": "memory_gamma"}


class UnknownPart(UsageError, NotImplementedError):
    """GRACE raises NotImplementedError for a name that it does not know."""


def build(params: Params) -> Communicator:
    """The parts that `complete` names, for any compressor but "auto"."""
    choice = complete(params)
    given = {**params, **choice}
    given["compressor"] = _compressor(choice["compressor"], given)
    given["q_memory"] = getattr(given["compressor"], "q_memory", None)
    given["memory"] = _construct(MEMORIES[choice["memory"]], given)
    return _construct(COMMUNICATORS[choice["communicator"]], given)


def complete(params: Params) -> Dict[str, Any]:
    """The names of all three parts, and the value of each of their settings.

    A compressor that was given as a class stays one.
    """
    given = params.get("compressor")
    if not isinstance(given, type):
        given = _choose("compressor", catalog.NAMES, given, "none")
    if given == AUTO:
        return _complete_auto(params)
    compressor = _compressor(given, params)
    usual_way = "allreduce" if is_summable(compressor) else "allgather"
    way = _choose("communicator", COMMUNICATORS, params.get("communicator"), usual_way)
    choice: Dict[str, Any] = {
        "compressor": given,
        "memory": _choose("memory", MEMORIES, params.get("memory"), compressor.usual_memory),
        "communicator": way,
    }
    for part in (*_classes_of(given), MEMORIES[choice["memory"]], COMMUNICATORS[way]):
        settings = _settings(part, params)
        choice.update({key: settings[key] for key in settings if key not in _NOT_SETTINGS})
    return choice


def _complete_auto(params: Params) -> Dict[str, Any]:
    for part in ("memory", "communicator"):
        if str(params.get(part) or AUTO).lower() != AUTO:
            raise UsageError(
                f"Compressor 'auto' chooses the {part} too. Leave {part} {params[part]!r} out, or "
                "name a compressor."
            )
    settings = _settings(Communicator, params)
    dense = {key: settings[key] for key in settings if key not in _NOT_SETTINGS}
    return {"compressor": AUTO, "memory": AUTO, "communicator": AUTO, **dense}


def _choose(kind: str, names: Collection[str], given: object, default: str) -> str:
    given = default if given is None else given
    name = _GRACE_SPELLINGS.get(str(given).lower(), str(given).lower())
    if name not in names:
        hint = f"{did_you_mean(name, names)} Choose from {', '.join(names)}."
        hint = catalog.describe_names(name) if kind == "compressor" else hint
        raise UnknownPart(f"There is no {kind} {given!r}.{hint}")
    return name


def _classes_of(compressor: Union[str, type]) -> List[type]:
    """Those of a stacked compressor's two parts; or else the one."""
    if isinstance(compressor, str):
        return [COMPRESSORS[name] for name in catalog.STACKED.get(compressor, [compressor])]
    if not issubclass(compressor, Compressor):
        raise UsageError(f"{compressor.__name__} must subclass gradwire.compression.Compressor.")
    return [compressor]


def _compressor(name: Union[str, type], params: Params) -> Compressor:
    parts: List[Any] = [_construct(part, params) for part in _classes_of(name)]
    return StackedCompressor(*parts) if len(parts) > 1 else parts[0]


def _arguments(part: type) -> Dict[str, inspect.Parameter]:
    """A constructor's named arguments, by the key that sets each."""
    if inspect.getattr_static(part, "__init__") is Compressor.__init__:
        return {}  # The base class's arguments are for a subclass to pass, and are no settings.
    keys = _COMPRESSOR_KEYS if issubclass(part, Compressor) else _MEMORY_KEYS
    return {
        keys.get(name, name): argument
        for name, argument in inspect.signature(part).parameters.items()
        if argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
    }


def _settings(part: type, params: Params) -> Dict[str, Any]:
    """The value of each of a part's arguments, by key."""
    return {
        key: argument.default if params.get(key) is None else params[key]
        for key, argument in _arguments(part).items()
    }


def _construct(part: Type[Part], params: Params) -> Part:
    settings = _settings(part, params)
    for key, value in settings.items():
        if value is inspect.Parameter.empty:
            raise UsageError(
                f"{part.__name__} needs a value for {key}. Set one, or give the argument a default."
            )
    return part(**{argument.name: settings[key] for key, argument in _arguments(part).items()})
