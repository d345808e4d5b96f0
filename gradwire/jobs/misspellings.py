"""Refuses a wrong `--set` or `--preset` of a built-in model at once, before any stack is needed.

The ranks check everything again. They alone can read a user's model or compressor.
"""

from pathlib import Path
from typing import Any, Collection, Dict, Mapping

from gradwire.compression import catalog as parts
from gradwire.errors import UsageError, did_you_mean
from gradwire.estimators import catalog
from gradwire.jobs import stored
from gradwire.jobs.request import JobFlags
from gradwire.jobs.settings import FLAGS, spelling
from gradwire.training.params import SYNC_PARAMS, parse_value, settings_in


def refuse(flags: JobFlags, model_dir: str) -> None:
    """`model_dir` may say what the flags leave out. It is empty for a command that has none."""
    if not flags.set and not flags.preset:
        return
    saved = (stored.read_settings(Path(model_dir, stored.SETTINGS)) if model_dir else None) or {}
    is_new = not saved and not Path(model_dir, stored.COMPARISON).exists()
    model = flags.model or saved.get("model") or (catalog.DEFAULT_MODEL if is_new else None)
    compressor = flags.compressor or saved.get("grace", {}).get("compressor")
    if model not in catalog.TASKS or flags.code or compressor not in (None, *parts.NAMES):
        return
    params, presets = catalog.declared_by(model)
    require_preset(model, flags.preset or "default", presets)
    settings = settings_in(params)
    of_rules = [key for rule in SYNC_PARAMS.values() for key in rule]
    known = {*settings, *of_rules, *parts.setting_names(compressor)}
    for key, text in flags.set.items():
        if key in flags.set_by:  # The ranks' error names the file that it is from.
            continue
        if key not in known:
            raise unknown_parameter(key, known)
        if key in settings:
            settings[key].check(key, parse_value(key, text, settings[key].default))


def require_preset(title: str, preset: str, presets: Mapping[str, Any]) -> None:
    names: Dict[str, Any] = {"default": None, **presets}
    if preset not in names:
        raise UsageError(f"{title} has no preset {preset!r}. Choose from {', '.join(names)}.")


def unknown_parameter(key: str, known: Collection[str]) -> UsageError:
    rules = [name for name, parameters in SYNC_PARAMS.items() if key in parameters]
    if rules:
        return UsageError(f"--set {key} goes with --sync {' or '.join(rules)}.")
    hint = f" Write {spelling(key)}." if key in (*FLAGS, "data") else did_you_mean(key, known)
    return UsageError(
        f"--set {key}: this job has no such parameter.{hint} It has {', '.join(sorted(known))}."
    )
