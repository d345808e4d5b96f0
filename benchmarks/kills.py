"""Kills a small job on two hosts 300 times, at random moments, and checks what it ends on."""

import random
import signal
import time

from benchmarks.losses import SMALL, Job, send, separate_hosts
from gradwire.checkpoints.store import Store
from gradwire.errors import GradwireError

_KILLS = 300
# It spends about half of its training time on checkpoints, of both kinds.
_FLAGS = (*SMALL, "--compressor", "topk", "--checkpoint-every", 25, "--checkpoint-seconds", 0.02)
_START_SECONDS, _TRAINING_SECONDS = 2.0, 0.3


def _kill_once(job: Job, draw: random.Random) -> None:
    """During a start, or soon after its first step."""
    job.wait_until(job.ranks)
    if draw.random() < 0.5:
        time.sleep(draw.uniform(0, _START_SECONDS))
    else:
        job.await_training(time.time(), 2)
        time.sleep(draw.uniform(0, _TRAINING_SECONDS))
    ranks = job.ranks()
    send([draw.choice(ranks)], signal.SIGKILL)
    job.wait_until(lambda: not set(ranks) & set(job.ranks()), 30)


def main() -> None:
    draw = random.Random(0)
    with separate_hosts(2) as (hosts, folder):
        job, newest = Job(hosts, folder, *_FLAGS, "--steps", 10**6, "--max-restarts", _KILLS), 0
        for _ in range(_KILLS):
            _kill_once(job, draw)
            before, newest = newest, max(Store(job.disk).steps(), default=0)
            if newest < before:
                raise GradwireError(f"{job.said}The checkpoint of step {before} is lost.")
        job.await_training(time.time(), 2)
        job.process.terminate()
        job.process.wait()
        cut_off, damaged = job.said.count("was cut off"), (job.disk / "damaged").exists()
        steps = max(Store(job.disk).steps()) + 100
        killed = Job(hosts, folder, *_FLAGS, "--steps", steps).weights()
        time.sleep(1)
        left = len(hosts.processes(0) + hosts.processes(1))
    with separate_hosts(2) as (hosts, folder):
        calm = Job(hosts, folder, *_FLAGS[:4], "--steps", steps).weights()
    print(
        f"{_KILLS} kills in {steps:,} steps. {cut_off} starts found a checkpoint that was cut off, "
        f"and {'SOME' if damaged else 'none'} a damaged one. {left} processes were left. The "
        f"weights are {'the same as' if killed == calm else 'OTHER than'} without kills."
    )
