"""Kills ranks at random, and requires every run to end on the weights of an undisturbed one."""

import collections
import random
import shutil
import tempfile
import time
from pathlib import Path
from typing import Callable, Counter, List, Optional, Set, Tuple

import psutil

from gradwire.benchmarks.timing import print_table, print_target
from gradwire.benchmarks.harness import WatchedJob, watched

KILLS, KILLS_PER_RUN = 30, 3
RANKS, STEPS, CHECKPOINT_EVERY = 3, 80, 4
FLAGS = (
    *("--model", "unet", "--compressor", "topk", "--precision", "fp16", "--set", "crop_size=16"),
    *("--np", RANKS, "--preprocessors", 1, "--max-restarts", KILLS_PER_RUN),
    *("--steps", STEPS, "--checkpoint-every", CHECKPOINT_EVERY),
)
STARTING, TRAINING, WRITING = "starting", "training", "writing a checkpoint"
MOMENTS = (STARTING, TRAINING, TRAINING, WRITING, WRITING)

_POLL_SECONDS = 0.002


def _wait(job: WatchedJob, has_happened: Callable[[], object]) -> None:
    while job.is_running and not has_happened():
        time.sleep(_POLL_SECONDS)


def _unfinished_files(job: WatchedJob) -> Set[Path]:
    saved = job.saved_step()
    files = job.model_dir.glob("model.ckpt-*")
    return {path for path in files if int(path.name.split("-")[1].split(".")[0]) > saved}


def _kill(job: WatchedJob, chance: random.Random, gone: Set[int]) -> Optional[Tuple[str, str]]:
    """Returns when the kill really fell and whom it hit, or None if the job ended first."""
    ranks = job.ranks()
    while job.is_running and (len(ranks) < RANKS or gone & {one.pid for one in ranks.values()}):
        time.sleep(0.1)
        ranks = job.ranks()
    gone.update(one.pid for one in ranks.values())
    moment, rank, start = chance.choice(MOMENTS), chance.randrange(RANKS), job.saved_step()
    if moment == STARTING:
        time.sleep(chance.uniform(0, 3))
    else:
        goal = start + CHECKPOINT_EVERY * chance.randint(1, 4)
        _wait(job, lambda: job.saved_step() >= goal)
        if moment == WRITING:
            _wait(job, lambda: _unfinished_files(job))
        time.sleep(chance.uniform(0, 0.05 if moment == WRITING else 0.2))
    if job.saved_step() > start:
        moment = WRITING if _unfinished_files(job) else TRAINING
    try:
        ranks[rank].kill()
    except (KeyError, psutil.NoSuchProcess):
        return None
    return moment, "a preprocessor" if rank == RANKS - 1 else f"compute rank {rank}"


def _soak(folder: Path) -> Tuple[Counter[Tuple[str, str]], List[bool]]:
    with watched(folder / "calm", *FLAGS) as calm:
        pass
    chance = random.Random(0)
    kills: Counter[Tuple[str, str]] = collections.Counter()
    matches: List[bool] = []
    while sum(kills.values()) < KILLS:
        gone: Set[int] = set()
        with watched(folder / f"run-{len(matches)}", *FLAGS) as job:
            kills.update(filter(None, [_kill(job, chance, gone) for _ in range(KILLS_PER_RUN)]))
        matches.append(job.result()["weights_sha256"] == calm.result()["weights_sha256"])
        print(f"{sum(kills.values())} kills: {'same' if matches[-1] else 'OTHER'} weights")
        shutil.rmtree(job.model_dir)
    return kills, matches


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        kills, matches = _soak(Path(folder))
    victims = sorted({victim for _, victim in kills})
    print_table(
        f"SIGKILLs in {len(matches)} runs of a U-Net with top-k, loss scaling and --max-restarts",
        ["While", *victims],
        [[at, *(str(kills[at, each]) for each in victims)] for at in dict.fromkeys(MOMENTS)],
    )
    figure = f"{sum(matches)} of {len(matches)}"
    print_target("each run ends on the undisturbed run's weights", figure, all(matches))
    raise SystemExit(0 if all(matches) else 1)


if __name__ == "__main__":
    main()
