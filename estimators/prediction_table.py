"""predictions.csv, for models whose prediction is one row for each input."""

import csv
import io
from pathlib import Path
from typing import Sequence, Union

from gradwire.errors import UsageError
from gradwire.files import write_text

FILE_NAME = "predictions.csv"

Row = Sequence[Union[str, float]]

_FORMULA_STARTS = ("=", "+", "-", "@")


def require_replaceable(out: Path, columns: Sequence[str]) -> None:
    """Refuses to go on if the table would replace anything but an earlier one."""
    path = out / FILE_NAME
    if path.exists():
        with path.open("rb") as handle:
            if handle.readline().strip() != ",".join(columns).encode():
                raise UsageError(f"{path} is not an earlier prediction. Choose another --out.")


def write(out: Path, columns: Sequence[str], rows: Sequence[Row]) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    text = io.StringIO()
    csv.writer(text).writerows([columns, *([_as_text(cell) for cell in row] for row in rows)])
    out.mkdir(parents=True, exist_ok=True)
    write_text(out / FILE_NAME, text.getvalue())


def _as_text(cell: Union[str, float]) -> Union[str, float]:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell
