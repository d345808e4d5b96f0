"""The progress bar, and what "bytes saved" means."""

import warnings

import pytest

from gradwire.jobs.console import Console, bytes_saved
from gradwire.training.history import Point


def point(step, received=100.0):
    return Point(step, 1, 0.25, 0.1, 40.0, sent=100.0, dense=3000.0, received=received)


@pytest.mark.parametrize("columns", [40, 80, 200])
def test_the_bar_is_redrawn_in_place_and_never_wraps(columns, monkeypatch, capsys):
    monkeypatch.setenv("GRADWIRE_TERMINAL_COLUMNS", str(columns))
    with warnings.catch_warnings():
        console = Console(rank=0, ranks=2)
    console.after_step(point(500), 1000)
    console.after_step(point(1000), 1000)
    _, half, whole = capsys.readouterr().out.split("\r")
    assert len(half) == columns - 1 and whole.endswith("\n") and "\n" not in half
    assert "#." in half and "#]" in whole and "step 1000/1000" in whole
    if columns >= 80:
        assert "loss 0.2500  40.0 examples/s  bytes saved 96.7%" in whole


def test_bytes_saved_compares_what_is_received_with_a_ring():
    assert bytes_saved(point(1, received=200), ranks=3) == pytest.approx(1 - 200 / 4000)
    assert bytes_saved(point(1, received=6000), ranks=3) == pytest.approx(-0.5)
    assert bytes_saved(point(1, received=0), ranks=1) is None


def test_bytes_saved_counts_rows_as_gathered():
    # On 4 ranks, 2,000 bytes in a ring bring 3,000, and 1,000 bytes of rows another 3,000.
    assert bytes_saved(point(1, received=6000)._replace(rows=1000), ranks=4) == 0
