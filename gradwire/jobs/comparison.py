"""What the rows of a comparison share. Its folder remembers that, so that the rows stay fair.

The command line reads it too, without any stack.
"""

import contextlib
import csv
import dataclasses
from pathlib import Path
from typing import Any, Container, Dict, List, NamedTuple, Optional, Sequence

from gradwire.compression.catalog import NAMES, describe_names
from gradwire.errors import UsageError
from gradwire.estimators.catalog import DEFAULT_MODEL, TASKS
from gradwire.files import parsing, read_stored, write_stored
from gradwire.jobs import stored
from gradwire.jobs.request import DEFINING, JobFlags, filled, spelling
from gradwire.user_code import Reference, identity, is_reference

MOST_ROWS = 32

# The data may move, and the rows' own settings say whether it is still the same.
_FIXED = tuple(flag for flag in DEFINING if flag not in ("compressor", "set", "data_path"))
_DEFAULTS = {"model": DEFAULT_MODEL, "seed": 0}


class Row(NamedTuple):
    compressor: str
    ratio: Optional[float] = None

    @classmethod
    def parse(cls, text: str) -> "Row":
        """Reads `topk`, `topk@0.001` or `file.py:Class@0.001`. Runs nothing."""
        name, at, ratio = text.rpartition("@")
        if not at or ":" in ratio:
            name, at = text, ""
        if not is_reference(name) and name.lower() not in NAMES:
            raise UsageError(f"{name!r} is unknown.{describe_names(name.lower())}")
        with contextlib.suppress(ValueError):
            if not at or 0 < float(ratio) <= 1:
                return cls(
                    name if is_reference(name) else name.lower(), float(ratio) if at else None
                )
        raise UsageError(f"In {text!r}, the ratio must be above 0 and at most 1.")

    def __str__(self) -> str:
        return self.compressor + (f"@{self.ratio:g}" if self.ratio else "")

    @property
    def name(self) -> str:
        """In the table, and of its folder."""
        return str(self._replace(compressor=Reference.parse(self.compressor).title))

    def refuse_unused_ratio(self, parameters: Container[str]) -> None:
        """`parameters` are those of its compressor."""
        if self.ratio and "compress_ratio" not in parameters:
            title = Reference.parse(self.compressor).title
            raise UsageError(f"--compressors {self.name}: {title} takes no ratio.")


class Comparison(NamedTuple):
    flags: JobFlags
    rows: List[Row]
    cluster: str
    """The ranks and hosts, in words."""
    has_trained: bool = False
    """Until a row has a checkpoint, the flags are only defaults."""

    @staticmethod
    def load(out: Path, flags: JobFlags) -> Optional["Comparison"]:
        """None also for one that has trained nothing, and was meant for another model."""
        path = out / stored.COMPARISON
        fields = read_stored(path, stored.COMPARISON_VERSION)
        if fields is None:
            return None
        with parsing(path):
            saved = filled(
                JobFlags, fields["flags"], set=dict(fields["flags"]["set"]), code=(), set_by={}
            )
            names = fields["compressors"] if "compressors" in fields else _names_in_table(out)
            found = Comparison(
                saved, _rows(names), fields["cluster"], any(out.glob("*/checkpoint"))
            )
            model = saved.model or DEFAULT_MODEL
            if flags.model and identity(flags.model, TASKS) == identity(model, TASKS):
                return found._replace(flags=dataclasses.replace(saved, model=flags.model))
        return found if found.has_trained or flags.model is None else None

    def save(self, out: Path) -> None:
        flags = dict(vars(self.flags))
        del flags["code"], flags["set_by"]
        fields = {"cluster": self.cluster, "flags": flags, "compressors": list(map(str, self.rows))}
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
        found = [f"on {self.cluster}, not {wanted.cluster}"] * (self.cluster != wanted.cluster)
        before, given = {**_DEFAULTS, **self.flags.given()}, wanted.flags.given()
        for flag in _FIXED:
            if flag in given and given[flag] != before.get(flag):
                found.append(_describe(spelling(flag), " ", before.get(flag)))
        for key, value in wanted.flags.set.items():
            if key != "steps" and value != self.flags.set.get(key):
                found.append(_describe(f"--set {key}", "=", self.flags.set.get(key)))
        return found


def _names_in_table(out: Path) -> List[str]:
    """For a compare.json without its rows. `auto` is followed there by what it chose."""
    names = []
    with contextlib.suppress(FileNotFoundError), (out / "compare.csv").open(
        errors="replace"
    ) as file:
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
