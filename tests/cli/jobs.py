"""Runs small jobs through the command line."""

import json
import time

import psutil

from tests.pipelines.image_sets import write_pairs
from tests.processes import is_running, wait_until
from tests.ranks import CHECKOUT, finish, run_cli, start_cli

# The number of threads changes the weights, so it must not follow the number of ranks.
ONE_THREAD = {"TF_NUM_INTRAOP_THREADS": "1"}
SMALL = ("--model", "unet", "--set", "crop_size=16", "--set", "crops_per_image=2")

# For what a job does whatever its model.
WAVES = ("--model", f"{CHECKOUT}/examples/waves.py:Waves", "--steps", 300, "--precision", "fp16")
WAVES_JOB = (*WAVES, "--compressor", "topk", "--checkpoint-every", 20)


def write_data(folder):
    write_pairs(folder, "images/{}.png", "masks/{}.png", range(20))
    return folder


def train_flags(data, model_dir, *more):
    return (*SMALL, "--compressor", "topk", "--data", data, "--model-dir", model_dir, *more)


def succeed(*args, **options):
    job = run_cli(*args, env=ONE_THREAD, **options)
    assert job.returncode == 0, job.stdout + job.stderr
    return job


def kill_a_rank(flags, model_dir, rank):
    """Starts a job, kills one rank at step 40, and requires all to end soon and to name it."""
    process = start_cli(*flags, env=ONE_THREAD)
    # The second checkpoint has only just been begun.
    wait_until(lambda: list(model_dir.glob("model.ckpt-40.*")), 120)
    family = psutil.Process(process.pid).children(recursive=True)
    (victim,) = [
        each
        for each in family
        if not each.children() and each.environ().get("OMPI_COMM_WORLD_RANK") == str(rank)
    ]
    victim.kill()
    killed_at = time.monotonic()
    killed = finish(process)
    assert time.monotonic() - killed_at < 30
    assert killed.returncode != 0 and f"rank {rank}" in killed.stderr.splitlines()[-1]
    wait_until(lambda: not any(is_running(each.pid) for each in family))


def result_in(folder):
    return json.loads((folder / "result.json").read_text())
