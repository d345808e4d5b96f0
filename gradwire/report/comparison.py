"""Several runs of one job side by side: as text, as CSV and as a page."""

import statistics
from pathlib import Path
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

from gradwire.files import write_csv
from gradwire.report.charts import chart_of_several
from gradwire.report.layout import section, table, write_page
from gradwire.report.numbers import aligned, format_bytes, format_seconds
from gradwire.training.history import StepScore

TABLE_NAME, PAGE_NAME = "compare.csv", "report.html"

_KEYS = ("steps", "step_seconds", "training_seconds", "received_bytes_per_step", "received_bytes")
_TITLES = ("steps", "median step", "training", "received a step", "received in all")
_FORMATS: Sequence[Callable[[Any], str]] = (
    *("{:.4f}".format, "{:,.0f}".format),
    *(format_seconds, format_seconds, format_bytes, format_bytes),
)


class Run(NamedTuple):
    name: str
    state: str
    """finished, unfinished or failed."""
    evaluations: Sequence[StepScore]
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


Row = Sequence[Run]
"""The runs of one setting, from one seed each. The first has the row's name."""


def as_text(metric: str, rows: Sequence[Row]) -> str:
    return aligned(_cells(metric, rows))


def write(out: Path, title: str, notes: Sequence[str], metric: str, rows: Sequence[Row]) -> None:
    def curves(cost: Callable[[StepScore], float]) -> Dict[str, List[Tuple[Any, Any]]]:
        return {
            row[0].name: [
                (
                    _mean([cost(each) for each in at]),
                    _mean([each.metrics.get(metric) for each in at]),
                )
                for at in zip(*(run.evaluations for run in _counted(row)))
            ]
            for row in rows
        }

    out.mkdir(parents=True, exist_ok=True)
    header = ["compressor", "state", metric, *_KEYS, "learning_rate_factor"]
    header += ["seeds", *(f"{metric}_{figure}" for figure in ("std", "min", "max"))]
    lines = [
        [row[0].name, _state(row), *_means(metric, row), row[0].learning_rate_factor]
        + [len(_counted(row)), *_spread(metric, row)]
        for row in rows
    ]
    write_csv(out / TABLE_NAME, [header, *lines])
    by_time, by_bytes = curves(lambda at: at.seconds), curves(lambda at: at.received_bytes / 1e6)
    charts = [
        chart_of_several(f"{metric} against time", "seconds of training", by_time),
        chart_of_several(f"{metric} against bytes", "MB that a rank has received", by_bytes, True),
        chart_of_several(f"{metric} against steps", "step", curves(lambda at: at.step)),
    ]
    header, *cells = _cells(metric, rows)
    body = [
        section("Results", "stack", table(header, cells)),
        section("Quality", "charts", "".join(charts)),
    ]
    write_page(out / PAGE_NAME, title, notes, body)


def _counted(row: Row) -> Row:
    """A run that has not ended would drag the mean down."""
    return [run for run in row if run.state == "finished"] or row[:1]


def _state(row: Row) -> str:
    return min((run.state for run in row), key=["failed", "unfinished", "finished"].index)


def _mean(values: Sequence[Optional[float]]) -> Optional[float]:
    known = [value for value in values if value is not None]
    return statistics.mean(known) if len(known) == len(values) else None


def _means(metric: str, row: Row) -> List[Optional[float]]:
    return list(map(_mean, zip(*(run.figures(metric) for run in _counted(row)))))


def _spread(metric: str, row: Row) -> List[Optional[float]]:
    """The standard deviation, the least and the most."""
    scores = [
        score for run in _counted(row) for score in run.figures(metric)[:1] if score is not None
    ]
    return [statistics.stdev(scores), min(scores), max(scores)] if len(scores) > 1 else [None] * 3


def _cells(metric: str, rows: Sequence[Row]) -> List[List[str]]:
    lines = [["compressor", metric, *_TITLES]]
    for row in rows:
        pairs, state = zip(_FORMATS, _means(metric, row)), _state(row)
        if state != "finished" and len(row) > 1:
            state = f"{sum(run.state == state for run in row)} of {len(row)} {state}"
        name = row[0].name if state == "finished" else f"{row[0].name} ({state})"
        lines.append([name, *("-" if value is None else show(value) for show, value in pairs)])
        deviation = _spread(metric, row)[0]
        lines[-1][1] += "" if deviation is None else f" +- {deviation:.4f}"
    if any(row[0].learning_rate_factor != 1 for row in rows):
        factors = ["learning rate", *(f"{row[0].learning_rate_factor:.3g}x" for row in rows)]
        lines = [[*line, factor] for line, factor in zip(lines, factors)]
    return lines
