"""What the rows of a comparison share. Its folder remembers that, so that the rows stay fair.

The command line reads it too, without any stack.
"""

import contextlib
import csv
import dataclasses
import re
from pathlib import Path
from typing import Any, Container, Dict, List, NamedTuple, Optional, Sequence, Tuple

from gradwire.errors import UsageError
from gradwire.estimators.catalog import DEFAULT_MODEL, TASKS
from gradwire.files import parsing, read_stored, write_stored
from gradwire.jobs import stored, values
from gradwire.jobs.request import DEFINING, JobFlags, filled
from gradwire.jobs.settings import FLAGS, JobSettings, spelling
from gradwire.user_code import Reference, identity, is_reference

MOST_ROWS, MOST_SEEDS = 32, 20

_RECIPE = 2
"""Counts the changes of the models' defaults, on which rows rely where no flag is given."""

# Not one within the path of a user's compressor.
_AT = re.compile(r"@(?![^=]*\.py:)")


# The data may move, and the rows' own settings say whether it is still the same.
_FIXED = tuple(flag for flag in DEFINING if flag not in ("compressor", "set", "data_path"))
_DEFAULTS = {"model": DEFAULT_MODEL, "seed": JobSettings.seed, "kernels": JobSettings.kernels}


class Row(NamedTuple):
    compressor: str
    ratio: Optional[float] = None
    settings: Tuple[Tuple[str, str], ...] = ()
    """Flags and parameters by name, with the values in which it differs from the other rows."""

    @classmethod
    def parse(cls, text: str) -> "Row":
        """Reads `topk`, `topk@0.001@sync=updates` or `file.py:Class@0.001`. Runs nothing."""
        name, *parts = _AT.split(text)
        name = name if is_reference(name) else values.compressor(name)
        settings = {}
        for key, equals, value in (part.partition("=") for part in parts):
            key, value = (key.strip().replace("-", "_"), value) if equals else ("ratio", key)
            settings[key] = value.strip()
        ratio = None
        if "ratio" in settings:
            with contextlib.suppress(ValueError):
                ratio = float(settings.pop("ratio"))
            if not 0 < (ratio or 0) <= 1:
                raise UsageError(f"In {text!r}, the ratio must be above 0 and at most 1.")
        row = cls(name, ratio, tuple(sorted(settings.items())))
        row.applied_to(JobFlags())
        return row

    def __str__(self) -> str:
        ratio = [f"{self.ratio:g}"] if self.ratio else []
        return "@".join([self.compressor, *ratio, *map("=".join, self.settings)])

    @property
    def name(self) -> str:
        """In the table, and of its folder."""
        name = str(self._replace(compressor=Reference.parse(self.compressor).title))
        return name.replace("/", "_")

    def applied_to(self, shared: JobFlags) -> JobFlags:
        """With its compressor and its settings. The ratio is for the caller to give."""
        flags: Dict[str, Any] = {"compressor": self.compressor, "set": dict(shared.set)}
        for key, value in self.settings:
            if key in ("model", "data", "compressor"):
                raise UsageError(f"In {self}: the rows of a comparison cannot differ in {key}.")
            if key in FLAGS and FLAGS[key].per_row:
                flags[key] = self._flag_value(key, value)
            else:
                flags["set"][key] = value
        if "steps" in flags or "epochs" in flags:
            flags = {"steps": None, "epochs": None, **flags}
            flags["set"].pop("steps", None)
        return dataclasses.replace(shared, **flags)

    def _flag_value(self, key: str, text: str) -> Any:
        flag, text = FLAGS[key], text.lower() if key == "preset" else text
        try:
            return (values.name_among(flag.choices) if flag.choices else flag.parse)(text)
        except UsageError as error:
            raise UsageError(f"In {self}: for {key}, {str(error).rstrip('.')}.") from None

    def from_seed(self, seed: int) -> "Row":
        return self._replace(
            settings=tuple(sorted({"seed": str(seed), **dict(self.settings)}.items()))
        )

    def refuse_unused_ratio(self, parameters: Container[str]) -> None:
        """`parameters` are those of its compressor."""
        if self.ratio and "compress_ratio" not in parameters:
            title = Reference.parse(self.compressor).title
            raise UsageError(f"--compressors {self.name}: {title} takes no ratio.")


def runs_of(rows: Sequence[Row], seeds: Sequence[int], usual_seed: int) -> List[Row]:
    """All rows from one seed, and then from the next. That of `--seed` is not in their names."""
    seeded = [row for row in rows if "seed" in dict(row.settings)]
    if seeded and len(seeds) > 1:
        raise UsageError(
            f"{seeded[0].name} has a seed of its own, so --seeds would repeat one run. Leave one "
            "of them out, and choose another --model-dir if this one has that row."
        )
    return [
        row if seed == usual_seed else row.from_seed(seed)
        for seed in seeds or [usual_seed]
        for row in rows
    ]


