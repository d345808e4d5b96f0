"""`--config`: a job's settings.json as the flags that give those settings."""

import argparse
import json
from pathlib import Path
from typing import Any, Dict, List, Set, Tuple

from gradwire.cli.flags import check_model
from gradwire.compression.catalog import NAMES
from gradwire.errors import UsageError, did_you_mean
from gradwire.estimators.catalog import DEFAULT_MODEL, TASKS
from gradwire.files import parsing, read_stored, user_path
from gradwire.jobs import stored
from gradwire.jobs.settings import FLAGS, spelling
from gradwire.runtime.placement import find_placement
from gradwire.user_code import identity

_FLAGS = [name for name, flag in FLAGS.items() if flag.within is None]
_FLAGS_WITHIN = {
    group: [name for name, flag in FLAGS.items() if flag.within == group] for group in stored.GROUPS
}


def fill_in(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Gives the flags that the command line left out their values from the file."""
    path = user_path(args.config)
    path = path / stored.SETTINGS if path.is_dir() else path
    fields = stored.read_settings(path, is_users=True)
    if fields is None:
        raise UsageError(f"--config {path}: no such file.")
    _refuse_unknown(fields, path)
    with parsing(path):
        flags, assignments = _flags_in(_without_overruled(fields, args, path), args)
        flags.update(_layout(path, fields.get("ranks"), args))
    # The parser checks the values, as if they had been typed.
    words = [
        f"{spelling(flag)}={_text(value)}"
        for flag, value in flags.items()
        if value is not None and getattr(args, spelling(flag)[2:].replace("-", "_"), 0) is None
    ]
    try:
        configured = parser.parse_args([*words, *(f"--set={each}" for each in assignments)])
        check_model(configured.model, args)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    typed = {key for pairs in args.set or () for key, _ in pairs}
    args.set_by = {key: str(path) for [(key, _)] in configured.set or () if key not in typed}
    args.set = [*(configured.set or ()), *(args.set or ())]
    args.unnamed_code = [configured.model, getattr(configured, "compressor", None)]
    for name, value in vars(configured).items():
        if getattr(args, name) is None:
            setattr(args, name, value)


def _refuse_unknown(fields: Dict[str, Any], path: Path) -> None:
    known = [*_FLAGS, *stored.GROUPS, *stored.FACTS]
    unknown = [key for key in fields if key not in known]
    if unknown:
        key = unknown[0]
        homes = [group for group, flags in _FLAGS_WITHIN.items() if key in flags]
        hint = f' It goes within "{homes[0]}".' if homes else did_you_mean(key, known)
        hint = hint or ' A model\'s parameters go within "params".'
        raise UsageError(f"{path}: a job has no setting {key!r}.{hint}")


def _without_overruled(
    fields: Dict[str, Any], args: argparse.Namespace, path: Path
) -> Dict[str, Any]:
    """Another preset, compressor or rule starts from its own defaults."""
    model = fields.get("model") or args.model or DEFAULT_MODEL
    if identity(args.model or model, TASKS) != identity(model, TASKS):
        raise UsageError(f"{path} has the settings of {model}, not of {args.model}.")
    dropped: Set[str] = set()
    if args.preset not in (None, fields.get("preset", args.preset)):
        dropped.add("params")
    if args.sync not in (None, fields.get("sync", "sgd")):
        dropped.add("sync_params")
    saved = fields.get("grace", {}).get("compressor")
    given = getattr(args, "compressor", "each row's own")
    if saved and given and identity(given, NAMES) != identity(saved, NAMES):
        dropped.add("grace")
    if fields.get("prefers_own_grace") and saved == "none":  # No flag had named it.
        dropped.add("grace")
    return {key: value for key, value in fields.items() if key not in dropped}


def _flags_in(fields: Dict[str, Any], args: argparse.Namespace) -> Tuple[Dict[str, Any], List[str]]:
    flags = {flag: fields.get(flag) for flag in _FLAGS}
    if "loss_scale" in fields and args.precision in (None, flags["precision"]):
        flags["loss_scale"] = flags["loss_scale"] or "none"
    assignments: Dict[str, Any] = {}
    for group, own in _FLAGS_WITHIN.items():
        for key, value in fields.get(group, {}).items():
            (flags if key in own else assignments)[key] = value
    if args.ratio is not None:
        assignments.pop("compress_ratio", None)
    # Of two flags that exclude each other, one that was typed wins, or else the first.
    for first, second in (("epochs", "steps"), ("evaluations", "checkpoint_every")):
        if any(getattr(args, flag, None) is not None for flag in (first, second)):
            flags[first] = flags[second] = None
        elif flags[first]:
            flags[second] = None
    return flags, [f"{key}={_text(value)}" for key, value in assignments.items()]


def _layout(path: Path, ranks: Any, args: argparse.Namespace) -> Dict[str, Any]:
    """The weights depend on the number of compute ranks, and on an ensemble's members."""
    beside = path.with_name(stored.ENSEMBLE)
    is_ours = path.name == stored.SETTINGS and hasattr(args, "sweep") and args.delivery != "shard"
    ensemble = read_stored(beside, stored.ENSEMBLE_VERSION) if is_ours else None
    flags: Dict[str, Any] = {}
    if ensemble:
        ranks, flags["delivery"] = ensemble["members"], "replicate"
        if ensemble.get("swept"):
            flags["sweep"] = f"{ensemble['swept']}={','.join(ensemble['values'])}"
    deciding = ("hosts", "preprocessors", "schedule", "sweep")
    if not find_placement() and not any(getattr(args, flag, None) for flag in deciding):
        flags["np"] = ranks
    return flags


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
