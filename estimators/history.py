"""The course of a job, kept across restarts for its curves and its figures."""

import json
import statistics
from pathlib import Path
from typing import List, NamedTuple, Sequence

from gradwire.files import write_text

FILE_NAME = "history.json"
FORMAT_VERSION = 1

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
    )


class History:
    def __init__(self, model_dir: Path, up_to_step: int) -> None:
        """Forgets what came after `up_to_step`, which a resumed job goes through again."""
        self._path = model_dir / FILE_NAME
        self.points: List[Point] = []
        try:
            saved = [Point(**fields) for fields in json.loads(self._path.read_bytes())["points"]]
            self.points = [point for point in saved if point.step <= up_to_step]
        except (OSError, ValueError, KeyError, TypeError):
            pass  # Training does not depend on it: the curves then start here.

    def add(self, point: Point) -> None:
        self.points.append(point)
        if len(self.points) > _MOST_POINTS:
            points = self.points
            self.points = [merge(points[i : i + 2]) for i in range(0, len(points), 2)]

    def save(self) -> None:
        fields = {"version": FORMAT_VERSION, "points": [point._asdict() for point in self.points]}
        write_text(self._path, json.dumps(fields) + "\n")
