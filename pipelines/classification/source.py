"""Labelled images as training examples."""

from typing import Dict

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.pipelines.classification.labelled import LabelledImages, StoredExample
from gradwire.pipelines.classification.preprocessing import Preprocessing
from gradwire.pipelines.source import ExampleSource


class ImageSource(ExampleSource):
    """Gives an `image` in the type it is stored in, which `finish` normalizes, and a `label`."""

    def __init__(self, images: LabelledImages, preprocessing: Preprocessing) -> None:
        self.images = images
        self.preprocessing = preprocessing
        size = preprocessing.size
        self.signature = {
            "image": (images.dtype, (size, size, preprocessing.channels)),
            "label": (np.dtype(np.int64), ()),
        }

    def __len__(self) -> int:
        return len(self.images)

    def load(self, index: int, seed: int) -> Dict[str, np.ndarray]:
        record = self.images.read(index)
        image = self.preprocessing.apply(record, seed)
        return {"image": image, "label": np.array(record.label, np.int64)}

    def read(self, index: int) -> StoredExample:
        return self.images.read(index)

    def finish(self, batch: Dict[str, tf.Tensor]) -> Dict[str, tf.Tensor]:
        return {**batch, "image": self.preprocessing.normalize_quickly(batch["image"])}
