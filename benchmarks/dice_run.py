"""Trains the default U-Net job until its Dice on the defective held-out images is high enough.

Run on all ranks as `-m gradwire.benchmarks.dice_run OUT.json DATA COMPRESSOR SEED`.
"""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any, List

import gradwire.tensorflow as hvd
from gradwire.estimators.loop import inference, training
from gradwire.estimators.loop.history import Point
from gradwire.jobs import spec as job_settings
from gradwire.pipelines.layout import Split
from gradwire.pipelines.order import Order
from gradwire.pipelines.transport.feed import Feed, FeedOptions

DICE, EVERY, MOST_STEPS = 0.60, 25, 1000


class _Reached(Exception):
    pass


def main(out: Path, path: str, compressor: str, seed: int) -> None:
    hvd.init()
    flags = {"compressor": compressor, "seed": seed, "checkpoint_every": EVERY, "steps": MOST_STEPS}
    settings = job_settings.resolve(flags, None)
    task, model_dir = settings.task(), out.parent / "job"
    data: Any = task.open_data(Path(path), seed, False)
    # Clean images do not enter this Dice, and take most of an evaluation's time.
    data._held_out = [sample for sample in data._held_out if sample.defective]
    data.num_held_out, data.pictures = len(data._held_out), lambda *_: []
    seconds: List[float] = []

    def on_step(point: Point, last_step: int) -> None:
        seconds.append(point.seconds)

    def evaluate(step: int, is_wanted: bool) -> None:
        dice = inference.evaluate(task, data, model_dir, lambda *_: None).metrics["dice_defective"]
        if hvd.rank() == 0:
            print(f"{compressor}, seed {seed}, step {step}: Dice {dice:.3f}", flush=True)
            out.write_text(json.dumps([step, sum(seconds), dice]))
        if dice is not None and dice >= DICE:
            raise _Reached

    order = Order(seed, settings.params["batch_size"])
    feed = Feed(data.training, order, Split(hvd.size()), FeedOptions())
    with contextlib.closing(feed), contextlib.suppress(_Reached):
        training.train(task, feed, settings, model_dir, None, on_step, evaluate=evaluate)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]))
