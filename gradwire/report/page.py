"""Lays the results of a job out as HTML. Every text passes through `_text`, so none is markup."""

import base64
import html
import io
from pathlib import Path
from typing import TYPE_CHECKING, Any, Dict, Iterable, Mapping, Optional, Sequence, Tuple

import numpy as np
from PIL import Image

from gradwire.files import write_text
from gradwire.report.charts import chart
from gradwire.report.numbers import format_number
from gradwire.report.style import STYLE

if TYPE_CHECKING:  # Importing it would load TensorFlow.
    from gradwire.estimators.task import Picture

_LARGEST_PANEL = 512
_SMALL_PANEL = 96
_THRESHOLD_MARK = "_THS_"
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def write_report(
    path: Path,
    *,
    title: str,
    notes: Sequence[str],
    summary: Mapping[str, str],
    metrics: Mapping[str, Optional[float]],
    headline: Sequence[str],
    curves: Mapping[str, Sequence[Tuple[float, float]]],
    pictures: Sequence["Picture"],
    settings: Mapping[str, Any],
) -> None:
    """Writes the report atomically. A section with nothing in it is left out.

    Args:
        notes: Remarks that the reader must see first, such as that the data is generated.
        summary: Facts about the job, already worded.
        metrics: None is shown as undefined. Keys `<name>_THS_<threshold>` share one table.
        headline: The keys of `metrics` to show at the top.
        curves: (step, value) points by the name of the chart.
    """
    top = [(key, format_number(metrics[key])) for key in headline if key in metrics]
    body = [
        f"<h1>{_text(title)}</h1>",
        *(f'<p class="note">{_text(note)}</p>' for note in notes),
        _definitions(top, "tiles", "card"),
        _section("Job", "stack", _definitions(summary.items(), "pairs card")),
        _section("Training", "charts", "".join(chart(*curve) for curve in curves.items())),
        _section("Held-out examples", "stack", "".join(map(_picture, pictures))),
        _section("Metrics", "stack", _metrics(metrics)),
        _section("Settings", "stack", _definitions(settings.items(), "pairs card")),
    ]
    lines = [
        "<!DOCTYPE html>",
        '<html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>{_text(title)}</title><style>{STYLE}</style></head><body>",
        *filter(None, body),
        "</body></html>\n",
    ]
    write_text(path, "\n".join(lines))


def _text(value: Any) -> str:
    return html.escape(str(value))


def _section(heading: str, layout: str, content: str) -> str:
    return content and f'<section><h2>{heading}</h2><div class="{layout}">{content}</div></section>'


def _definitions(pairs: Iterable[Tuple[str, Any]], style: str, item_style: str = "") -> str:
    items = "".join(
        f'<div class="{item_style}"><dt>{_text(key)}</dt><dd>{_text(value)}</dd></div>'
        for key, value in pairs
    )
    return items and f'<dl class="{style}">{items}</dl>'


def _metrics(metrics: Mapping[str, Optional[float]]) -> str:
    plain = []
    rows: Dict[str, Dict[str, str]] = {}
    for key, value in metrics.items():
        name, mark, threshold = key.partition(_THRESHOLD_MARK)
        if mark:
            rows.setdefault(f"{name}{mark}<t>", {})[threshold] = format_number(value)
        else:
            plain.append((key, format_number(value)))
    return _definitions(plain, "pairs card") + (_threshold_table(rows) if rows else "")


def _threshold_table(rows: Mapping[str, Mapping[str, str]]) -> str:
    columns = list(dict.fromkeys(threshold for row in rows.values() for threshold in row))
    lines = ["".join(f"<th>{_text(cell)}</th>" for cell in ["threshold t", *columns])]
    for name, row in rows.items():
        cells = "".join(f"<td>{row.get(column, '')}</td>" for column in columns)
        lines.append(f"<th>{_text(name)}</th>{cells}")
    return f'<div class="card wide"><table><tr>{"</tr><tr>".join(lines)}</tr></table></div>'


def _picture(picture: "Picture") -> str:
    panels = "".join(_panel(title, pixels) for title, pixels in picture.panels.items())
    return (
        f'<figure class="card"><figcaption>{_text(picture.caption)}</figcaption>'
        f'<div class="panels">{panels}</div></figure>'
    )


def _panel(title: str, pixels: np.ndarray) -> str:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    image.thumbnail((_LARGEST_PANEL, _LARGEST_PANEL))
    encoded = io.BytesIO()
    image.save(encoded, "PNG")
    source = f"data:image/png;base64,{base64.b64encode(encoded.getvalue()).decode()}"
    style = "small" if max(image.size) <= _SMALL_PANEL else ""
    return (
        f'<div><img class="{style}" alt="{_text(title)}" src="{source}">'
        f'<span class="quiet">{_text(title)}</span></div>'
    )
