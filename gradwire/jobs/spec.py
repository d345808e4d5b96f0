"""A job's settings: from its flags, its preset, and what its model directory remembers."""

import dataclasses
import difflib
import warnings
from pathlib import Path
from typing import Any, Dict, List, Mapping, Optional, Union

from gradwire.compression import grace_from_params, registry
from gradwire.compression.planning.choosing import Choice
from gradwire.errors import DataError, GradwireWarning, UsageError
from gradwire.estimators import sync as syncing
from gradwire.estimators.catalog import DEFAULT_MODEL, task_class
from gradwire.estimators.task import Params, Task
from gradwire.files import as_argument, parsing, read_stored, write_stored

FILE_NAME = "settings.json"
FORMAT_VERSION = 2  # Version 1 has no `sync`, `sync_params` and `auto_reason`.

Request = Mapping[str, Any]
"""The flags of a command by name, with None for those that were not given."""

_TRUTHS = {"true": True, "1": True, "false": False, "0": False}
_PARTS = ("compressor", "memory", "communicator")

# By prefix. Any other change would leave a checkpoint meaning something else.
_MAY_CHANGE = (
    *("steps", "epochs", "batch_size", "learning_rate", "compress_ratio", "communicator"),
    *("checkpoint_every", "loss_scale", "precision", "debug_verbosity", "tile_size"),
    *("data_path", "on_bad_record", "preset", "ratio_warmup_steps", "dense_steps"),
    *("iw_samples", "iw_images", "inversion_images", "report_samples", "scale_loss"),
    *("sync_alpha", "sync_every"),
    *("date_order", "encoding", "separator", "quotes"),  # The data's fingerprint guards these.
)


@dataclasses.dataclass(frozen=True)
class Settings:
    model: str
    preset: str
    params: Params
    grace: Dict[str, Any]
    data_path: Optional[str] = None
    data_fingerprint: str = ""
    on_bad_record: str = "fail"
    seed: int = 0
    epochs: Optional[int] = None
    precision: str = "fp32"
    loss_scale: Union[None, str, float] = None
    checkpoint_every: int = 200
    sync: str = "sgd"
    sync_params: Dict[str, Any] = dataclasses.field(default_factory=dict)
    auto_reason: str = ""
    """Why `--compressor auto` chose `grace`, if it did."""

    def task(self) -> Task:
        grace = {**self.grace, "compress_seed": self.seed}
        shared = {"grace": grace, "precision": self.precision, "loss_scale": self.loss_scale}
        sync = {"sync": self.sync, **self.sync_params}
        return task_class(self.model)({**self.params, **shared, **sync, "seed": self.seed})

    def learning_rate_factor(self) -> float:
        """What the model function multiplies `learning_rate` by, for this compressor."""
        # It is meant for Adam. The U-Net has RMSProp, and only the classifiers have a choice.
        if self.model == "unet" or self.params.get("optimizer", "adam") != "adam":
            return 1.0
        if self.model == "ncf" and (self.grace["compressor"], self.sync) == ("topk", "sgd"):
            return float(self.grace["compress_ratio"] ** -self.params["topk_rate_exponent"])
        compressor = getattr(grace_from_params(self.grace), "compressor", None)  # Auto has none.
        return float(getattr(compressor, "learning_rate_factor", 1.0))

    def flat(self) -> Dict[str, Any]:
        fields = dataclasses.asdict(self)
        nested = {**fields.pop("grace"), **fields.pop("sync_params"), **fields.pop("params")}
        del fields["auto_reason"]
        return {**fields, **nested}

    def save(self, model_dir: Path) -> None:
        write_stored(model_dir / FILE_NAME, FORMAT_VERSION, dataclasses.asdict(self))


def load(model_dir: Path) -> Settings:
    path = model_dir / FILE_NAME
    fields = read_stored(path, FORMAT_VERSION)
    if fields is None:
        raise DataError(f"{model_dir} is not a model directory: it has no {FILE_NAME}.")
    with parsing(path):
        saved = Settings(**fields)
        # A parameter that was added later has its preset's value.
        params = {**_preset(saved.model, saved.preset), **saved.params}
        return dataclasses.replace(saved, params=params, grace=registry.complete(saved.grace))


def as_recipe(saved: Settings, request: Request) -> Optional[Settings]:
    """What a job that has trained nothing takes from `saved`: not what followed from its data."""
    if request.get("model") not in (None, saved.model):
        return None
    params = {key: saved.params[key] for key in _preset(saved.model, saved.preset)}
    reason = "" if request.get("compressor") else saved.auto_reason
    return dataclasses.replace(saved, params=params, data_fingerprint="", auto_reason=reason)


