"""What the runs of a comparison share. Its folder remembers that, so that the rows stay fair."""

import argparse
import contextlib
import csv
from pathlib import Path
from typing import Any, Dict, List, Mapping, Optional

from gradwire.cli import compressor_lists
from gradwire.cli.compressor_lists import Entry
from gradwire.errors import UsageError
from gradwire.estimators.catalog import DEFAULT_MODEL
from gradwire.files import parsing, read_stored, write_stored

FILE_NAME = "compare.json"
FORMAT_VERSION = 1  # `compressors` and the flag `evaluations` may be missing.

_FIXED = (
    *("model", "preset", "batch_size", "seed", "init_from"),
    *("sync", "memory", "communicator", "ratio", "precision", "loss_scale"),
)
_FREE = ("steps", "epochs", "data_path", "on_bad_record", "evaluations")
_DEFAULTS = {"model": DEFAULT_MODEL, "seed": 0}

Request = Mapping[str, Any]
Saved = Dict[str, Any]


def save(out: Path, request: Request, cluster: str) -> None:
    flags = {flag: request.get(flag) for flag in (*_FIXED, *_FREE, "set")}
    rows = [Entry(*fields).name for fields in request["compressors"] or ()]
    fields = {"cluster": cluster, "flags": flags, "compressors": rows}
    write_stored(out / FILE_NAME, FORMAT_VERSION, fields)


def load(out: Path) -> Optional[Saved]:
    """`binds` is false until a run has a checkpoint: flags that trained nothing are defaults."""
    path = out / FILE_NAME
    fields = read_stored(path, FORMAT_VERSION)
    if fields is None:
        return None
    with parsing(path):
        stored: Saved = {"evaluations": None, **fields["flags"]}
        names = fields["compressors"] if "compressors" in fields else _names_in_table(out)
        return {
            **{flag: stored[flag] for flag in (*_FIXED, *_FREE)},
            "set": dict(stored["set"]),
            "cluster": fields["cluster"],
            "compressors": _entries(names),
            "binds": any(out.glob("*/checkpoint")),
        }


def _names_in_table(out: Path) -> List[str]:
    """For a compare.json without its rows. `auto` is followed there by what it chose."""
    names = []
    with contextlib.suppress(FileNotFoundError), (out / "compare.csv").open(
        errors="replace"
    ) as file:
        names = [row[0].partition(":")[0] for row in csv.reader(file) if row]
    return names + sorted(path.parent.name for path in out.glob("*/checkpoint"))


def _entries(names: List[str]) -> List[Entry]:
    entries = []
    for name in dict.fromkeys(names):
        with contextlib.suppress(argparse.ArgumentTypeError):
            entries += compressor_lists.parse(name)
    return entries


def applies(request: Request, saved: Optional[Saved]) -> bool:
    """Whether what was saved concerns this request."""
    if saved is None:
        return False
    return bool(saved["binds"] or request["model"] in (None, saved["model"] or DEFAULT_MODEL))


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
    if differences and saved["binds"]:
        raise UsageError(
            f"The comparison in {request['model_dir']} was run {', and '.join(differences)}. "
            "For another job, choose another --model-dir."
        )
    kept = {**saved, "set": dict(saved["set"])}
    if "steps" in given or "epochs" in given or "steps" in request["set"]:
        kept.update(steps=None, epochs=None)
        kept["set"].pop("steps", None)
    rows = [Entry(*fields) for fields in (*saved["compressors"], *(request["compressors"] or ()))]
    rows = list({entry.name: entry for entry in rows}.values())
    if len(rows) > compressor_lists.MOST:
        raise UsageError(
            f"A comparison has up to {compressor_lists.MOST} rows, and this one would have "
            f"{len(rows)}. Choose another --model-dir."
        )
    if request["compressors"] and not saved["binds"]:
        rows = request["compressors"]
    sets = {**kept["set"], **request["set"]}
    return {**request, **kept, **given, "set": sets, "compressors": rows}


def _describe(flag: str, joint: str, value: Any) -> str:
    return f"without {flag}" if value is None else f"with {flag}{joint}{value}"
