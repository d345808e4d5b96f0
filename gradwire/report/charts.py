"""Line charts as inline SVG.

Drawing them here takes milliseconds, follows the page's light or
dark colours, and needs neither fonts nor a writable cache.
"""

import html
import math
from typing import List, Mapping, NamedTuple, Sequence, Tuple

import numpy as np

from gradwire.report.numbers import format_number
from gradwire.report.style import HUES

_WIDTH, _HEIGHT = 480, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 458, 12, 210
_MOST_POINTS = 400
_SMOOTHED_FROM = 60
_LOGARITHMIC_FROM = 200.0
_LARGEST = 1e300
_NOTHING = '<p class="quiet">No values to draw.</p>'


class _Axis(NamedTuple):
    """Maps values, or their logarithms, to positions between `start` and `end`."""

    ticks: List[float]
    start: float
    end: float
    is_logarithmic: bool = False

    def labels(self) -> List[Tuple[str, float]]:
        values = [10.0 ** min(tick, 308) if self.is_logarithmic else tick for tick in self.ticks]
        return list(zip(map(format_number, values), self.place(np.array(self.ticks))))

    def place(self, values: np.ndarray) -> np.ndarray:
        share = (values - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return self.start + share * (self.end - self.start)


def chart(name: str, points: Sequence[Tuple[float, float]]) -> str:
    """A `<figure>` of values by step. Its caption counts the values that cannot be drawn."""
    steps, values = _drawable(points).T
    remarks = []
    if len(values):
        remarks.append(f"last {format_number(values[-1])}")
        logarithmic = values.min() > 0 and values.max() / _LOGARITHMIC_FROM > values.min()
        body = _svg(name, steps, np.log10(values) if logarithmic else values, logarithmic)
        remarks += ["log scale"] if logarithmic else []
        remarks += ["bold line smoothed"] if len(values) >= _SMOOTHED_FROM else []
    else:
        body = _NOTHING
    if len(values) < len(points):
        remarks.append(f"{len(points) - len(values)} non-finite value(s) left out")
    return _figure(name, remarks, body)


def chart_of_several(
    name: str,
    unit: str,
    series: Mapping[str, Sequence[Tuple[float, float]]],
    is_logarithmic: bool = False,
) -> str:
    """A `<figure>` with a line of a few points for each series. `unit` is what runs across."""
    tables = [_drawable(points) for points in series.values()]
    if is_logarithmic:
        tables = [table[table[:, 0] > 0] for table in tables]
        tables = [np.stack([np.log10(table[:, 0]), table[:, 1]], 1) for table in tables]
    if not any(map(len, tables)):
        return _figure(name, [], _NOTHING)
    xs, ys = np.concatenate(tables).T
    first = xs.min() if is_logarithmic else 0
    across = _Axis(_ticks(first, xs.max(), int(is_logarithmic)), _LEFT, _RIGHT, is_logarithmic)
    up = _Axis(_ticks(ys.min(), ys.max(), 0), _BOTTOM, _TOP)
    parts, keys = [], []
    for number, (label, table) in enumerate(zip(series, tables)):
        xs, ys = across.place(table[:, 0]), up.place(table[:, 1])
        style = f"hue{number % HUES} dash{number // HUES % 3}"
        parts.append(f'<g class="{style}">{_line("curve", xs, ys)}{_dots(xs, ys, 3)}</g>')
        keys.append(f'<span class="{style}"><i></i>{html.escape(label)}</span>')
    legend = f'<div class="legend">{"".join(keys)}</div>'
    body = _framed(name, unit, across, up, parts) + legend
    return _figure(name, ["log scale across"] if is_logarithmic else [], body)


def _drawable(points: Sequence[Tuple[float, float]]) -> np.ndarray:
    """The finite points, from left to right."""
    table = np.array(points, np.float64).reshape(-1, 2)
    finite = table[(np.abs(np.nan_to_num(table, nan=np.inf)) < _LARGEST).all(axis=1)]
    return finite[np.argsort(finite[:, 0], kind="stable")]


def _figure(name: str, remarks: Sequence[str], body: str) -> str:
    return (
        f'<figure class="card"><figcaption>{html.escape(name)} '
        f'<span class="quiet">{", ".join(remarks)}</span></figcaption>{body}</figure>'
    )


def _svg(name: str, steps: np.ndarray, heights: np.ndarray, logarithmic: bool) -> str:
    across = _Axis(_ticks(steps.min(), steps.max(), 1), _LEFT, _RIGHT)
    up = _Axis(_ticks(heights.min(), heights.max(), int(logarithmic)), _BOTTOM, _TOP, logarithmic)
    xs, ys, parts = across.place(steps), up.place(heights), []
    if len(xs) >= _SMOOTHED_FROM:
        shown = _extremes(ys)
        parts.append(_line("raw", xs[shown], ys[shown]))
        xs, ys = _smooth(xs), _smooth(ys)
    parts += [_line("curve", xs, ys), _dots(xs[-1:], ys[-1:], 3.5)]
    return _framed(name, "step", across, up, parts)


def _framed(name: str, unit: str, across: _Axis, up: _Axis, lines: Sequence[str]) -> str:
    parts = []
    for label, y in up.labels():
        parts.append(f'<path class="grid" d="M{_LEFT} {y:.1f}H{_RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y + 4:.1f}" text-anchor="end">{label}</text>')
    for label, x in across.labels():
        parts.append(f'<text x="{x:.1f}" y="{_BOTTOM + 18}">{label}</text>')
    parts.append(f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 4}">{unit}</text>')
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" text-anchor="middle" role="img" '
        f'aria-label="{html.escape(name)} by {unit}">{"".join([*parts, *lines])}</svg>'
    )


def _ticks(low: float, high: float, finest: float) -> List[float]:
    """A few round values, at least `finest` apart, whose first and last enclose the range."""
    span = max(high - low, 0.01 * max(abs(low), abs(high)))
    span = span if span > 1 / _LARGEST else 1.0
    unit = 10.0 ** math.floor(math.log10(span / 5))
    gap = max(next(unit * one for one in (1, 2, 5, 10, 20) if unit * one >= span / 5), finest)
    first, last = math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9)
    if first == last:
        first, last = first - (first != 0), last + 1
    return [gap * count for count in range(first, last + 1)]


def _extremes(values: np.ndarray) -> List[int]:
    """Thins a long curve to the indices of each stretch's lowest and highest, so spikes stay."""
    stretches = np.array_split(np.arange(len(values)), min(len(values), _MOST_POINTS))
    return sorted(
        {int(one[pick(values[one])]) for one in stretches for pick in (np.argmin, np.argmax)}
    )


def _smooth(values: np.ndarray) -> np.ndarray:
    """Centred moving averages over a twentieth of the curve, at evenly spaced points."""
    centres = np.linspace(0, len(values) - 1, min(len(values), _MOST_POINTS)).round().astype(int)
    reach = len(values) // 40
    return np.array([values[max(at - reach, 0) : at + reach + 1].mean() for at in centres])


def _line(style: str, xs: np.ndarray, ys: np.ndarray) -> str:
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys))
    return f'<polyline class="{style}" points="{points}"/>'


def _dots(xs: np.ndarray, ys: np.ndarray, radius: float) -> str:
    return "".join(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius}"/>' for x, y in zip(xs, ys))
