"""A job's settings: from its flags, its preset, and what its model directory remembers."""

import dataclasses
import os
from pathlib import Path
from typing import Any, Collection, Dict, List, Mapping, Optional, Sequence, Tuple, Type

from gradwire.cc_ops.kernel_choice import STOCK, Kernels
from gradwire.compression import Compressor, grace_from_params, registry
from gradwire.compression.catalog import AUTO, NAMES, PARTS, RESUMABLE_SETTINGS
from gradwire.compression.planning.choosing import Recommendation
from gradwire.errors import DataError, UsageError, warn
from gradwire.estimators import catalog
from gradwire.files import as_argument, parsing, write_stored
from gradwire.jobs import stored
from gradwire.jobs.misspellings import require_preset, unknown_parameter
from gradwire.jobs.request import JobFlags
from gradwire.jobs.settings import FLAGS, JobSettings
from gradwire.training import sync
from gradwire.training.params import (
    SYNC_PARAMS,
    Params,
    defaults_in,
    parse_value,
    settings_in,
    storable,
)
from gradwire.training.task import Task
from gradwire.user_code import Reference, identity, is_reference

_UNSTORED = ("code", "directory")
_PLAIN_FLAGS = [field.name for field in dataclasses.fields(JobSettings)]

# With the task's own that say so. Any other change would leave a checkpoint meaning something else.
_RESUMABLE = {
    "ranks",
    *(name for name, flag in FLAGS.items() if flag.resumable),
    *(name for rule in SYNC_PARAMS.values() for name in rule if rule[name].resumable),
    *RESUMABLE_SETTINGS,
}

# `PARAMS` may give the defaults of these two flags.
_FLAGS_IN_PARAMS = {"seed": "seed", "data": "data_path"}


