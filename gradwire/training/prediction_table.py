"""predictions.csv, for models whose prediction is one row for each input."""

import csv
from pathlib import Path
from typing import Sequence, Union

from gradwire.errors import UsageError
from gradwire.files import write_csv

FILE_NAME = "predictions.csv"
_LONGEST_HEADER = 1 << 16

Row = Sequence[Union[str, float]]


def require_replaceable(out: Path, columns: Sequence[str]) -> None:
    """Refuses to go on if the table would replace anything but an earlier one."""
    path = out / FILE_NAME
    if path.exists():
        with path.open(encoding="utf-8", errors="replace", newline="") as handle:
            if next(csv.reader([handle.readline(_LONGEST_HEADER)]), []) != list(columns):
                raise UsageError(f"{path} is not an earlier prediction. Choose another --out.")


def write(out: Path, columns: Sequence[str], rows: Sequence[Row]) -> None:
    out.mkdir(parents=True, exist_ok=True)
    write_csv(out / FILE_NAME, [columns, *rows])
