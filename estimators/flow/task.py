"""`--model flow`: a density model of images, which also generates them."""

import contextlib
import functools
from pathlib import Path
from typing import Any, Dict, List, Optional, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group
from gradwire.errors import DataError
from gradwire.estimators.flow import evaluation
from gradwire.estimators.flow.model_fn import flow_model_fn
from gradwire.estimators.flow.params import PARAMS, PRESETS, check_settings
from gradwire.estimators.flow.trained import TrainedFlow, chunk_size_for
from gradwire.estimators.image_inputs import ImageTask, predict_files, served_as
from gradwire.pipelines.classification.formats import open_unlabelled
from gradwire.pipelines.unlabelled import PixelSource, fitted, photograph_patches, shape_for
from gradwire.training import prediction_table
from gradwire.training.params import Params
from gradwire.training.task import Evaluation, Outputs, TaskData, TrainedModel
from gradwire.training.train_op import compressor_rate_factor


class FlowTask(ImageTask):
    PARAMS, PRESETS = PARAMS, PRESETS
    METRICS = {"bits_per_dim": "min", "importance_weighted_bits_per_dim": "min"}

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        check_settings(params)

    def open_data(self, path: Optional[Path], skip_bad_records: bool) -> TaskData:
        """The split does not depend on the seed. A trained model has the images fitted to it."""
        params = self.params
        side, channels = params["image_size"], params["input_channels"]
        if path is None:
            images = photograph_patches(
                side, params["training_patches"], params["held_out_patches"]
            )
            own: Sequence[int] = (side, side, channels)
        else:
            images = open_unlabelled(path, skip_bad_records, self.conventions)
            own = shape_for(images.training, side, channels)
        shape = [int(length) for length in params.get("image_shape", own)]
        return TaskData(
            PixelSource(images.training, shape),
            PixelSource(images.held_out, shape),
            "{}; modelled at {} x {} x {}".format(images.description, *shape),
            images.fingerprint,
            images.skipped,
            {"image_shape": shape, **images.conventions.derived_params()},
        )

    def learning_rate_factor(self) -> float:
        return compressor_rate_factor(self.params)

    def model_fn(
        self, features: Any, labels: Any, mode: str, params: Params
    ) -> tf.estimator.EstimatorSpec:
        spec = flow_model_fn(features, labels, mode, params)
        if mode == tf.estimator.ModeKeys.TRAIN:
            # `start` does the hook's work, once the loop knows that there is nothing to resume.
            (self._initialization,) = spec.training_hooks
        return spec._replace(training_hooks=())

    def start(self, session: tf.Session, data: Optional[TaskData], has_weights: bool) -> None:
        if has_weights or data is None:
            self._initialization.mark_done(session)
        else:
            self._initialization.run(session, self._first_images(data) if Group().rank == 0 else [])

    def _first_images(self, data: TaskData) -> List[np.ndarray]:
        images: List[np.ndarray] = []
        order = np.random.RandomState(self.params["seed"] % 2**32).permutation(len(data.training))
        for index in order:
            # The pipeline reports a bad record, or skips it, when its turn comes.
            with contextlib.suppress(DataError):
                images.append(data.training.load(int(index), 0)["image"])
            if len(images) == self._initialization.size:
                break
        return images

    def model_inputs(self, batch: Dict[str, tf.Tensor]) -> Tuple[Any, Any]:
        return batch["image"], None

    def serving_input_receiver_fn(self) -> Any:
        return served_as(*self.served_images(tf.uint8, [None, *self.params["image_shape"]]))

    def vote(self, outputs: Sequence[Outputs]) -> Outputs:
        bits = [one["bits_per_dim"] for one in outputs]
        return {"bits_per_dim": evaluation.mixture_bits(bits, self.params["image_shape"])}

    def evaluate(self, model: TrainedModel) -> Evaluation:
        return evaluation.evaluate(model, model.open_data().held_out)

    def predict(self, model: TrainedModel, path: Optional[Path], out: Path) -> int:
        def score(images: np.ndarray) -> List[prediction_table.Row]:
            return [[round(bits, 6)] for bits in model(images)["bits_per_dim"].tolist()]

        shape = self.params["image_shape"]
        pixels_of, together = functools.partial(fitted, shape=shape), chunk_size_for(shape)
        return predict_files(model, path, out, ["bits_per_dim"], pixels_of, score, together)

    def sample(self, model: TrainedModel, count: int, seed: int) -> np.ndarray:
        with TrainedFlow(self.params, model.restore) as flow:
            return flow.sample(count, seed)
