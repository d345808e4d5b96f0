"""Evaluation of a classifier on held-out images, and its pictures for the report."""

import math
from typing import Any, Dict, List, Mapping, Optional, Sequence, Tuple, Union

import numpy as np

from gradwire.errors import DataError
from gradwire.estimators.classifier.model_fn import TOP
from gradwire.estimators.task import Picture, Predictor, Score, TaskData
from gradwire.pipelines.classification.labelled import ImageSet, Record
from gradwire.pipelines.classification.preprocessing import Preprocessing
from gradwire.pipelines.classification.source import ImageSource

_PIXELS_PER_CHUNK = 2**18
_LARGEST_CHUNK = 100
_PICTURED = 6
_LISTED_CLASSES = 5


def preprocessing_for(params: Mapping[str, Any], training: bool) -> Preprocessing:
    return Preprocessing(
        params["preprocessing"], params["image_size"], params["input_channels"], training
    )


def model_input(record: Record, params: Mapping[str, Any]) -> np.ndarray:
    """The pixels that the trained model takes for one record."""
    pixels = preprocessing_for(params, training=False).apply(record, 0)
    if pixels.dtype == np.uint8 and params["input_dtype"] != "uint8":
        return pixels.astype(np.float32) / 255
    return pixels


class ClassifierData(TaskData):
    """If `params` are a trained model's, the held-out classes are matched to its own by name."""

    def __init__(self, images: ImageSet, params: Mapping[str, Any], skip_bad_records: bool) -> None:
        if len(images.class_names) < 2 and "class_names" not in params:
            raise DataError(f"A classifier needs two classes or more. Found {images.description}.")
        self.description = images.description
        self.fingerprint = images.fingerprint
        self.skipped = images.skipped
        self.training = ImageSource(images.training, preprocessing_for(params, training=True))
        self.num_held_out = len(images.held_out)
        self.chunk_size = min(_LARGEST_CHUNK, _PIXELS_PER_CHUNK // params["image_size"] ** 2 or 1)
        self.derived_params = {
            "num_classes": len(images.class_names),
            "class_names": list(images.class_names),
            "input_dtype": np.result_type(images.training.dtype, images.held_out.dtype).name,
        }
        self._held_out, self._skips = images.held_out, skip_bad_records
        self._params = {**self.derived_params, **params}
        self._names = self._params["class_names"]
        self._model_labels = _matched_by_name(images.class_names, self._names)
        if not np.can_cast(images.held_out.dtype, self._params["input_dtype"]):
            raise DataError(
                "The model was trained on 8-bit pixels, but these images hold other values: "
                f"{images.description}."
            )

    def score_chunk(self, indices: range, predictor: Predictor) -> List[Union[Score, str]]:
        outcomes: Dict[int, Union[Score, str]] = {}
        examples = {}
        for index in indices:
            try:
                examples[index] = self._load(index)
            except DataError as error:
                if not self._skips:
                    raise DataError(f"{error} `--on-bad-record skip` passes over it.") from None
                outcomes[index] = str(error)
        if examples:
            outputs = predictor(np.stack([pixels for pixels, _ in examples.values()]))
            rows = zip(examples.items(), outputs["classes"].tolist(), outputs["probabilities"])
            for (index, (_, label)), predicted, probabilities in rows:
                outcomes[index] = _score(index, label, predicted, probabilities)
        return [outcomes[index] for index in indices]

    def metrics(self, scores: Sequence[Score]) -> Dict[str, Optional[float]]:
        columns = {"accuracy": [score["predicted"] == score["label"] for score in scores]}
        if len(self._names) > TOP:
            columns["top_5_accuracy"] = [score["is_in_top"] for score in scores]
        columns["cross_entropy"] = [score["cross_entropy"] for score in scores]
        means = {name: np.mean(values) if values else math.nan for name, values in columns.items()}
        return {name: float(mean) if np.isfinite(mean) else None for name, mean in means.items()}

    def pictures(self, scores: Sequence[Score], predictor: Predictor) -> List[Picture]:
        """Right and wrong examples, each from the most confident prediction to the least."""
        pictures = []
        for title, is_right in (("Right", True), ("Wrong", False)):
            found = [one for one in scores if (one["predicted"] == one["label"]) == is_right]
            found.sort(key=lambda score: -score["probability"])
            if found:
                places = np.linspace(0, len(found) - 1, min(_PICTURED, len(found))).astype(int)
                panels = dict(self._panel(found[place]) for place in places)
                caption = (
                    f"{title}: {len(found):,} of {len(scores):,}, from most to least confident"
                )
                pictures.append(Picture(caption, panels))
        return pictures

    def _panel(self, score: Score) -> Tuple[str, np.ndarray]:
        pixels, label = self._load(score["index"])
        if pixels.dtype != np.uint8:
            pixels = np.interp(pixels, (pixels.min(), pixels.max()), (0, 255)).astype(np.uint8)
        title = (
            f"#{score['index']}: {self._names[label]}, predicted "
            f"{self._names[score['predicted']]} ({score['probability']:.0%})"
        )
        return title, pixels

    def _load(self, index: int) -> Tuple[np.ndarray, int]:
        record = self._held_out.read(index)
        return model_input(record, self._params), self._model_labels[record.label]


def _score(index: int, label: int, predicted: int, probabilities: np.ndarray) -> Score:
    # An ensemble's vote need not be the most probable class, and still comes first.
    others = [one for one in np.argsort(-probabilities, kind="stable")[:TOP] if one != predicted]
    return {
        "index": index,
        "label": label,
        "predicted": predicted,
        "probability": float(probabilities[predicted]),
        "is_in_top": label in [predicted, *others][:TOP],
        "cross_entropy": -math.log(np.maximum(probabilities[label], np.finfo(np.float32).tiny)),
    }


def _matched_by_name(of_data: Sequence[str], of_model: Sequence[str]) -> List[int]:
    """The model's label for each of the data's."""
    if list(of_data) == list(of_model):
        return list(range(len(of_data)))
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
