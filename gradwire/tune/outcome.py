"""The tuner's findings, as a choice, a table and a chart."""

import statistics
from pathlib import Path
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple, Union

from gradwire.pipelines.layout import Split
from gradwire.report.layout import definitions, section, text, write_page
from gradwire.report.numbers import format_number
from gradwire.tune.costs import Measurements, cores_to_load

# Short runs cannot tell closer rates apart, so the simpler split keeps its place.
_WORTHWHILE_GAIN = 1.04
_SURPRISING_GAIN = 1.15
_SHOWN = 16
_BAR_COLUMNS = 20


class Candidate(NamedTuple):
    """Rates are the examples per second that all compute ranks together train on."""

    split: Split
    predicted: float
    limit: str
    runs: Tuple[float, ...] = ()

    @property
    def measured(self) -> Optional[float]:
        return statistics.median(self.runs) if self.runs else None

    def beats(self, other: "Candidate") -> bool:
        """Prediction and measurement can each err, so a gain needs the support of both."""
        predicted, measured = self.predicted / other.predicted, self.rate / other.rate
        if bool(self.runs) != bool(other.runs) or measured <= _WORTHWHILE_GAIN:
            return False
        is_steady = all(mine > theirs for mine, theirs in zip(self.runs, other.runs))
        return predicted > _WORTHWHILE_GAIN or (is_steady and measured > _SURPRISING_GAIN)

    @property
    def rate(self) -> float:
        return self.predicted if self.measured is None else self.measured


class Tuning:
    """What `tune` has found.

    Attributes:
        arguments: the keywords that give a `Pipeline` the best split.
        flags: the same for the command line, with `--np`.
    """

    def __init__(
        self,
        candidates: Sequence[Candidate],
        costs: Measurements,
        is_plan: bool,
        link_megabits: Optional[float],
    ) -> None:
        self._costs, self._is_plan, self._link_megabits = costs, is_plan, link_megabits
        self._candidates = sorted(candidates, key=lambda one: (one.measured is None, -one.rate))
        self._simplest = simplest = candidates[0]
        self._best = next((one for one in self._candidates if one.beats(simplest)), simplest)
        split = self._best.split
        self.flags = split.flags()
        self.arguments: Dict[str, Any] = {
            "arch": split.arrangement,
            "num_pre": split.preprocessors,
            "also_compute": split.also_compute,
            "delivery": split.delivery,
        }

    def table(self) -> str:
        """The measurements, and the best splits with a bar each."""
        facts = self._facts()
        lines = [f"{name:<15}{value}" for name, value in facts.items()]
        shown = self._shown()
        width = max(len(one.split.describe()) for one in shown)
        top = max(one.rate for one in shown)
        lines += ["", f"  {'Examples per second':<{width}}  predicted   measured  limited by"]
        for one in shown:
            measured = "-" if one.measured is None else _rate(one.measured)
            bar = ("." if one.measured is None else "#") * round(_BAR_COLUMNS * one.rate / top)
            lines.append(
                f"{'*' if one is self._best else ' '} {one.split.describe():<{width}}  "
                f"{_rate(one.predicted):>9}  {measured:>9}  {one.limit:<13}  {bar}"
            )
        return "\n".join([*lines, "", *self._notes()])

    def write_chart(self, path: Union[str, Path], command: Optional[str] = None) -> None:
        """Writes the table's content as a page of HTML."""
        shown = self._shown()
        top = max(max(one.predicted, one.measured or 0) for one in shown)
        rows = "".join(_bars(one, top, one is self._best) for one in shown)
        body = [
            section("Examples per second", "stack", f'<div class="card bars">{rows}</div>'),
            section("Measured", "stack", definitions(self._facts().items(), "pairs single card")),
        ]
        ranks = self._best.split.ranks
        title = f"{'Prediction' if self._is_plan else 'Splits'} for {ranks} ranks"
        notes = [*self._notes(), *([f"Use: {command}"] if command else [])]
        write_page(Path(path), title, notes, body)

    def as_dict(self) -> Dict[str, Any]:
        """Every split's figures, in JSON's types."""
        return {
            "is_prediction": self._is_plan,
            "best": self._best.split._asdict(),
            "measurements": self._facts(),
            "splits": [
                {**one._asdict(), "split": one.split._asdict(), "measured": one.measured}
                for one in self._candidates
            ],
        }

    def _shown(self) -> List[Candidate]:
        shown = self._candidates[:_SHOWN]
        return shown if self._simplest in shown else [*shown, self._simplest]

    def _notes(self) -> List[str]:
        best, simplest = self._best, self._simplest
        notes = [f"Best: {best.split.describe()}."]
        if best is not simplest:
            gain = f"{best.rate / simplest.rate:.2f}x {simplest.split.describe()}"
            notes = [f"Best: {best.split.describe()}, {gain}."]
        elif best is not self._candidates[0]:
            notes[0] += " No other split is clearly faster."
        if self._is_plan:
            link = self._link_megabits and f"{self._link_megabits:,g} Mb/s"
            notes.append(
                f"This is a prediction: {best.split.ranks} ranks were not run. It assumes hosts "
                f"like the first, each with a link of {link or 'the measured rate'}."
            )
        hidden = len(self._candidates) - len(self._shown())
        if hidden:
            notes.append(f"{hidden} slower split(s) are not shown.")
        return notes

    def _facts(self) -> Dict[str, str]:
        costs, link = self._costs, self._costs.link
        reading = statistics.mean(rank.reading for rank in costs.ranks)
        loading = statistics.mean(rank.loading for rank in costs.ranks)
        steps = sorted(costs.compute.step_seconds.items())
        facts = {
            "Ranks": f"{len(costs.ranks)}, on {sum(costs.host_cores)} core(s) of "
            f"{len(costs.host_cores)} host(s)",
            "Reading": f"{_ms(reading)} an example",
            "Preprocessing": f"{_ms(max(0.0, loading - reading))} an example",
            "Compute": f"a step of {costs.batch_size} takes "
            + ", ".join(f"{_ms(seconds)} on {count}" for count, seconds in steps)
            + " rank(s)",
        }
        cores = cores_to_load(costs)
        facts["Cores to load"] = f"{cores:.2g} for each compute rank, for its step never to wait"
        if costs.route.reader is not None:
            facts["Reading"] += ", on one rank only"
        if len(costs.ranks) > 1:
            facts["Transfer"] = (
                f"{_ms(costs.row_bytes / link.bytes_per_second)} an example, at "
                f"{link.bytes_per_second * 8e-6:,.0f} Mb/s through "
                f"{'the network' if costs.crosses_hosts else 'shared memory'}"
            )
        return facts


def _bars(candidate: Candidate, top: float, is_chosen: bool) -> str:
    """One row of the chart, in which the rate `top` has the longest bar."""
    rates = {"measured": candidate.measured, "predicted": candidate.predicted}
    lines = "".join(
        f'<div><i class="{kind}" style="width:{75 * rate / top:.1f}%"></i>'
        f'<span class="quiet">{format_number(float(f"{rate:.3g}"))} {kind}</span></div>'
        for kind, rate in rates.items()
        if rate is not None
    )
    name = text(candidate.split.describe())
    if is_chosen:
        name = f"<b>{name} (chosen)</b>"
    label = f'<div>{name}<br><span class="quiet">limited by {text(candidate.limit)}</span></div>'
    return f"{label}<div>{lines}</div>"


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _ms(seconds: float) -> str:
    return f"{_rate(1000 * seconds)} ms"
