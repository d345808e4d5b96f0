"""Draws the link benchmark as one SVG file: a panel for each model and link."""

from html import escape
from typing import Any, List, Mapping

from gradwire.benchmarks.exchanges import ALONE, PEERS, TOP_K

JOBS, JOB_TOP_K, JOB_UPDATES = "jobs", TOP_K, "gradwire updates"
"""In a model's place, the real U-Net job beside PyTorch; and the two ways in which it runs."""

_ROWS = (ALONE, *PEERS, TOP_K)
_OURS = (TOP_K, JOB_UPDATES)
_COLOURS = {ALONE: "#c9ced6", **dict.fromkeys(_OURS, "#1f6feb")}
_PEER_COLOUR, _INK, _FAINT_INK = "#7d8590", "#1f2328", "#59636e"
_TITLES = {"dense": "Dense layers", "unet": "U-Net", "ncf": "NCF", JOBS: "The whole U-Net job"}
_CAPTION = "Shorter is better; each panel has its own scale. Top-k sends 1%, and updates 0.1%."
_HOSTS = " The hosts are network namespaces of one core."

NO_LINK = "shared memory"
"""What is measured where no hosts can be made."""

_LEFT, _TOP, _MARGIN = 130, 62, 16
_PANEL_WIDTH, _LONGEST_BAR, _ROW, _PANEL_TITLE = 236, 170, 18, 34


def draw(figures: Mapping[str, Mapping[str, Mapping[str, Any]]]) -> str:
    """`figures` is by link, model and contender. Each panel has a scale of its own."""
    models = list(next(iter(figures.values())))
    panel_height = _PANEL_TITLE + _ROW * len(_ROWS)
    width = _LEFT + _PANEL_WIDTH * max(3, len(figures)) + _MARGIN
    height = _TOP + panel_height * len(models)
    where, note = ("one host", "") if NO_LINK in figures else ("two hosts", _HOSTS)
    parts = [
        label(_MARGIN, 26, f"Milliseconds for a training step on {where}", size=16, bold=True),
        label(_MARGIN, 45, _CAPTION + note),
    ]
    for row, model in enumerate(models):
        top = _TOP + row * panel_height
        names = list(next(iter(figures.values()))[model] if model == JOBS else _ROWS)
        for place, name in enumerate(names):
            y = top + 33 + place * _ROW
            parts.append(label(_LEFT - 8, y, name, bold=name in _OURS, anchor="end"))
        for column, link in enumerate(figures):
            left = _LEFT + column * _PANEL_WIDTH
            parts.append(label(left, top + 14, f"{_TITLES[model]}, {link}", size=13, bold=True))
            parts += _bars(left, top + 22, {name: figures[link][model][name] for name in names})
    return picture(width, height, parts)


def picture(width: int, height: int, parts: List[str]) -> str:
    parts = [f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>', *parts]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'height="{height}" font-family="Helvetica, Arial, sans-serif">\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def _bars(left: int, top: int, case: Mapping[str, Any]) -> List[str]:
    longest, parts = max(case[name]["seconds"] for name in case), []
    for place, name in enumerate(case):
        seconds, y = case[name]["seconds"], top + place * _ROW
        length, colour = _LONGEST_BAR * seconds / longest, _COLOURS.get(name, _PEER_COLOUR)
        figure = f"{1000 * seconds:,.{int(seconds < 0.01)}f}"
        parts.append(f'<rect x="{left}" y="{y}" width="{length:.1f}" height="14" fill="{colour}"/>')
        parts.append(label(left + length + 5, y + 11, figure, bold=name in _OURS))
    return parts


def label(
    x: float, y: float, words: str, size: int = 12, bold: bool = False, anchor: str = "start"
) -> str:
    weight, ink = ("bold", _INK) if bold else ("normal", _FAINT_INK)
    return (
        f'<text x="{x:.1f}" y="{y}" font-size="{size}" font-weight="{weight}" fill="{ink}" '
        f'text-anchor="{anchor}">{escape(words)}</text>'
    )