def resolve(request: Request, saved: Optional[Settings]) -> Settings:
    """The flags win over what was saved, and that over the preset."""
    given = {flag: value for flag, value in request.items() if value is not None}
    model = given.get("model", saved.model if saved else DEFAULT_MODEL)
    preset = given.get("preset", saved.preset if saved else "default")
    base = saved or Settings(model, preset, {}, {})
    is_same_recipe = saved is not None and (model, preset) == (saved.model, saved.preset)
    params = dict(base.params) if is_same_recipe else _preset(model, preset)
    params.update({key: given[key] for key in ("steps", "batch_size") if key in given})

    if given.get("compressor") == registry.AUTO and base.auto_reason:
        grace_from_params(_choose_parts(given, {}))  # Refuses and warns as for a new job.
        del given["compressor"]  # It has chosen, and an exact resume needs the same choice.
        given.pop("ratio", None)
    grace = _choose_parts(given, base.grace)
    settable = _preset(model, preset)  # Not the parameters that were derived from the data.
    sync = given.get("sync", base.sync)
    sync_defaults = syncing.defaults(sync)
    sync_params = dict(base.sync_params) if sync == base.sync else {}
    for key, text in given.get("set", {}).items():
        if key in sync_defaults:
            sync_params[key] = parse_value(key, text, type(sync_defaults[key]))
            continue
        group = params if key in settable else grace
        if key not in group or key in _PARTS:
            raise _unknown_parameter(key, [*settable, *sync_defaults, *(set(grace) - set(_PARTS))])
        group[key] = parse_value(key, text, type(group[key]))

    names = ("data_path", "on_bad_record", "seed", "epochs", "precision", "checkpoint_every")
    changes = {name: given[name] for name in names if name in given}
    if "steps" in given or "steps" in given.get("set", {}):
        changes["epochs"] = None
    if "loss_scale" in given:
        changes["loss_scale"] = None if given["loss_scale"] == "none" else given["loss_scale"]
    elif given.get("precision") == "fp16" and base.precision != "fp16":
        changes["loss_scale"] = base.loss_scale or "dynamic"

    # Defaults are saved like the rest, so that a longer run leaves the change step where it was.
    steps = None if changes.get("epochs", base.epochs) else params["steps"]
    changes.update(sync=sync, sync_params={**syncing.defaults(sync, steps), **sync_params})
    if grace["compressor"] == registry.AUTO and sync != "sgd":
        raise UsageError(f"--compressor auto is for --sync sgd. For {sync}, name a compressor.")
    syncing.rule_in({"sync": sync, **changes["sync_params"]}, grace_from_params(grace))
    return dataclasses.replace(
        base, model=model, preset=preset, params=params, grace=grace, **changes
    )


def with_choice(settings: Settings, choice: Choice) -> Settings:
    """Puts what `--compressor auto` has chosen in its place."""
    dense = {key: value for key, value in settings.grace.items() if key not in _PARTS}
    grace = registry.complete({**dense, **choice.params})
    return dataclasses.replace(settings, grace=grace, auto_reason=choice.reason)


def is_same_data(fingerprint: str, other: str) -> bool:
    """An older model directory has stored only the first of a fingerprint's digests."""
    return all(one == two for one, two in zip(fingerprint.split("+"), other.split("+")))


def differences(saved: Settings, wanted: Settings) -> List[str]:
    """What makes `wanted` another job, in words."""
    before, after = saved.flat(), wanted.flat()
    is_same = is_same_data(before.pop("data_fingerprint"), wanted.data_fingerprint)
    return ["other data"] * (not is_same) + [
        f"{key}={before[key]} (not {after[key]})"
        for key in before
        if key in after and before[key] != after[key] and not key.startswith(_MAY_CHANGE)
    ]


def refuse_contradictions(saved: Settings, wanted: Settings, model_dir: Path) -> None:
    found = differences(saved, wanted)
    if found:
        raise UsageError(
            f"{model_dir} holds a job that was trained with {', '.join(found)}. Choose another "
            f"--model-dir; `--init-from {as_argument(model_dir)}` starts it from these weights."
        )


def _preset(model: str, preset: str) -> Params:
    presets = task_class(model).presets()
    if preset not in presets:
        raise UsageError(f"{model} has no preset {preset!r}. Choose from {', '.join(presets)}.")
    return presets[preset]


def _choose_parts(given: Request, saved: Mapping[str, Any]) -> Dict[str, Any]:
    keeps_compressor = given.get("compressor", saved.get("compressor")) == saved.get("compressor")
    chosen = {part: given[part] for part in _PARTS if part in given}
    grace = registry.complete({**saved, **chosen} if keeps_compressor else chosen)
    if "ratio" in given and "compress_ratio" in grace:
        grace["compress_ratio"] = given["ratio"]
    elif "ratio" in given:
        message = f"--ratio has no effect with compressor {grace['compressor']}."
        warnings.warn(message, GradwireWarning, stacklevel=2)
    return grace


def parse_value(key: str, text: str, kind: type) -> Any:
    try:
        if kind is bool and text.lower() in _TRUTHS:
            return _TRUTHS[text.lower()]
        if kind is bool:
            return float(text)  # Some switches also take an amount; the others refuse one.
        return kind(text)
    except ValueError:
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise UsageError(f"--set {key}={text}: the value must be {wanted}.") from None


def _unknown_parameter(key: str, known: Any) -> UsageError:
    owners = [sync for sync, parameters in syncing.PARAMETERS.items() if key in parameters]
    if owners:
        return UsageError(f"--set {key} goes with --sync {' or '.join(owners)}.")
    close = difflib.get_close_matches(key, known, 1)
    hint = f" Did you mean {close[0]}?" if close else ""
    return UsageError(
        f"--set {key}: this job has no such parameter.{hint} It has {', '.join(sorted(known))}."
    )
