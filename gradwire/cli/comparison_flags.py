"""What the runs of a comparison share. Its folder remembers that, so that the rows stay fair."""

import json
from pathlib import Path
from typing import Any, Dict, Optional

from gradwire.errors import DataError, UsageError
from gradwire.estimators.catalog import DEFAULT_MODEL
from gradwire.estimators.settings import Request
from gradwire.files import require_known_version, write_text

FILE_NAME = "compare.json"
FORMAT_VERSION = 1

_FIXED = (
    *("model", "preset", "batch_size", "seed", "init_from"),
    *("sync", "memory", "communicator", "ratio", "precision", "loss_scale"),
)
_FREE = ("steps", "epochs", "data_path", "on_bad_record")
_DEFAULTS = {"model": DEFAULT_MODEL, "seed": 0}

Saved = Dict[str, Any]


def save(out: Path, request: Request, cluster: str) -> None:
    flags = {flag: request.get(flag) for flag in (*_FIXED, *_FREE, "set")}
    fields = {"version": FORMAT_VERSION, "cluster": cluster, "flags": flags}
    write_text(out / FILE_NAME, json.dumps(fields, indent=2) + "\n")


def load(out: Path) -> Optional[Saved]:
    """None until a run has a checkpoint, since flags that trained nothing bind nobody."""
    path = out / FILE_NAME
    if not path.exists() or not any(out.glob("*/checkpoint")):
        return None
    try:
        fields = json.loads(path.read_bytes())
        require_known_version(path, fields["version"], FORMAT_VERSION)
        flags = {flag: fields["flags"][flag] for flag in (*_FIXED, *_FREE)}
        return {**flags, "set": dict(fields["flags"]["set"]), "cluster": fields["cluster"]}
    except UsageError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DataError(f"{path} cannot be read: {error}.") from None


def continued(request: Request, saved: Saved, cluster: str) -> Request:
    """Fills in the flags that were left out, and refuses those that would make another job."""
    given = {flag: request[flag] for flag in (*_FIXED, *_FREE) if request.get(flag) is not None}
    differences = [f"on {saved['cluster']}, not {cluster}"] * (saved["cluster"] != cluster)
    for flag in _FIXED:
        before = _DEFAULTS.get(flag) if saved[flag] is None else saved[flag]
        if given.get(flag, before) != before:
            differences.append(_describe(f"--{flag.replace('_', '-')}", " ", before))
    for key, value in request["set"].items():
        if key != "steps" and value != saved["set"].get(key):
            differences.append(_describe(f"--set {key}", "=", saved["set"].get(key)))
    if differences:
        raise UsageError(
            f"The comparison in {request['model_dir']} was run {', and '.join(differences)}. "
            "For another job, choose another --model-dir."
        )
    kept = {**saved, "set": dict(saved["set"])}
    if "steps" in given or "epochs" in given or "steps" in request["set"]:
        kept.update(steps=None, epochs=None)
        kept["set"].pop("steps", None)
    return {**request, **kept, **given, "set": {**kept["set"], **request["set"]}}


def _describe(flag: str, joint: str, value: Any) -> str:
    return f"without {flag}" if value is None else f"with {flag}{joint}{value}"
