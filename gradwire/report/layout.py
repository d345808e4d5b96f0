"""The frame and parts of every page. All text passes through `text`, so none is markup."""

import html
from pathlib import Path
from typing import Any, Iterable, Sequence, Tuple

from gradwire.files import write_text
from gradwire.report.style import STYLE

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def write_page(path: Path, title: str, notes: Sequence[str], body: Iterable[str]) -> None:
    """Writes it atomically. `body` is markup, and empty parts of it are left out."""
    lines = [
        "<!DOCTYPE html>",
        '<html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>{text(title)}</title><style>{STYLE}</style></head><body>",
        f"<h1>{text(title)}</h1>",
        *(f'<p class="note">{text(note)}</p>' for note in notes),
        *filter(None, body),
        "</body></html>\n",
    ]
    write_text(path, "\n".join(lines))


def text(value: Any) -> str:
    return html.escape(str(value))


def section(heading: str, layout: str, content: str) -> str:
    return content and f'<section><h2>{heading}</h2><div class="{layout}">{content}</div></section>'


def definitions(pairs: Iterable[Tuple[str, Any]], style: str, item_style: str = "") -> str:
    items = "".join(
        f'<div class="{item_style}"><dt>{text(key)}</dt><dd>{text(value)}</dd></div>'
        for key, value in pairs
    )
    return items and f'<dl class="{style}">{items}</dl>'


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Each row starts with its name."""
    lines = ["".join(f"<th>{text(cell)}</th>" for cell in header)]
    for name, *cells in rows:
        lines.append(f"<th>{text(name)}</th>" + "".join(f"<td>{text(one)}</td>" for one in cells))
    return f'<div class="card wide"><table><tr>{"</tr><tr>".join(lines)}</tr></table></div>'