class Comparison(NamedTuple):
    flags: JobFlags
    rows: List[Row]
    cluster: str
    """The ranks and hosts, in words."""
    has_trained: bool = False
    """Until a row has a checkpoint, the flags are only defaults."""
    seeds: Sequence[int] = ()

    @staticmethod
    def load(out: Path, flags: JobFlags) -> Optional["Comparison"]:
        """None also for one that has trained nothing, and was meant for another model."""
        path = out / stored.COMPARISON
        fields = read_stored(path, stored.COMPARISON_VERSION)
        if fields is None:
            return None
        with parsing(path):
            given = {"kernels": "stock", **fields["flags"]}
            saved = filled(JobFlags, given, set=dict(given["set"]), code=(), set_by={})
            names = fields["compressors"] if "compressors" in fields else _names_in_table(out)
            rows, has_trained = _rows(names), any(out.glob("*/checkpoint"))
            seeds = tuple(map(int, fields.get("seeds", ())))
            model = saved.model or DEFAULT_MODEL
            if "recipe" not in fields and model == "unet" and has_trained:
                saved = _with_first_recipe(saved, rows)
            found = Comparison(saved, rows, fields["cluster"], has_trained, seeds)
            if flags.model and identity(flags.model, TASKS) == identity(model, TASKS):
                return found._replace(flags=dataclasses.replace(saved, model=flags.model))
        return found if has_trained or flags.model is None else None

    def save(self, out: Path) -> None:
        flags = dict(vars(self.flags))
        del flags["code"], flags["set_by"]
        fields = {
            "cluster": self.cluster,
            "flags": flags,
            "compressors": list(map(str, self.rows)),
            "seeds": self.seeds,
            "recipe": _RECIPE,
        }
        write_stored(out / stored.COMPARISON, stored.COMPARISON_VERSION, fields)

    def continued_by(self, wanted: "Comparison", out: Path) -> "Comparison":
        """Fills in the flags that were left out, and refuses those that would make another job."""
        differences = self._differences(wanted)
        if differences and self.has_trained:
            raise UsageError(
                f"The comparison in {out} was run {', and '.join(differences)}. For another job, "
                "choose another --model-dir."
            )
        kept: Dict[str, Any] = self.flags.given()
        assignments, given = dict(self.flags.set), wanted.flags.given()
        if {"steps", "epochs"} & set(given) or "steps" in wanted.flags.set:
            kept.update(steps=None, epochs=None)
            assignments.pop("steps", None)
        flags = filled(JobFlags, {**kept, **given}, set={**assignments, **wanted.flags.set})
        rows = list({row.name: row for row in [*self.rows, *wanted.rows]}.values())
        if len(rows) > MOST_ROWS:
            raise UsageError(
                f"A comparison has up to {MOST_ROWS} rows, and this one would have {len(rows)}. "
                "Choose another --model-dir."
            )
        return wanted._replace(flags=flags, rows=rows if self.has_trained else wanted.rows or rows)

    def _differences(self, wanted: "Comparison") -> List[str]:
        found = []
        if self.cluster != wanted.cluster:
            found.append(f"on {self.cluster}, not {wanted.cluster}")
        before, given = {**_DEFAULTS, **self.flags.given()}, wanted.flags.given()
        for flag in _FIXED:
            if flag in given and given[flag] != before.get(flag):
                found.append(_describe(spelling(flag), " ", before.get(flag)))
        for key, value in wanted.flags.set.items():
            if key != "steps" and value != self.flags.set.get(key):
                found.append(_describe(f"--set {key}", "=", self.flags.set.get(key)))
        return found


def _with_first_recipe(flags: JobFlags, rows: Sequence[Row]) -> JobFlags:
    """Spells out the defaults that its rows had, so that new rows get them too."""
    if flags.preset not in (None, "default") or any("preset" in dict(row.settings) for row in rows):
        return flags
    recipe = {key: str(value) for key, value in stored.FIRST_UNET_RECIPE.items()}
    has_length = flags.steps is not None or flags.epochs or "steps" in flags.set
    steps = flags.steps if has_length else stored.FIRST_UNET_STEPS
    return dataclasses.replace(flags, steps=steps, set={**recipe, **flags.set})


def _names_in_table(out: Path) -> List[str]:
    """For a compare.json without its rows. `auto` is followed there by what it chose."""
    table, names = out / "compare.csv", []
    with contextlib.suppress(FileNotFoundError), table.open(errors="replace") as file:
        names = [row[0].partition(":")[0] for row in csv.reader(file) if row]
    return names + sorted(path.parent.name for path in out.glob("*/checkpoint"))


def _rows(names: Sequence[str]) -> List[Row]:
    rows = []
    for name in dict.fromkeys(names):
        with contextlib.suppress(UsageError):  # Such as the table's header.
            rows.append(Row.parse(name))
    return rows


def _describe(flag: str, joint: str, value: object) -> str:
    return f"without {flag}" if value is None else f"with {flag}{joint}{value}"