@dataclasses.dataclass(frozen=True)
class JobSpec(JobSettings):
    """What settings.json holds: the settings, three groups of parameters, and facts of the run."""

    params: Params = dataclasses.field(default_factory=dict)
    """The model's."""
    grace: Dict[str, Any] = dataclasses.field(default_factory=dict)
    """The compression's, as `grace_from_params` takes them."""
    sync_params: Dict[str, Any] = dataclasses.field(default_factory=dict)

    ranks: Optional[int] = None
    """How many ranks computed in the latest run."""
    data_fingerprint: str = ""
    derived_params: Params = dataclasses.field(default_factory=dict)
    defaults: Params = dataclasses.field(default_factory=dict)
    """The defaults that a user's `PARAMS` had at the last run, so that an edit is noticed."""
    auto_reason: str = ""
    """Why `--compressor auto` chose `grace`, if it did."""
    prefers_own_grace: bool = False
    """Whether no flag has named a compressor for a user's model, whose own `grace=` then holds."""
    chosen: Dict[str, str] = dataclasses.field(default_factory=dict)
    """The `params` that `--preset auto` took from the data, each with its reason."""

    code: Sequence[str] = dataclasses.field(default=(), compare=False)
    """`JobFlags.code`, which is never stored."""
    directory: Optional[Path] = dataclasses.field(default=None, compare=False)
    """The model directory, which is never stored either."""

    @classmethod
    def load(cls, model_dir: Path, flags: Optional[JobFlags] = None) -> "JobSpec":
        """Runs no code. Where `flags` name the same code, it may have been moved."""
        path, flags = model_dir / stored.SETTINGS, flags or JobFlags()
        fields = stored.read_settings(path)
        if fields is None:
            raise DataError(f"{model_dir} is not a model directory: it has no {stored.SETTINGS}.")
        with parsing(path):
            saved = cls(**{"kernels": STOCK, **fields, "code": flags.code, "directory": model_dir})
            model = _moved(saved.model, flags.model, catalog.TASKS)
            compressor = _moved(saved.grace["compressor"], flags.compressor, NAMES)
            grace = {**saved.grace, "compressor": compressor}
            return dataclasses.replace(saved, model=model, params={**saved.params}, grace=grace)

    def save(self, model_dir: Path) -> None:
        fields = {name: value for name, value in vars(self).items() if name not in _UNSTORED}
        write_stored(model_dir / stored.SETTINGS, stored.SETTINGS_VERSION, fields)

    @property
    def title(self) -> str:
        return catalog.title(self.model)

    @property
    def task_class(self) -> Type[Task]:
        if self.model not in catalog.TASKS:
            self._require_named("--model", self.model)
        return catalog.task_class(self.model)

    def task(self, trains: bool = True) -> Task:
        """Builds the task, which checks its parameters. Only training loads a user's compressor."""
        params = defaults_in(self.task_class.PARAMS)
        plain = storable(params)
        for name, value in self.params.items():  # JSON has made lists of tuples.
            if name not in plain or value != plain[name] or type(value) is not type(plain[name]):
                is_tuple = isinstance(params.get(name), tuple) and isinstance(value, list)
                params[name] = tuple(value) if is_tuple else value
        params.update(self.derived_params, data=self.data_path, seed=self.seed)
        params.update(self.sync_params, sync=self.sync)
        # bfloat16 is inside the kernels, and the graph's types stay float32.
        precision = "fp32" if self.precision == "bf16" else self.precision
        params.update(precision=precision, loss_scale=self.loss_scale)
        grace = self.grace_params() if trains or self._may_load_compressor() else {}
        task = self.task_class({**params, "grace": {**grace, "compress_seed": self.seed}})
        task.model_dir, task.accumulate = self.directory, self.accumulate
        task.prefers_own_grace = self.prefers_own_grace
        return task

    def chosen_kernels(self, trains: bool = True) -> Kernels:
        """Only training rounds to bfloat16, so that an export scores the same."""
        precision = "bf16" if trains and self.precision == "bf16" else "fp32"
        return Kernels(self.kernels, precision, is_built_in=self.model in catalog.TASKS)

    def require(self, purpose: str, *methods: str) -> None:
        missing = [method for method in methods if not self.task_class.defines(method)]
        if missing:
            raise UsageError(
                f"{purpose} needs a Task with the method {' and the method '.join(missing)}, which "
                f"{self.title} lacks. See docs/tasks.md."
            )

    def grace_params(self) -> Dict[str, Any]:
        """For `grace_from_params`, with a user's compressor as its class."""
        name = self.grace.get("compressor") or "none"
        if not is_reference(name):
            return dict(self.grace)
        self._require_named("--compressor", name)
        return {**self.grace, "compressor": Reference.parse(name).load_class(Compressor)}

    def describe_compression(self) -> str:
        name, ratio = self.grace["compressor"], self.grace.get("compress_ratio")
        at = f" at {ratio:g}" if isinstance(ratio, (int, float)) else ""
        return "no compression" if name == "none" else f"{Reference.parse(name).title}{at}"

    def flat(self) -> Dict[str, Any]:
        """Each setting by name. One of the task's that shares a name is `params.<name>`."""
        flat = {name: getattr(self, name) for name in [*_PLAIN_FLAGS, "ranks", "data_fingerprint"]}
        flat.update({**self.grace, **self.sync_params})
        own = {**self.params, **self.derived_params}
        return {**flat, **{f"params.{key}" if key in flat else key: own[key] for key in own}}

    def with_choice(self, choice: Recommendation) -> "JobSpec":
        """Puts what `--compressor auto` has chosen in its place."""
        dense = {key: value for key, value in self.grace.items() if key not in PARTS}
        grace = registry.complete({**dense, **choice.params})
        return dataclasses.replace(self, grace=grace, auto_reason=choice.reason)

    def as_recipe(self, flags: JobFlags) -> Optional["JobSpec"]:
        """These settings as the defaults of a new job, without what followed from the data."""
        if flags.model not in (None, self.model):
            return None
        reason = "" if flags.compressor else self.auto_reason
        return dataclasses.replace(self, data_fingerprint="", derived_params={}, auto_reason=reason)

    def following_edits(self) -> "JobSpec":
        """A default that was edited in the user's file counts as set, unless a flag had set it."""
        if not self.defaults or self.model not in self.code:
            return self
        now = preset_values(self)
        params = {name: value for name, value in self.params.items() if name in now}
        params.update({key: now[key] for key in params if params[key] == self.defaults.get(key)})
        return dataclasses.replace(self, params=params, defaults=now)

    def _may_load_compressor(self) -> bool:
        name = self.grace.get("compressor") or "none"
        return not is_reference(name) or name in self.code

    def _require_named(self, flag: str, reference: str) -> None:
        if reference not in self.code:
            raise UsageError(
                f"The job's settings name the code {reference}, and only code that the command "
                f"line names is run. If you trust it, add {flag} {as_argument(reference)}."
            )


