"""Evaluation of a classifier on held-out images, and its pictures for the report."""

import math
import unicodedata
from typing import Any, Dict, List, Mapping, NamedTuple, Sequence, Tuple

import numpy as np

from gradwire.errors import DataError
from gradwire.estimators.classifier.model_fn import TOP
from gradwire.pipelines.classification.labelled import ImageSet, StoredExample
from gradwire.pipelines.classification.preprocessing import Preprocessing
from gradwire.training.task import Evaluation, Metrics, Picture, TrainedModel

_PIXELS_PER_CHUNK = 2**18
_LARGEST_CHUNK = 100
_PICTURED = 6
_LISTED_CLASSES = 5


def preprocessing_for(params: Mapping[str, Any], training: bool) -> Preprocessing:
    return Preprocessing(
        params["preprocessing"], params["image_size"], params["input_channels"], training
    )


def chunk_size_for(params: Mapping[str, Any]) -> int:
    return int(min(_LARGEST_CHUNK, _PIXELS_PER_CHUNK // params["image_size"] ** 2 or 1))


def model_input(record: StoredExample, params: Mapping[str, Any]) -> np.ndarray:
    """The pixels that the trained model takes for one record."""
    pixels = preprocessing_for(params, training=False).apply(record, 0)
    if pixels.dtype == np.uint8 and params["input_dtype"] != "uint8":
        return pixels.astype(np.float32) / 255
    return pixels


class Score(NamedTuple):
    place: int
    label: int
    predicted: int
    probability: float
    is_in_top: bool
    cross_entropy: float


class HeldOutImages:
    """If `params` are a trained model's, the classes are matched to its own by name."""

    def __init__(self, images: ImageSet, params: Mapping[str, Any]) -> None:
        self._held_out, self._params, self._names = images.held_out, params, params["class_names"]
        self._model_labels = _matched_by_name(images.class_names, self._names)
        if not np.can_cast(images.held_out.dtype, params["input_dtype"]):
            raise DataError(
                "The model was trained on 8-bit pixels, but these images hold other values: "
                f"{images.description}."
            )

    def evaluate(self, model: TrainedModel) -> Evaluation:
        def score(examples: List[Tuple[int, np.ndarray, int]]) -> List[Score]:
            places, pixels, labels = zip(*examples)
            outputs = model(np.stack(pixels))
            classes = outputs["classes"].tolist()
            return list(map(_score, places, labels, classes, outputs["probabilities"]))

        places, together = range(len(self._held_out)), chunk_size_for(self._params)
        scores = model.map_batches(lambda at: (at, *self._load(at)), score, places, together)
        return Evaluation(self._metrics(scores), self._pictures(scores) if model.is_first else [])

    def _metrics(self, scores: Sequence[Score]) -> Metrics:
        columns: Dict[str, Sequence[float]] = {
            "accuracy": [score.predicted == score.label for score in scores]
        }
        if len(self._names) > TOP:
            columns["top_5_accuracy"] = [score.is_in_top for score in scores]
        columns["cross_entropy"] = [score.cross_entropy for score in scores]
        means = {name: np.mean(values) if values else math.nan for name, values in columns.items()}
        return {name: float(mean) if np.isfinite(mean) else None for name, mean in means.items()}

    def _pictures(self, scores: Sequence[Score]) -> List[Picture]:
        """Right and wrong examples, each from the most confident prediction to the least."""
        pictures = []
        for title, is_right in (("Right", True), ("Wrong", False)):
            found = [one for one in scores if (one.predicted == one.label) == is_right]
            found.sort(key=lambda score: -score.probability)
            if found:
                places = np.linspace(0, len(found) - 1, min(_PICTURED, len(found))).astype(int)
                panels = dict(self._panel(found[place]) for place in places)
                caption = (
                    f"{title}: {len(found):,} of {len(scores):,}, from most to least confident"
                )
                pictures.append(Picture(caption, panels))
        return pictures

    def _panel(self, score: Score) -> Tuple[str, np.ndarray]:
        pixels, label = self._load(score.place)
        if pixels.dtype != np.uint8:
            pixels = np.interp(pixels, (pixels.min(), pixels.max()), (0, 255)).astype(np.uint8)
        title = (
            f"#{score.place}: {self._names[label]}, predicted "
            f"{self._names[score.predicted]} ({score.probability:.0%})"
        )
        return title, pixels

    def _load(self, index: int) -> Tuple[np.ndarray, int]:
        record = self._held_out.read(index)
        return model_input(record, self._params), self._model_labels[record.label]


def _score(place: int, label: int, predicted: int, probabilities: np.ndarray) -> Score:
    # An ensemble's vote need not be the most probable class, and still comes first.
    others = [one for one in np.argsort(-probabilities, kind="stable")[:TOP] if one != predicted]
    is_in_top = label in [predicted, *others][:TOP]
    cross_entropy = -math.log(np.maximum(probabilities[label], np.finfo(np.float32).tiny))
    return Score(place, label, predicted, float(probabilities[predicted]), is_in_top, cross_entropy)


def _matched_by_name(of_data: Sequence[str], of_model: Sequence[str]) -> List[int]:
    """The model's label for each of the data's."""
    if list(of_data) == list(of_model):
        return list(range(len(of_data)))
    of_data, of_model = (
        [unicodedata.normalize("NFC", name) for name in names] for names in (of_data, of_model)
    )
    labels = {name: label for label, name in enumerate(of_model)}
    unknown = [name for name in of_data if name not in labels]
    if unknown:
        raise DataError(
            f"The data has classes that the model was not trained on: {_some(unknown)}. The "
            f"model's are {_some(of_model)}. To train on this data, choose another --model-dir."
        )
    if len(labels) < len(of_model):
        raise DataError("The data has other classes, and the model's names are not unique.")
    return [labels[name] for name in of_data]


def _some(names: Sequence[str]) -> str:
    more = len(names) - _LISTED_CLASSES
    return ", ".join(map(repr, names[:_LISTED_CLASSES])) + (f" and {more} more" if more > 0 else "")
