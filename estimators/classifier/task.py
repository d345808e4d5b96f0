"""`--model allcnn`, `mnist` and tf-slim's networks, as the shared loop sees them."""

import functools
from pathlib import Path
from typing import Any, Callable, Dict, Optional, Sequence, Tuple, Type

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.estimators import prediction_table
from gradwire.estimators.classifier.evaluation import ClassifierData, model_input, preprocessing_for
from gradwire.estimators.classifier.model_fn import classifier_model_fn
from gradwire.estimators.classifier.params import check_settings, presets_of
from gradwire.estimators.image_inputs import files_under, record_of
from gradwire.estimators.task import Params, Predictor, Task, TaskData
from gradwire.gathering.members import most_frequent
from gradwire.pipelines.classification.formats import open_images
from gradwire.pipelines.classification.generated import generated_digits, generated_shapes
from gradwire.pipelines.io.image_files import quiet_decoders

_COLUMNS = ("file", "class", "probability")


class ClassifierTask(Task):
    """`for_model` gives the class for one network. Its graph needs the data's `derived_params`."""

    network: str
    headline = ("accuracy",)
    input_params = (
        *("image_size", "input_channels", "preprocessing"),
        *("generated_examples", "generated_held_out"),
    )

    def __init__(self, params: Params) -> None:
        check_settings(self.network, params)
        super().__init__(params)

    @classmethod
    def for_model(cls, model: str) -> Type[Task]:
        return type(cls.__name__, (cls,), {"network": model})

    @classmethod
    def presets(cls) -> Dict[str, Params]:
        return presets_of(cls.network)

    def open_data(self, path: Optional[Path], seed: int, skip_bad_records: bool) -> TaskData:
        """The images and their split do not depend on `seed`, so jobs can be compared."""
        counts = self.params["generated_examples"], self.params["generated_held_out"]
        if path is not None:
            images = open_images(path, skip_bad_records)
        elif self.network == "mnist":
            images = generated_digits(*counts)
        else:
            images = generated_shapes(self.params["image_size"], *counts)
        return ClassifierData(images, self.params, skip_bad_records)

    def model_fn(
        self, features: Any, labels: Any, mode: str, params: Params
    ) -> tf.estimator.EstimatorSpec:
        return classifier_model_fn(features, labels, mode, {**params, "network": self.network})

    def training_inputs(self, batch: Dict[str, tf.Tensor]) -> Tuple[Any, Any]:
        preprocessing = preprocessing_for(self.params, training=True)
        return preprocessing.normalize(batch["image"]), batch["label"]

    def serving_input(self) -> Tuple[tf.Tensor, Any]:
        side, channels = self.params["image_size"], self.params["input_channels"]
        images = tf.placeholder(self.params["input_dtype"], [None, side, side, channels], "images")
        return images, preprocessing_for(self.params, training=False).normalize(images)

    def vote(self, outputs: Sequence[Dict[str, np.ndarray]]) -> Dict[str, np.ndarray]:
        """The most frequent class. The mean probability breaks a tie."""
        probabilities = np.mean([one["probabilities"] for one in outputs], axis=0)
        classes = np.array([one["classes"] for one in outputs])
        support = probabilities[np.arange(len(probabilities)), classes]
        return {"classes": most_frequent(classes, support), "probabilities": probabilities}

    def prediction_jobs(self, path: Path, out: Path) -> Sequence[Callable[[Predictor], Any]]:
        prediction_table.require_replaceable(out, _COLUMNS)
        root, files = files_under(path)
        return [functools.partial(self._predict_file, root, file) for file in files]

    def write_predictions(self, results: Sequence[Any], out: Path) -> None:
        prediction_table.write(out, _COLUMNS, results)

    def _predict_file(self, root: Path, file: Path, predictor: Predictor) -> prediction_table.Row:
        record = record_of(file)
        with quiet_decoders():
            outputs = predictor(model_input(record, self.params)[None])
        label = outputs["classes"][0]
        probability = round(float(outputs["probabilities"][0, label]), 6)
        return file.relative_to(root).as_posix(), self.params["class_names"][label], probability
