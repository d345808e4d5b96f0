"""Runs small jobs through the command line."""

import json

from tests.pipelines.image_sets import write_pairs
from tests.ranks import CHECKOUT, run_cli

# The number of threads changes the weights, so it must not follow the number of ranks.
ONE_THREAD = {"TF_NUM_INTRAOP_THREADS": "1"}
SMALL = ("--model", "unet", "--set", "crop_size=16", "--set", "crops_per_image=2")

# For what a job does whatever its model.
WAVES = ("--model", f"{CHECKOUT}/examples/waves.py:Waves", "--steps", 200, "--precision", "fp16")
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


def result_in(folder):
    return json.loads((folder / "result.json").read_text())
