"""Tells gradwire's files from those that another tool has left under the same names."""

import json
import re
from pathlib import Path
from typing import Iterable

from gradwire.errors import UsageError
from gradwire.files import LARGEST_STORED

# Beside its version, each of these has one of its keys.
_KEYS = {
    "calibration.json": {"steps"},
    "history.json": {"points"},
    "result.json": {"compressor", "weights_sha256", "stream_sha256", "metrics"},
    "runs.json": {"runs"},
    "tune.json": {"splits"},
}
_PAGE = rb"<!DOCTYPE html>.{0,300}default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_OPENINGS = {
    "checkpoint": rb"(all_)?model_checkpoint_path",
    "compare.csv": rb"compressor,",
    "held_out.csv": rb"file,verdict,",
    "ids.npz": rb"PK.{28}version\.npy",
    "report.html": _PAGE,
    "trace.json": rb'{"traceEvents": \[{"ph": "X", "name"',
    "train.log": rb"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d  ",
    "tune.html": _PAGE,
}

_JSON_OPENING = b'{"version":'


def require_own(folder: Path, names: Iterable[str]) -> None:
    """Refuses to go on where a command would write to a file that gradwire has not written."""
    for path in (folder / name for name in names):
        if path.is_file() and not is_own(path):
            raise UsageError(
                f"{path} was not written by gradwire, which needs that name. Move the file, or "
                "choose another folder."
            )


def is_own(path: Path) -> bool:
    """Also one that a crash has cut short, or has left as zeros."""
    with path.open("rb") as handle:
        content = handle.read(LARGEST_STORED).rstrip(b"\0")
    if path.name not in _KEYS:
        opening = _OPENINGS.get(path.name)
        return not content or bool(opening and re.match(opening, content, re.DOTALL))
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError):
        start = b"".join(content[:100].split())
        return _JSON_OPENING.startswith(start[: len(_JSON_OPENING)])
    return isinstance(fields, dict) and "version" in fields and bool(_KEYS[path.name] & set(fields))
