"""Draws Dice against time as one SVG file."""

import math
from typing import List, NamedTuple, Sequence

from gradwire.benchmarks.link_chart import label, picture

_WIDTH, _HEIGHT = 800, 440
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 780, 66, 350
_MOST_DICE = 0.8
_STYLES = ('"#1f2328" stroke-dasharray="5 4"', '"#1f6feb"', '"#1a9e8f"', '"#d1741f"', '"#7d8590"')


class Line(NamedTuple):
    name: str
    points: Sequence[Sequence[float]]
    """Seconds, and Dice."""


def draw(title: str, lines: Sequence[Line]) -> str:
    times = [seconds for line in lines for seconds, _ in line.points]
    first, last = math.floor(math.log10(min(times))), math.ceil(math.log10(max(times)))

    def x_of(seconds: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (math.log10(seconds) - first) / (last - first)

    def y_of(dice: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * dice / _MOST_DICE

    parts: List[str] = [
        label(16, 26, title, size=16, bold=True),
        label(
            16, 45, "Dice on the held-out defects, as the mean of three seeds. Higher is better."
        ),
        label(
            (_LEFT + _RIGHT) / 2, _BOTTOM + 36, "Seconds of training (log scale)", anchor="middle"
        ),
    ]
    for dice in (0, 0.2, 0.4, 0.6, 0.8):
        parts.append(f'<path d="M{_LEFT} {y_of(dice):.1f}H{_RIGHT}" stroke="#e4e7eb"/>')
        parts.append(label(_LEFT - 8, y_of(dice) + 4, f"{dice:g}", anchor="end"))
    for power in range(first, last + 1):
        x, anchor = x_of(10**power), "end" if power == last else "middle"
        parts.append(f'<path d="M{x:.1f} {_TOP}V{_BOTTOM}" stroke="#e4e7eb"/>')
        parts.append(label(x, _BOTTOM + 18, f"{10**power:,g}", anchor=anchor))
    for number, (line, style) in enumerate(zip(lines, _STYLES)):
        points = " ".join(f"{x_of(seconds):.1f},{y_of(dice):.1f}" for seconds, dice in line.points)
        stroke = f'fill="none" stroke-width="2.2" stroke={style}'
        x, y = _LEFT + 230 * (number // 2), _BOTTOM + 56 + 18 * (number % 2)
        parts.append(f'<polyline points="{points}" {stroke}/>')
        parts += [f'<path d="M{x} {y}h26" {stroke}/>', label(x + 34, y + 4, line.name)]
    return picture(_WIDTH, _HEIGHT, parts)
