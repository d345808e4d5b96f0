"""The course of a job, kept across restarts for its curves and its figures."""

import contextlib
import json
import statistics
from pathlib import Path
from typing import Dict, List, Mapping, NamedTuple, Optional, Sequence

from gradwire.files import MalformedFile, parsing, read_stored, write_text
from gradwire.pipelines.io.events import read_scalars

FILE_NAME = "history.json"
EVENTS_FOLDER = "eval"
"""TensorBoard's copy of the evaluations."""
FORMAT_VERSION = 2  # Version 1 has no `rows`.

# Past this many, neighbouring points are merged, so neither memory nor the file grows.
_MOST_POINTS = 2000


class Point(NamedTuple):
    """The steps up to and including `step` since the point before. Bytes are per step and rank."""

    step: int
    steps: int
    loss: float
    step_seconds: float
    examples_per_second: float
    sent: float
    dense: float
    received: float
    seconds: float = 0.0
    """Of all these steps together."""
    rows: float = 0.0
    """The part of `dense` that is rows of embeddings."""


class StepScore(NamedTuple):
    """The metrics at one step, and what one rank had spent on training until then."""

    step: int
    seconds: float
    received_bytes: float
    metrics: Dict[str, Optional[float]]


class Goal(NamedTuple):
    """The metric that picks the best checkpoint."""

    metric: str
    direction: str
    """Either max or min."""

    @classmethod
    def of(cls, metrics: Mapping[str, str]) -> "Goal":
        """From `Task.METRICS`. Of other metrics, nothing says which way is better."""
        return cls(*next(iter(metrics.items()), ("loss", "min")))


def merge(points: Sequence[Point]) -> Point:
    """The median step time, and the mean of the rest, weighted by steps."""
    steps = sum(point.steps for point in points)

    def mean(field: str) -> float:
        return float(sum(getattr(point, field) * point.steps for point in points) / steps)

    return Point(
        step=points[-1].step,
        steps=steps,
        loss=mean("loss"),
        step_seconds=statistics.median(point.step_seconds for point in points),
        examples_per_second=steps / sum(p.steps / p.examples_per_second for p in points),
        sent=mean("sent"),
        dense=mean("dense"),
        received=mean("received"),
        seconds=sum(point.seconds or point.steps * point.step_seconds for point in points),
        rows=mean("rows"),
    )


class History:
    def __init__(self, model_dir: Path, up_to_step: int) -> None:
        """Forgets what came after `up_to_step`, which a resumed job goes through again."""
        self._path = model_dir / FILE_NAME
        self.points: List[Point] = []
        self.evaluations: List[StepScore] = []
        try:
            with parsing(self._path):
                saved = read_stored(self._path, FORMAT_VERSION) or {}
                points = [Point(**fields) for fields in saved["points"]]
                evaluations = [StepScore(**fields) for fields in saved.get("evaluations", ())]
                self.points = [point for point in points if point.step <= up_to_step]
                self.evaluations = [each for each in evaluations if each.step <= up_to_step]
        except MalformedFile:
            # The curves start here. But without the scores, the best checkpoint would be deleted.
            scores = sorted(read_scalars(model_dir / EVENTS_FOLDER).items())
            self.evaluations = [StepScore(at, 0, 0, of) for at, of in scores if at <= up_to_step]

    def add(self, point: Point) -> None:
        self.points.append(point)
        if len(self.points) > _MOST_POINTS:
            points = self.points
            self.points = [merge(points[i : i + 2]) for i in range(0, len(points), 2)]

    def add_evaluation(self, step: int, metrics: Dict[str, Optional[float]]) -> None:
        """`step` is the latest."""
        total = merge(self.points) if self.points else None
        spent = (total.seconds, total.received * total.steps) if total else (0.0, 0.0)
        earlier = [each for each in self.evaluations if each.step < step]
        self.evaluations = [*earlier, StepScore(step, *spent, metrics)]

    def best(self, goal: Goal) -> Optional[StepScore]:
        """The earliest of the best. None if no evaluation has a value for the metric."""
        sign = 1 if goal.direction == "max" else -1
        scored = [each for each in self.evaluations if each.metrics.get(goal.metric) is not None]
        scored.sort(key=lambda each: -sign * (each.metrics[goal.metric] or 0))
        return next(iter(scored), None)

    def evaluations_since_best(self, goal: Goal) -> int:
        best = self.best(goal)
        return sum(each.step > best.step for each in self.evaluations) if best else 0

    def save(self) -> None:
        fields = {
            "version": FORMAT_VERSION,
            "points": [point._asdict() for point in self.points],
            "evaluations": [each._asdict() for each in self.evaluations],
        }
        # Training does not need it, and on a full disk the next file's error says what is wrong.
        with contextlib.suppress(OSError):
            write_text(self._path, json.dumps(fields) + "\n")
