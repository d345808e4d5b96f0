"""`--model allcnn`, `mnist` and tf-slim's networks: a task class of each name."""

import functools
from pathlib import Path
from typing import Any, Dict, List, Optional, Sequence, Tuple, Type

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.errors import DataError
from gradwire.estimators.classifier.evaluation import (
    HeldOutImages,
    chunk_size_for,
    model_input,
    preprocessing_for,
)
from gradwire.estimators.classifier.model_fn import classifier_model_fn, rate_factor
from gradwire.estimators.classifier.params import declared_for
from gradwire.estimators.image_inputs import ImageTask, predict_files, served_as
from gradwire.gathering.members import most_frequent
from gradwire.models.classifiers import CLASSIFIERS
from gradwire.pipelines.classification.formats import open_images
from gradwire.pipelines.classification.generated import generated_digits, generated_shapes
from gradwire.pipelines.classification.preprocessing import ImageSource
from gradwire.training import prediction_table
from gradwire.training.params import Params
from gradwire.training.task import Evaluation, Outputs, TaskData, TrainedModel


class ClassifierTask(ImageTask):
    network: str
    METRICS = {"accuracy": "max"}

    def open_data(self, path: Optional[Path], skip_bad_records: bool) -> TaskData:
        """The images and their split do not depend on the seed, so jobs can be compared."""
        counts = self.params["generated_examples"], self.params["generated_held_out"]
        if path is not None:
            images = open_images(path, skip_bad_records, self.conventions)
        elif self.network == "mnist":
            images = generated_digits(*counts)
        else:
            images = generated_shapes(self.params["image_size"], *counts)
        if len(images.class_names) < 2 and "class_names" not in self.params:
            raise DataError(f"A classifier needs two classes or more. Found {images.description}.")
        derived = {
            "num_classes": len(images.class_names),
            "class_names": list(images.class_names),
            "input_dtype": np.result_type(images.training.dtype, images.held_out.dtype).name,
            **images.conventions.derived_params(),
        }
        return TaskData(
            ImageSource(images.training, preprocessing_for(self.params, training=True)),
            HeldOutImages(images, {**derived, **self.params}),
            images.description,
            images.fingerprint,
            images.skipped,
            derived,
        )

    def model_fn(
        self, features: Any, labels: Any, mode: str, params: Params
    ) -> tf.estimator.EstimatorSpec:
        return classifier_model_fn(features, labels, mode, {**params, "network": self.network})

    def learning_rate_factor(self) -> float:
        return rate_factor(self.params)

    def model_inputs(self, batch: Dict[str, tf.Tensor]) -> Tuple[Any, Any]:
        return batch["image"], batch["label"]

    def serving_input_receiver_fn(self) -> Any:
        side, channels = self.params["image_size"], self.params["input_channels"]
        images, pixels = self.served_images(
            self.params["input_dtype"], [None, side, side, channels]
        )
        return served_as(images, preprocessing_for(self.params, training=False).normalize(pixels))

    def vote(self, outputs: Sequence[Outputs]) -> Outputs:
        """The most frequent class. The mean probability breaks a tie."""
        probabilities = np.mean([one["probabilities"] for one in outputs], axis=0)
        classes = np.array([one["classes"] for one in outputs])
        support = probabilities[np.arange(len(probabilities)), classes]
        return {"classes": most_frequent(classes, support), "probabilities": probabilities}

    def evaluate(self, model: TrainedModel) -> Evaluation:
        held_out: HeldOutImages = model.open_data().held_out
        return held_out.evaluate(model)

    def predict(self, model: TrainedModel, path: Optional[Path], out: Path) -> int:
        def classify(images: np.ndarray) -> List[prediction_table.Row]:
            outputs, names = model(images), self.params["class_names"]
            return [
                (names[label], round(float(probabilities[label]), 6))
                for label, probabilities in zip(outputs["classes"], outputs["probabilities"])
            ]

        pixels_of = functools.partial(model_input, params=self.params)
        columns, together = ["class", "probability"], chunk_size_for(self.params)
        return predict_files(model, path, out, columns, pixels_of, classify, together)


def _task_for(network: str) -> Type[ClassifierTask]:
    params, presets = declared_for(network)
    members = {"network": network, "PARAMS": params, "PRESETS": presets}
    return type(network, (ClassifierTask,), members)


globals().update({network: _task_for(network) for network in CLASSIFIERS})