def resolve(flags: JobFlags, saved: Optional[JobSpec] = None) -> JobSpec:
    """The flags win over what was saved, and that over the preset."""
    model = flags.model or (saved.model if saved else catalog.DEFAULT_MODEL)
    code = [*flags.code, *(saved.code if saved else ())]
    spec = dataclasses.replace(saved or JobSpec(model), model=model, code=code)
    is_open = saved.prefers_own_grace if saved else model not in catalog.TASKS
    spec = dataclasses.replace(spec, prefers_own_grace=is_open and flags.compressor is None)
    spec = _with_preset(spec, flags, saved)
    spec = _with_exchange(spec, flags)
    spec = _with_assignments(spec, flags)
    spec = _with_plain_flags(spec, flags)

    # Defaults are saved like the rest, so that a longer run leaves the change step where it was.
    sync_defaults = sync.defaults(spec.sync, None if spec.epochs else spec.params["steps"])
    spec = dataclasses.replace(spec, sync_params={**sync_defaults, **spec.sync_params})
    if spec.grace["compressor"] == AUTO and spec.sync not in ("sgd", "updates"):
        raise UsageError(
            f"--compressor auto is for --sync sgd or updates. For {spec.sync}, name a compressor."
        )
    if spec._may_load_compressor():
        grace = grace_from_params({} if spec.grace["compressor"] == AUTO else spec.grace_params())
        sync.rule_in({"sync": spec.sync, **spec.sync_params}, grace)
    return spec


def is_same_data(fingerprint: str, other: str) -> bool:
    """An older model directory has stored only the first of a fingerprint's digests."""
    return all(one == two for one, two in zip(fingerprint.split("+"), other.split("+")))


def changes(saved: JobSpec, wanted: JobSpec) -> Dict[str, Tuple[Any, Any]]:
    """Each setting that both have and that differs, with its two values."""
    before, after = saved.flat(), wanted.flat()
    if is_same_data(saved.data_fingerprint, wanted.data_fingerprint):
        del before["data_fingerprint"]
    return {key: (old, after[key]) for key, old in before.items() if after.get(key, old) != old}


def differences(saved: JobSpec, wanted: JobSpec, for_scores: bool = False) -> List[str]:
    """Describes the changes that forbid a resume, or `for_scores` that also alter scores."""
    found = changes(saved, wanted)
    settings = settings_in(wanted.task_class.PARAMS)
    own = {name for name, setting in settings.items() if setting.resumable}
    own -= {name for name in own if for_scores and settings[name].of_scores}
    free = {*_RESUMABLE, *own, *(f"params.{name}" for name in own)}
    free -= {name for name in settings if name not in own and f"params.{name}" not in wanted.flat()}
    words = ["other data"] if found.pop("data_fingerprint", None) else []
    words += [f"{key}={old} (not {new})" for key, (old, new) in found.items() if key not in free]
    return words


def refuse_contradictions(saved: JobSpec, wanted: JobSpec, model_dir: Path) -> None:
    found = differences(saved, wanted)
    if found:
        raise UsageError(
            f"{model_dir} holds a job that was trained with {', '.join(found)}. Choose another "
            f"--model-dir; `--init-from {as_argument(model_dir)}` starts it from these weights."
        )


def _moved(saved: str, given: Optional[str], built_in: Collection[str]) -> str:
    return given if given and identity(given, built_in) == identity(saved, built_in) else saved


def preset_values(spec: JobSpec) -> Params:
    task = spec.task_class
    require_preset(spec.title, spec.preset, task.PRESETS)
    values = {**defaults_in(task.PARAMS), **task.PRESETS.get(spec.preset, {})}
    return storable({key: values[key] for key in values if key not in _FLAGS_IN_PARAMS})


