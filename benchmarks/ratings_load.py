"""The time and memory that it takes to load and split 20 million generated ratings."""

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Callable, Tuple

import numpy as np

from gradwire.benchmarks.timing import print_target
from gradwire.pipelines.ratings.negatives import evaluation_candidates
from gradwire.pipelines.ratings.reading import read_ratings
from gradwire.pipelines.ratings.split import leave_latest_out

RATINGS, USERS, ITEMS = 20_000_000, 138_000, 27_000
MOST_SECONDS, MOST_GIGABYTES = 60, 3
_LINES_PER_WRITE = 500_000


def write_ratings(path: Path) -> None:
    """In the layout of MovieLens 20M: sorted by user, with gaps in the ids and half stars."""
    random = np.random.RandomState(0)
    with path.open("wb") as handle:
        handle.write(b"userId,movieId,rating,timestamp\n")
        for first in range(0, RATINGS, _LINES_PER_WRITE):
            count = min(_LINES_PER_WRITE, RATINGS - first)
            halves = random.randint(2, 11, count)
            fields = [
                (1 + np.arange(first, first + count) * USERS // RATINGS, 6, ","),
                (1 + 4 * (ITEMS * random.rand(count) ** 2).astype(int), 6, ","),
                (halves // 2, 1, "."),
                (halves % 2 * 5, 1, ","),
                (random.randint(800_000_000, 1_400_000_000, count), 10, "\n"),
            ]
            text = np.concatenate([_characters(*field) for field in fields]).T.ravel()
            handle.write(text[text > 0].tobytes())


def _characters(numbers: np.ndarray, width: int, ending: str) -> np.ndarray:
    """One column for each number, with zero bytes in place of leading zeros."""
    characters = np.full((width + 1, len(numbers)), ord(ending), np.uint8)
    left = numbers.astype(np.uint32)
    for place in reversed(range(width)):
        is_shown = (left > 0) | (place == width - 1)
        left, digits = np.divmod(left, np.uint32(10))
        characters[place] = (digits + ord("0")) * is_shown
    return characters


def _load(path: Path) -> Tuple[str, float, float, float]:
    started = time.perf_counter()
    split = leave_latest_out(read_ratings(path), 20)
    split.fingerprint()
    evaluation_candidates(split, 100)
    usage = resource.getrusage(resource.RUSAGE_SELF)
    seconds, busy = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    return split.description, seconds, busy, usage.ru_maxrss * 1024 / 1e9


def _in_fresh_process(function: Callable[[Path], Any], path: Path) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, path).result()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "ratings.csv"
        _in_fresh_process(write_ratings, path)
        print(f"\n{RATINGS:,} generated ratings, {path.stat().st_size / 1e6:.0f} MB", flush=True)
        description, seconds, busy, gigabytes = _in_fresh_process(_load, path)
    print(f"{description}\n")
    figure = f"{seconds:.1f} s ({busy:.1f} s of CPU)"
    print_target(f"loads and splits within {MOST_SECONDS} s", figure, seconds <= MOST_SECONDS)
    figure = f"{gigabytes:.2f} GB"
    print_target(f"needs at most {MOST_GIGABYTES} GB", figure, gigabytes <= MOST_GIGABYTES)


if __name__ == "__main__":
    main()
