"""A page with one bar chart, of what was predicted beside what was measured."""

from pathlib import Path
from typing import Mapping, NamedTuple, Optional, Sequence

from gradwire.report.layout import definitions, section, text, write_page
from gradwire.report.numbers import format_number


class Bar(NamedTuple):
    name: str
    predicted: float
    measured: Optional[float]
    limit: str
    is_chosen: bool


def write_bars(
    path: Path,
    title: str,
    notes: Sequence[str],
    heading: str,
    bars: Sequence[Bar],
    facts: Mapping[str, str],
) -> None:
    top = max(max(bar.predicted, bar.measured or 0) for bar in bars)
    rows = "".join(_row(bar, top) for bar in bars)
    body = [
        section(heading, "stack", f'<div class="card bars">{rows}</div>'),
        section("Measured", "stack", definitions(facts.items(), "pairs single card")),
    ]
    write_page(path, title, notes, body)


def _row(bar: Bar, top: float) -> str:
    values = {"measured": bar.measured, "predicted": bar.predicted}
    lines = "".join(
        f'<div><i class="{kind}" style="width:{75 * value / top:.1f}%"></i>'
        f'<span class="quiet">{format_number(float(f"{value:.3g}"))} {kind}</span></div>'
        for kind, value in values.items()
        if value is not None
    )
    name = f"<b>{text(bar.name)} (chosen)</b>" if bar.is_chosen else text(bar.name)
    label = f'<div>{name}<br><span class="quiet">limited by {text(bar.limit)}</span></div>'
    return f"{label}<div>{lines}</div>"
