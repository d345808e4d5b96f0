"""What rank 0 prints while a job runs: a bar on a terminal, plain lines elsewhere, and a log."""

import contextlib
import os
import time
import warnings
from pathlib import Path
from typing import Any, Iterator, List, Mapping, Optional, Sequence

from tqdm import tqdm

from gradwire.compression.engine.traffic import ring_share
from gradwire.errors import GradwireWarning, tell
from gradwire.report.numbers import format_bytes
from gradwire.training.history import Point, merge
from gradwire.training.hooks import LoopHook

LOG_NAME = "train.log"

_REDRAW_SECONDS = 0.25
_LINE_SECONDS = 10.0
_SMOOTHED_STEPS = 20
_LISTED_RECORDS = 5


def bytes_saved(point: Point, ranks: int) -> Optional[float]:
    """The share of plain Horovod's bytes that a rank does not receive. None on one rank."""
    # Horovod gathers the rows of an embedding, and sums all else in a ring.
    plain = ring_share(ranks) * (point.dense - point.rows) + (ranks - 1) * point.rows
    return 1 - point.received / plain if plain else None


def describe_saving(point: Point, ranks: int) -> str:
    saved = bytes_saved(point, ranks)
    if saved is None:
        return f"payload {format_bytes(point.sent)}"
    return f"bytes saved {round(saved, 4) + 0:.1%}"


class Console(LoopHook):
    def __init__(self, rank: int, ranks: int) -> None:
        self.speaks = rank == 0
        self.ranks = ranks
        """How many ranks exchange gradients."""
        self._skips = 0
        self._columns = int(os.environ.get("GRADWIRE_TERMINAL_COLUMNS") or 0)
        self._shown_at = 0.0
        self._has_bar = False
        self._recent: List[Point] = []
        self._log: Optional[Path] = None
        self._unlogged: List[str] = []
        self._logged_at = 0.0
        show_other, shown = warnings.showwarning, set()

        def show(message: Any, category: Any, *place: Any, **options: Any) -> None:
            if not issubclass(category, GradwireWarning):
                show_other(message, category, *place, **options)
            elif str(message) not in shown:  # Each evaluation builds the model anew.
                shown.add(str(message))
                self.warn(str(message))

        warnings.showwarning = show

    def say(self, text: str = "") -> None:
        if self.speaks:
            self._end_bar()
            print(text, flush=True)
            self.log(text)

    def warn(self, text: str) -> None:
        if self.speaks:
            self._warn_here(text)

    def keep_log(self, model_dir: Optional[Path]) -> None:
        """Writes all output, past and future, to the folder's log. None stops logging."""
        self._log = model_dir and model_dir / LOG_NAME
        self.log("")

    def log(self, text: str) -> None:
        now = time.strftime("%Y-%m-%d %H:%M:%S")
        self._unlogged += [f"{now}  {line}\n" for line in text.splitlines() if line]
        if self._log and self.speaks:
            lines, self._unlogged = self._unlogged, []
            # No job depends on its log.
            with contextlib.suppress(OSError), self._log.open("ab") as file:
                file.write("".join(lines).encode("utf-8", "backslashreplace"))

    def table(self, rows: Mapping[str, Any]) -> None:
        self.say()
        for name, value in rows.items():
            self.say(f"{name:<{max(map(len, rows))}}  {value}")

    @contextlib.contextmanager
    def table_after(self, rows: Mapping[str, Any], **files: Path) -> Iterator[None]:
        """Prints `rows` after the block, also if it fails, and lists `files` if it has not."""
        try:
            yield
            rows = {**rows, **files}
        finally:
            self.table(rows)

    def list_skipped(self, skipped: Sequence[str]) -> None:
        for message in skipped[:_LISTED_RECORDS]:
            self.warn(f"skipped {message}")
        if len(skipped) > _LISTED_RECORDS:
            self.warn(f"skipped {len(skipped)} records in all.")

    def on_skip(self, message: str) -> None:
        """Warns of a skipped record on any rank, since only the rank that loads it knows why."""
        self._skips += 1
        if self._skips <= _LISTED_RECORDS:
            self._warn_here(f"skipped {message}")

    def on_message(self, text: str) -> None:
        self.say(text)

    def after_step(self, point: Point, last_step: Optional[int]) -> None:
        self._recent = [*self._recent[1 - _SMOOTHED_STEPS :], point]
        if not self._is_due(point.step, last_step):
            return
        recent = merge(self._recent)
        figures = [
            f"step {point.step}/{last_step}" if last_step else f"step {point.step}",
            f"loss {recent.loss:.4f}",
            f"{recent.examples_per_second:.1f} examples/s",
            describe_saving(recent, self.ranks),
        ]
        if last_step:
            left = tqdm.format_interval((last_step - point.step) * recent.step_seconds)
            figures.append(f"{left} left")
        self._show(point.step, last_step, "  ".join(figures))

    def on_progress(self, verb: str, done: int, total: int) -> None:
        """Shows a bar on a terminal. Elsewhere it prints only if the work takes a while."""
        if done == 1 and not self._columns:
            self._shown_at = time.monotonic()
        if (self._columns or done < total) and self._is_due(done, total):
            self._show(done, total, f"{verb} {done / total:.0%}")

    def _warn_here(self, text: str) -> None:
        self._end_bar()
        tell(f"gradwire: warning: {text}")
        self.log(f"warning: {text}")

    def _is_due(self, done: int, total: Optional[int]) -> bool:
        pause = _REDRAW_SECONDS if self._columns else _LINE_SECONDS
        is_last = total is not None and done >= total
        return self.speaks and (is_last or time.monotonic() - self._shown_at >= pause)

    def _show(self, done: int, total: Optional[int], text: str) -> None:
        self._shown_at = time.monotonic()
        if done == total or self._shown_at - self._logged_at >= _LINE_SECONDS:
            self._logged_at = self._shown_at
            self.log(text)
        if not self._columns:
            print(text, flush=True)
            return
        # A line that reached the last column would wrap, and could not be redrawn.
        room = self._columns - 1
        layout = f"[{{bar:{min(30, max(10, room - 80))}}}]  {{desc}}"
        line = tqdm.format_meter(done, total, 0, room, text, ascii=".#", bar_format=layout)
        print(f"\r{line:<{room}}", end="", flush=True)
        self._has_bar = True
        if total and done >= total:
            self._end_bar()

    def _end_bar(self) -> None:
        if self._has_bar:
            print(flush=True)
            self._has_bar = False
