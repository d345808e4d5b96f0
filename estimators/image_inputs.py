"""What models of images share in taking them in: as features, and as files to predict for."""

from pathlib import Path
from typing import Any, Callable, List, Mapping, Optional, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.errors import DataError, UsageError
from gradwire.pipelines.classification.deep_images import stretched
from gradwire.pipelines.classification.labelled import StoredExample
from gradwire.pipelines.io.binary_files import reading
from gradwire.pipelines.io.conventions import Conventions
from gradwire.pipelines.io.image_files import list_files, quiet_decoders
from gradwire.training import prediction_table
from gradwire.training.task import Task, TrainedModel


class ImageTask(Task):
    """Its export scales deep images as the data's readers do."""

    _is_exported = False

    @property
    def conventions(self) -> Conventions:
        return Conventions.of(self.params)

    def before_export(self, model: TrainedModel) -> None:
        self._is_exported = True

    def served_images(self, dtype: Any, shape: Sequence[Any]) -> Tuple[tf.Tensor, tf.Tensor]:
        """The placeholder `images`, and the pixels of `dtype` that the model gets from it."""
        if not (self._is_exported and self.conventions.value_range):
            images = tf.placeholder(dtype, shape, "images")
            return images, images
        low, high = self.conventions.value_range
        images = tf.placeholder(tf.float32, shape, "images")
        return images, tf.saturate_cast(tf.round((images - low) * (255 / (high - low))), tf.uint8)


def images_of(features: Any) -> tf.Tensor:
    """NHWC images, given alone or under the key "image". Only the batch size may be unknown."""
    if isinstance(features, Mapping):
        if "image" not in features:
            raise UsageError(f'The features need the key "image"; got {", ".join(features)}.')
        features = features["image"]
    images = tf.convert_to_tensor(features)
    if images.shape.ndims != 4 or not images.shape[1:].is_fully_defined():
        raise UsageError(
            f"The images must be NHWC with known sides and channels; got the shape {images.shape}."
        )
    return images


def served_as(inputs: tf.Tensor, features: tf.Tensor) -> Any:
    """A receiver whose one input has the name of the placeholder."""
    return tf.estimator.export.TensorServingInputReceiver(features, {inputs.op.name: inputs})


def require_path(path: Optional[Path]) -> Path:
    if path is None:
        raise UsageError("predict needs --data for this model: the images to work on.")
    return path


def predict_files(
    model: TrainedModel,
    path: Optional[Path],
    out: Path,
    columns: Sequence[str],
    pixels_of: Callable[[StoredExample], np.ndarray],
    predict: Callable[[np.ndarray], Sequence[prediction_table.Row]],
    batch_size: int,
) -> int:
    """Writes predictions.csv, with a row for each image file: its name, and then `columns`."""
    prediction_table.require_replaceable(out, ["file", *columns])
    path = require_path(path)
    with quiet_decoders():
        files = list_files(path).images
    if not files:
        raise DataError(f"{path}: {'has no image files' if path.is_dir() else 'is not an image'}.")
    root = path if path.is_dir() else path.parent

    def load(file: Path) -> Tuple[str, np.ndarray]:
        with reading(file):
            stored = StoredExample(file.read_bytes(), 0, str(file))
        with quiet_decoders():
            record = stretched(stored, Conventions.of(model.params))
            return file.relative_to(root).as_posix(), pixels_of(record)

    def rows_of(images: List[Tuple[str, np.ndarray]]) -> List[prediction_table.Row]:
        names, pixels = zip(*images)
        return [[name, *cells] for name, cells in zip(names, predict(np.stack(pixels)))]

    rows = model.map_batches(load, rows_of, files, batch_size)
    if model.is_first and rows:
        prediction_table.write(out, ["file", *columns], rows)
    return len(rows)