def _with_preset(spec: JobSpec, flags: JobFlags, saved: Optional[JobSpec]) -> JobSpec:
    spec = dataclasses.replace(spec, preset=flags.preset or spec.preset)
    values = preset_values(spec)
    if saved and (spec.model, spec.preset) == (saved.model, saved.preset):
        # A parameter that was added since has its preset's value.
        return dataclasses.replace(spec, params={**values, **saved.params})
    declared = defaults_in(spec.task_class.PARAMS) if saved is None else {}
    own = {flag: declared[key] for key, flag in _FLAGS_IN_PARAMS.items() if declared.get(key)}
    if "data_path" in own:
        path = os.fspath(own["data_path"])
        own["data_path"] = os.path.realpath(path) if os.path.exists(path) else path
    defaults = {} if spec.model in catalog.TASKS else values
    return dataclasses.replace(spec, params=values, defaults=defaults, chosen={}, **own)


def _with_exchange(spec: JobSpec, flags: JobFlags) -> JobSpec:
    if flags.sync not in (None, spec.sync):
        spec = dataclasses.replace(spec, sync=flags.sync, sync_params={})
    if flags.compressor == AUTO and spec.auto_reason:
        _with_exchange(dataclasses.replace(spec, auto_reason=""), flags)  # Refuses, and warns.
        # It has chosen, and an exact resume needs the same choice.
        flags = dataclasses.replace(flags, compressor=None, ratio=None)
    kept = spec.grace if flags.compressor in (None, spec.grace.get("compressor")) else {}
    parts = {part: value for part, value in flags.given().items() if part in PARTS}
    spec = dataclasses.replace(spec, grace={**kept, **parts})
    grace = dict(spec.grace)
    if spec._may_load_compressor():
        grace = registry.complete(spec.grace_params())
        if isinstance(grace["compressor"], type):
            grace = {**storable(grace), "compressor": spec.grace["compressor"]}
    if flags.ratio is not None and "compress_ratio" in grace:
        grace["compress_ratio"] = flags.ratio
    elif flags.ratio is not None:
        warn(f"--ratio has no effect with compressor {grace['compressor']}.")
    return dataclasses.replace(spec, grace=grace)


def settable(spec: JobSpec) -> Dict[str, Mapping[str, Any]]:
    """For each field that `--set` reaches, its keys with a value of their type."""
    return {
        "params": preset_values(spec),
        "sync_params": sync.defaults(spec.sync),
        "grace": {key: value for key, value in spec.grace.items() if key not in PARTS},
    }


def _with_assignments(spec: JobSpec, flags: JobFlags) -> JobSpec:
    known = settable(spec)
    groups = {field: dict(getattr(spec, field)) for field in known}
    given = flags.given()
    groups["params"].update({key: given[key] for key in ("steps", "batch_size") if key in given})
    # The command line has turned `-` into `_`.
    homes = {
        key.replace("-", "_"): (field, key) for field in reversed([*known]) for key in known[field]
    }
    for typed, text in flags.set.items():
        try:
            if typed not in homes:
                raise unknown_parameter(typed, homes)
            field, key = homes[typed]
            groups[field][key] = parse_value(key, text, known[field][key])
        except UsageError as error:
            if typed not in flags.set_by:
                raise
            spec.grace_params()  # The key may be one of a compressor that has not been named.
            raise UsageError(str(error).replace("--set", f"{flags.set_by[typed]},", 1)) from None
    return dataclasses.replace(spec, **groups)


def _with_plain_flags(spec: JobSpec, flags: JobFlags) -> JobSpec:
    values = {name: value for name, value in flags.given().items() if name in _PLAIN_FLAGS}
    values.pop("preset", None)  # `_with_preset` has settled it.
    if flags.steps is not None or "steps" in flags.set:
        values["epochs"] = None
    if flags.checkpoint_every:
        values["evaluations"] = None
    if flags.patience is not None:
        values["patience"] = flags.patience or None
    if flags.init_from:
        values["init_from"] = os.path.abspath(os.path.expanduser(flags.init_from))
    if flags.loss_scale is not None:
        values["loss_scale"] = None if flags.loss_scale == "none" else flags.loss_scale
    elif flags.precision == "fp16" and spec.precision != "fp16":
        values["loss_scale"] = spec.loss_scale or "dynamic"
    elif flags.precision == "bf16" and spec.precision == "fp16":
        values["loss_scale"] = None
    return dataclasses.replace(spec, **values)
