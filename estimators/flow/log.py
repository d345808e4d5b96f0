"""The log of `flow.train`, under the keys of Flow++'s own: printed, and added to log.jsonl."""

import json
import math
from pathlib import Path
from typing import Any, Dict, List, Optional

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group
from gradwire.estimators.flow.model_fn import GRADIENT_NORM, LEARNING_RATE
from gradwire.estimators.flow.task import FlowTask
from gradwire.estimators.image_grid import write_png
from gradwire.training.history import Point
from gradwire.training.hooks import LoopHook
from gradwire.training.params import Params
from gradwire.training.task import Evaluation

FILE_NAME = "log.jsonl"


class TrainingLog(tf.train.SessionRunHook, LoopHook):
    """A record of training holds the means over the applied steps since the one before."""

    def __init__(self, directory: Path, every: int, steps_per_epoch: int, total_bs: int) -> None:
        self.records: List[Dict[str, Any]] = []
        self._directory, self._every = directory, every
        self._steps_per_epoch, self._total_bs = steps_per_epoch, total_bs
        self._recent: List[List[float]] = []
        self._norm = self._rate = math.nan

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs:
        return tf.train.SessionRunArgs([f"{GRADIENT_NORM}:0", f"{LEARNING_RATE}:0"])

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: Any) -> None:
        self._norm, self._rate = map(float, run_values.results)

    def after_step(self, point: Point, last_step: Optional[int]) -> None:
        self._recent.append([point.loss, self._norm, point.step_seconds])
        if point.step % self._every == 0:
            bits, norm, seconds = np.mean(self._recent, 0).tolist()
            self._recent = []
            speed = {"fps": self._total_bs / seconds, "sps": 1 / seconds}
            self._add(point.step, bpd=bits, gnorm=norm, lr=self._rate, **speed)

    def validated(self, step: int, evaluated: Evaluation) -> None:
        metrics = evaluated.metrics
        self._add(
            step,
            val_bpd=metrics["bits_per_dim"],
            val_inverr=metrics["inversion_error"],
            num_val_examples=metrics["held_out_images"],
        )
        for picture in evaluated.pictures:
            if picture.caption == "Samples":
                self.sampled(step, *picture.panels.values())

    def sampled(self, step: int, grid: np.ndarray) -> None:
        path = self._directory / f"samples-{step}.png"
        if Group().rank == 0:
            write_png(path, grid)
        self._add(step, samples=str(path))

    def _add(self, step: int, **values: Any) -> None:
        self.records.append({"iter": step, "epoch": step / self._steps_per_epoch, **values})
        if Group().rank == 0:
            line = json.dumps(self.records[-1])
            print(line, flush=True)
            with (self._directory / FILE_NAME).open("a") as file:
                print(line, file=file)


class LoggedFlowTask(FlowTask):
    def __init__(self, params: Params, log: TrainingLog) -> None:
        super().__init__(params)
        self._log = log

    def training_hooks(self) -> List[tf.train.SessionRunHook]:
        return [self._log]
