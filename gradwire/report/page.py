"""Lays the results of a job out as HTML."""

import base64
from pathlib import Path
from typing import TYPE_CHECKING, Any, Dict, Mapping, Optional, Sequence, Tuple

import numpy as np

from gradwire.pipelines.io.image_files import as_image, as_png
from gradwire.report.charts import chart, chart_of_several
from gradwire.report.layout import definitions, section, table, text, write_page
from gradwire.report.numbers import format_bytes, format_number

if TYPE_CHECKING:  # Importing it would load TensorFlow.
    from gradwire.training.task import Chart, Picture

_LARGEST_PANEL = 512
_SMALL_PANEL = 96
_THRESHOLD_MARK = "_THS_"
_PHASES = {
    "input": "the next batch is not ready",
    "compute": "the model, its gradients and its update",
    "encode": "compressing",
    "wire": "the exchange, once all ranks are there",
    "decode": "decompressing",
    "waiting": "for a slower rank",
}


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
    layers: Sequence[Mapping[str, Any]] = (),
    step_breakdown: Optional[Mapping[str, float]] = None,
    step_advice: Optional[str] = None,
    lead: Optional[Mapping[str, str]] = None,
    charts: Sequence["Chart"] = (),
    titles: Optional[Mapping[str, str]] = None,
    choices: Optional[Mapping[str, str]] = None,
    interruptions: Sequence[Mapping[str, Any]] = (),
) -> None:
    """Writes the report atomically. A section with nothing in it is left out.

    Args:
        notes: Remarks that the reader must see first, such as that the data is generated.
        summary: Facts about the job, already worded.
        metrics: None is shown as undefined. Keys `<name>_THS_<threshold>` share one table.
        headline: The keys of `metrics` to show at the top.
        curves: (step, value) points by the name of the chart.
        layers: The `name`, `elements`, `bytes` and `error` of each.
        step_breakdown: The seconds of each phase of a step.
        lead: What the task says of its result, before all numbers.
        titles: Plain names of metrics.
        choices: What the preset took from the data, and why.
        interruptions: As runs.json has them.
    """
    titles, choices = titles or {}, choices or {}
    top = [
        (titles.get(key, key), format_number(metrics[key])) for key in headline if key in metrics
    ]
    body = [
        definitions((lead or {}).items(), "pairs card"),
        definitions(top, "tiles", "card"),
        section("Held-out results", "charts", "".join(chart_of_several(*each) for each in charts)),
        section("Job", "stack", definitions(summary.items(), "pairs card")),
        section("Interruptions", "stack", _interruptions(interruptions) if interruptions else ""),
        section("Training", "charts", "".join(chart(*curve) for curve in curves.items())),
        section("Where a step's time goes", "stack", _phases(step_breakdown or {}, step_advice)),
        section("Examples", "stack", "".join(map(_picture, pictures))),
        section("Metrics", "stack", _metrics(metrics, titles)),
        section("Layers", "stack", _layers(layers) if layers else ""),
        section("Chosen from the data", "stack", definitions(choices.items(), "pairs card")),
        section("Settings", "stack", definitions(settings.items(), "pairs card")),
    ]
    write_page(path, title, notes, body)


def _phases(seconds: Mapping[str, float], advice: Optional[str]) -> str:
    total = sum(seconds.values())
    if not total:
        return ""
    rows = "".join(
        f'<div>{text(name)} <span class="quiet">{_PHASES.get(name, "")}</span></div>'
        f'<div><i style="width: {70 * each / total:.1f}%"></i>'
        f"{1000 * each:,.1f} ms, {each / total:.0%}</div>"
        for name, each in seconds.items()
    )
    return (
        '<p class="quiet">The mean of a few traced steps, over the ranks. Time on the wire that '
        "is hidden behind computing does not count.</p>"
        f'<div class="card bars">{rows}</div>' + (f"<p>{text(advice)}</p>" if advice else "")
    )


def _interruptions(interruptions: Sequence[Mapping[str, Any]]) -> str:
    rows = [
        [
            each["cause"],
            str(each["at"]).replace("T", " "),
            ", ".join(each["lost_hosts"]),
            ", ".join(each["joined_hosts"]),
            f"{each['step']:,}",
            ", ".join(map(str, each["lost_parts"])),
            "-" if each["seconds"] is None else f"{each['seconds']:,.1f} s",
        ]
        for each in interruptions
    ]
    header = ["cause", "new start", "hosts lost", "joined", "from step", "parts lost", "cost"]
    return (
        '<p class="quiet">The cost is the time from the checkpoint to the first step after it. '
        "A lost part is what that rank had not sent yet.</p>" + table(header, rows)
    )


def _metrics(metrics: Mapping[str, Optional[float]], titles: Mapping[str, str]) -> str:
    def named(name: str, key: str) -> str:
        return f"{titles[name]} ({key})" if name in titles else key

    plain = []
    rows: Dict[str, Dict[str, str]] = {}
    for key, value in metrics.items():
        name, mark, threshold = key.partition(_THRESHOLD_MARK)
        if mark:
            rows.setdefault(named(name, f"{name}{mark}<t>"), {})[threshold] = format_number(value)
        else:
            plain.append((named(key, key), format_number(value)))
    return definitions(plain, "pairs card") + (_threshold_table(rows) if rows else "")


def _threshold_table(rows: Mapping[str, Mapping[str, str]]) -> str:
    columns = list(dict.fromkeys(threshold for row in rows.values() for threshold in row))
    cells = [[name, *(row.get(column, "") for column in columns)] for name, row in rows.items()]
    return table(["threshold t", *columns], cells)


def _layers(layers: Sequence[Mapping[str, Any]]) -> str:
    total = max(1, sum(layer["bytes"] for layer in layers))
    rows = [
        [
            layer["name"],
            f"{layer['elements']:,}",
            format_bytes(layer["bytes"]),
            f"{layer['bytes'] / total:.1%}",
            "-" if layer["error"] is None else f"{layer['error']:.3f}",
        ]
        for layer in sorted(layers, key=lambda layer: -layer["bytes"])
    ]
    return (
        '<p class="quiet">What rank 0 would send next. The error is the norm of what the '
        "compressor leaves out, over the norm of the whole.</p>"
        + table(["layer", "weights", "bytes", "share of the bytes", "error"], rows)
    )


def _picture(picture: "Picture") -> str:
    panels = "".join(_panel(title, pixels) for title, pixels in picture.panels.items())
    return (
        f'<figure class="card"><figcaption>{text(picture.caption)}</figcaption>'
        f'<div class="panels">{panels}</div></figure>'
    )


def _panel(title: str, pixels: np.ndarray) -> str:
    image = as_image(pixels)
    image.thumbnail((_LARGEST_PANEL, _LARGEST_PANEL))
    source = f"data:image/png;base64,{base64.b64encode(as_png(image)).decode()}"
    style = "small" if max(image.size) <= _SMALL_PANEL else ""
    return (
        f'<div><img class="{style}" alt="{text(title)}" src="{source}">'
        f'<span class="quiet">{text(title)}</span></div>'
    )
