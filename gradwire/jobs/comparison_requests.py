"""Turns the flags of `compare` into those of each compressor's job."""

import contextlib
import warnings
from pathlib import Path
from typing import Any, Collection, Dict, Iterator, List, Sequence, Set

from gradwire.cli.compressor_lists import Entry
from gradwire.compression import registry
from gradwire.errors import GradwireWarning, UsageError
from gradwire.jobs import spec as job_settings
from gradwire.jobs.spec import Request

_CHANGE_STEP = "sync_change_step"


def with_change_step(request: Request) -> Request:
    """Its default follows --steps, which may have grown when a later run begins."""
    if request["sync"] != "adaptive" or _CHANGE_STEP in request["set"]:
        return request
    flags = {flag: request[flag] for flag in ("model", "preset", "sync", "steps", "epochs")}
    length = {key: value for key, value in request["set"].items() if key == "steps"}
    step = job_settings.resolve({**flags, "set": length}, None).sync_params[_CHANGE_STEP]
    return {**request, "set": {**request["set"], _CHANGE_STEP: str(step)}}


def for_each(entries: Sequence[Entry], request: Request, earlier: Collection[str]) -> List[Request]:
    """`--ratio` and a compressor's own `--set` go to those that have the parameter.

    A key that none has is refused, unless it is one of the `earlier` runs'.
    """
    job = job_settings.resolve({flag: request[flag] for flag in ("model", "preset", "sync")}, None)
    parameters = [{*job.params, *job.sync_params, *_grace(entry, request)} for entry in entries]
    known = set(earlier).union(*parameters)
    return [_for(entry, request, known - own) for entry, own in zip(entries, parameters)]


def _grace(entry: Entry, request: Request) -> Dict[str, Any]:
    memory = {"memory": request["memory"]} if request["memory"] else {}
    with _naming(entry):
        return registry.complete({"compressor": entry.compressor, **memory})


def _for(entry: Entry, request: Request, foreign: Set[str]) -> Request:
    defaults = registry.complete({"compressor": entry.compressor})
    entry.refuse_unused_ratio(defaults)
    own = {
        **request,
        "compressor": entry.compressor,
        "ratio": (entry.ratio or request["ratio"]) if "compress_ratio" in defaults else None,
        "set": {key: value for key, value in request["set"].items() if key not in foreign},
        "model_dir": str(Path(request["model_dir"], entry.name)),
    }
    if entry.ratio:
        own["set"].pop("compress_ratio", None)
    with _naming(entry), warnings.catch_warnings():
        warnings.simplefilter("ignore", GradwireWarning)
        job_settings.resolve(own, None)
    return own


@contextlib.contextmanager
def _naming(entry: Entry) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"For {entry.name}: {error}") from None
