"""Several runs of one job side by side: as text, as CSV and as a page."""

from pathlib import Path
from typing import Any, Callable, List, NamedTuple, Optional, Sequence

from gradwire.estimators.loop.history import Scored
from gradwire.files import write_csv
from gradwire.report.charts import chart_of_several
from gradwire.report.layout import section, table, write_page
from gradwire.report.numbers import aligned, format_bytes, format_seconds

TABLE_NAME, PAGE_NAME = "compare.csv", "report.html"

_KEYS = ("steps", "step_seconds", "training_seconds", "received_bytes_per_step", "received_bytes")
_TITLES = ("steps", "median step", "training", "received a step", "received in all")
_FORMATS: Sequence[Callable[[Any], str]] = (
    *("{:.4f}".format, "{:,}".format),
    *(format_seconds, format_seconds, format_bytes, format_bytes),
)


class Run(NamedTuple):
    name: str
    state: str
    """finished, unfinished or failed."""
    evaluations: Sequence[Scored]
    step_seconds: Optional[float] = None
    received_bytes_per_step: Optional[float] = None
    learning_rate_factor: float = 1.0

    def figures(self, metric: str) -> List[Optional[float]]:
        """The metric and then those of `_KEYS`, as of its latest evaluation."""
        if not self.evaluations:
            return [None] * len(_FORMATS)
        last = self.evaluations[-1]
        seconds = self.step_seconds, last.seconds
        received = self.received_bytes_per_step, round(last.received_bytes)
        return [last.metrics.get(metric), last.step, *seconds, *received]


def as_text(metric: str, runs: Sequence[Run]) -> str:
    return aligned(_rows(metric, runs))


def write(out: Path, title: str, notes: Sequence[str], metric: str, runs: Sequence[Run]) -> None:
    def curves(cost: Callable[[Scored], float]) -> Any:
        return {
            run.name: [(cost(each), each.metrics.get(metric)) for each in run.evaluations]
            for run in runs
        }

    out.mkdir(parents=True, exist_ok=True)
    rows = ([run.name, run.state, *run.figures(metric), run.learning_rate_factor] for run in runs)
    write_csv(
        out / TABLE_NAME, [["compressor", "state", metric, *_KEYS, "learning_rate_factor"], *rows]
    )
    by_time, by_bytes = curves(lambda at: at.seconds), curves(lambda at: at.received_bytes / 1e6)
    charts = [
        chart_of_several(f"{metric} against time", "seconds of training", by_time),
        chart_of_several(f"{metric} against bytes", "MB that a rank has received", by_bytes, True),
    ]
    header, *cells = _rows(metric, runs)
    body = [
        section("Results", "stack", table(header, cells)),
        section("Quality", "charts", "".join(charts)),
    ]
    write_page(out / PAGE_NAME, title, notes, body)


def _rows(metric: str, runs: Sequence[Run]) -> List[List[str]]:
    rows = [["compressor", metric, *_TITLES]]
    for run in runs:
        pairs = zip(_FORMATS, run.figures(metric))
        name = run.name if run.state == "finished" else f"{run.name} ({run.state})"
        rows.append([name, *("-" if value is None else show(value) for show, value in pairs)])
    if any(run.learning_rate_factor != 1 for run in runs):
        factors = ["learning rate", *(f"{run.learning_rate_factor:.3g}x" for run in runs)]
        rows = [[*row, factor] for row, factor in zip(rows, factors)]
    return rows
