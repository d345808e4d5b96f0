"""Trains the U-Net without clipping, and scores its Dice on defective held-out images on the way.

Run on all ranks as `-m gradwire.benchmarks.dice_run OUT.json DATA ROW`, with a row of `compare`.
"""

import contextlib
import dataclasses
import functools
import json
import statistics
import sys
from pathlib import Path
from typing import List, Optional, Tuple

import gradwire.tensorflow as hvd
from gradwire.estimators.unet.operating_point import OperatingPoint
from gradwire.estimators.unet.tiles import Tiler
from gradwire.jobs.comparison import Row
from gradwire.jobs.request import JobFlags
from gradwire.jobs.spec import resolve
from gradwire.jobs.stored import FIRST_UNET_RECIPE
from gradwire.models.segmentation_metrics import PixelCounts
from gradwire.pipelines.layout import Split
from gradwire.pipelines.order import Order
from gradwire.pipelines.segmentation.samples import DEFECT_LEVEL, Sample
from gradwire.pipelines.transport.feed import Feed, FeedOptions
from gradwire.training import loop
from gradwire.training.history import Point
from gradwire.training.trained import Model, ModelOptions

EVERY, CLOSELY_UNTIL = 25, 250


def main(out: Path, path: str, row: Row) -> None:
    """Writes the step, the seconds of training and the Dice of each evaluation."""
    hvd.init()
    recipe = JobFlags(set={key: str(value) for key, value in FIRST_UNET_RECIPE.items()})
    spec = resolve(dataclasses.replace(row.applied_to(recipe), ratio=row.ratio))
    spec.use_kernels()
    task = spec.task()
    model_dir, data = out.parent / "job", task.open_data(Path(path), False)
    # Clean images do not enter this Dice, and take most of an evaluation's time.
    defective = [sample for sample in data.held_out if sample.defective]
    seconds: List[float] = []
    curve: List[Tuple[int, float, float]] = []

    def on_step(point: Point, last_step: Optional[int]) -> None:
        seconds.append(point.seconds)

    def dice_of(model: Model, sample: Sample) -> float:
        image, mask = sample.load()
        flagged = OperatingPoint().flagged(Tiler(model, task.params).predict(image).probabilities)
        return float(PixelCounts.of(flagged, mask >= DEFECT_LEVEL).dice())

    def evaluate(step: int, is_wanted: bool) -> None:
        if step <= CLOSELY_UNTIL or step == task.params["steps"]:
            with Model(task, model_dir, ModelOptions(lambda: data)) as model:
                scores = model.map(functools.partial(dice_of, model), defective)
            curve.append((step, sum(seconds), statistics.mean(scores)))

    plan = loop.Plan(model_dir, checkpoint_every=EVERY, on_step=on_step, evaluate=evaluate)
    order = Order(task.params["seed"], task.params["batch_size"])
    with contextlib.closing(Feed(data.training, order, Split(hvd.size()), FeedOptions())) as feed:
        loop.train(task, data, feed, plan)
    if hvd.rank() == 0:
        print(f"{row}: Dice {curve[-1][2]:.3f} after {sum(seconds):.1f} s", flush=True)
        out.write_text(json.dumps(curve))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], Row.parse(sys.argv[3]))
