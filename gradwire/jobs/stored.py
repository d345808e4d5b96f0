"""The files that say what a folder holds. The command line reads them too, without any stack."""

from pathlib import Path
from typing import Any, Dict, Optional

from gradwire.errors import UsageError
from gradwire.estimators.catalog import TASKS
from gradwire.files import MalformedFile, parsing, read_stored, write_stored

SETTINGS, ENSEMBLE, COMPARISON = "settings.json", "ensemble.json", "compare.json"
RESULT, TRACE = "result.json", "trace.json"

# Version 1 has no `sync`, `sync_params` and `auto_reason`. Up to 2, `params` holds the derived
# parameters too, and there are no `init_from`, `evaluations`, `patience`, `ranks`, `defaults` and
# `kernels`, which are the stock ones. Up to 3, there is no `chosen`, and a U-Net has no `layout`.
SETTINGS_VERSION = 4
ENSEMBLE_VERSION = RESULT_VERSION = 1
# Version 1 may lack `compressors` and the flag `evaluations`, and has no `seeds`, `patience` or
# `kernels`.
COMPARISON_VERSION = 2

_ONCE_AMONG_THE_PARAMS = (
    *("num_classes", "class_names", "input_dtype", "image_shape"),
    *("num_users", "num_items", "ratings_fingerprint"),
)

Result = Dict[str, Any]


def read_settings(path: Path, is_users: bool = False) -> Optional[Dict[str, Any]]:
    """The fields of a `JobSpec`, from a file of any version. None if there is no file.

    A user's own file needs no version.
    """
    fields = read_stored(path, SETTINGS_VERSION, SETTINGS_VERSION if is_users else None)
    # A user's model may call a parameter of its own `num_classes`.
    if fields is not None and fields.get("model") in TASKS and "derived_params" not in fields:
        with parsing(path):
            params = fields.get("params", {})
            derived = {key: params.pop(key) for key in _ONCE_AMONG_THE_PARAMS if key in params}
            fields["derived_params"] = derived
    # Lists and names beside its masks were not read, and would now give it other data.
    if fields and fields.get("model") == "unet" and "data_fingerprint" in fields:
        with parsing(path):
            fields.get("params", {}).setdefault("layout", "masks")
    return fields


def read_result(model_dir: Path) -> Result:
    """Empty if there is none, or a garbled one, since an evaluation makes it anew."""
    try:
        return read_stored(model_dir / RESULT, RESULT_VERSION) or {}
    except MalformedFile:
        return {}


def write_result(out: Path, result: Result) -> None:
    read_result(out)  # Refuses to replace a later release's.
    out.mkdir(parents=True, exist_ok=True)
    write_stored(out / RESULT, RESULT_VERSION, result)


def refuse_model_directory(out: Path, command: str) -> None:
    if (out / SETTINGS).exists():
        raise UsageError(f"{out} holds a model. Give {command} another folder.")
