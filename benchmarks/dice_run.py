"""Trains the default U-Net job until its Dice on the defective held-out images is high enough.

Run on all ranks as `-m gradwire.benchmarks.dice_run OUT.json DATA COMPRESSOR SEED`.
"""

import contextlib
import json
import sys
from pathlib import Path
from typing import List, Optional

import gradwire.tensorflow as hvd
from gradwire.estimators.loop import training
from gradwire.estimators.loop.history import Point
from gradwire.estimators.loop.trained import Model, Use
from gradwire.jobs.request import JobFlags
from gradwire.jobs.spec import resolve
from gradwire.pipelines.layout import Split
from gradwire.pipelines.order import Order
from gradwire.pipelines.transport.feed import Feed, FeedOptions

DICE, EVERY, MOST_STEPS = 0.60, 25, 1000


class _Reached(Exception):
    pass


def main(out: Path, path: str, compressor: str, seed: int) -> None:
    hvd.init()
    task = resolve(JobFlags(compressor=compressor, seed=seed, steps=MOST_STEPS)).task()
    model_dir, data = out.parent / "job", task.open_data(Path(path), False)
    # Clean images do not enter this Dice, and take most of an evaluation's time.
    data.held_out = [sample for sample in data.held_out if sample.defective]
    seconds: List[float] = []

    def on_step(point: Point, last_step: Optional[int]) -> None:
        seconds.append(point.seconds)

    def evaluate(step: int, is_wanted: bool) -> None:
        with Model(task, model_dir, Use(lambda: data)) as model:
            dice = task.evaluate(model).metrics["dice_defective"]
        if hvd.rank() == 0:
            print(f"{compressor}, seed {seed}, step {step}: Dice {dice:.3f}", flush=True)
            out.write_text(json.dumps([step, sum(seconds), dice]))
        if dice is not None and dice >= DICE:
            raise _Reached

    plan = training.Plan(model_dir, checkpoint_every=EVERY, on_step=on_step, evaluate=evaluate)
    order = Order(seed, task.params["batch_size"])
    feed = Feed(data.training, order, Split(hvd.size()), FeedOptions())
    with contextlib.closing(feed), contextlib.suppress(_Reached):
        training.train(task, data, feed, plan)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]))
