"""A flow's training images, and its bits per dimension on the held-out ones."""

from typing import Any, Dict, List, Mapping, Optional, Sequence, Union

import numpy as np

from gradwire.errors import DataError
from gradwire.estimators.image_grid import tiled
from gradwire.estimators.task import Picture, Predictor, Score, TaskData
from gradwire.pipelines.classification.labelled import ImageSet
from gradwire.pipelines.unlabelled.source import PixelSource, shape_for

_VALUES_PER_CHUNK = 32 * 32 * 32 * 3
_LARGEST_CHUNK = 32
_PICTURED = 16


def chunk_size_for(shape: Sequence[int]) -> int:
    return min(_LARGEST_CHUNK, _VALUES_PER_CHUNK // int(np.prod(shape)) or 1)


def finite_or_none(value: float) -> Optional[float]:
    return float(value) if np.isfinite(value) else None


class FlowData(TaskData):
    """If `params` are a trained model's, the images are fitted to its `image_shape`."""

    def __init__(self, images: ImageSet, params: Mapping[str, Any], skip_bad_records: bool) -> None:
        own = shape_for(images.training, params["image_size"], params["input_channels"])
        shape = [int(side) for side in params.get("image_shape", own)]
        self.description = "{}; modelled at {} x {} x {}".format(images.description, *shape)
        self.fingerprint = images.fingerprint
        self.skipped = images.skipped
        self.training = PixelSource(images.training, shape)
        self.num_held_out = len(images.held_out)
        self.chunk_size = chunk_size_for(shape)
        self.derived_params = {"image_shape": shape}
        self._held_out, self._skips = PixelSource(images.held_out, shape), skip_bad_records

    def held_out_image(self, index: int) -> np.ndarray:
        return self._held_out.load(index, 0)["image"]

    def score_chunk(self, indices: range, predictor: Predictor) -> List[Union[Score, str]]:
        outcomes: Dict[int, Union[Score, str]] = {}
        images = {}
        for index in indices:
            try:
                images[index] = self.held_out_image(index)
            except DataError as error:
                if not self._skips:
                    raise DataError(f"{error} `--on-bad-record skip` passes over it.") from None
                outcomes[index] = str(error)
        if images:
            bits = predictor(np.stack(list(images.values())))["bits_per_dim"].tolist()
            for index, value in zip(images, bits):
                outcomes[index] = {"index": index, "bits_per_dim": value}
        return [outcomes[index] for index in indices]

    def metrics(self, scores: Sequence[Score]) -> Dict[str, Optional[float]]:
        bits = [score["bits_per_dim"] for score in scores]
        return {
            "bits_per_dim": finite_or_none(np.mean(bits)) if bits else None,
            "held_out_images": len(bits),
        }

    def pictures(self, scores: Sequence[Score], predictor: Predictor) -> List[Picture]:
        ranked = sorted(scores, key=lambda score: score["bits_per_dim"])
        count = min(_PICTURED, len(ranked) // 3 or len(ranked))
        middle = (len(ranked) - count) // 2
        starts = {"Most likely": 0, "Typical": middle, "Least likely": len(ranked) - count}
        panels = {}
        for title, start in starts.items() if ranked else ():
            chosen = ranked[start : start + count]
            bits = np.mean([score["bits_per_dim"] for score in chosen])
            images = np.stack([self.held_out_image(score["index"]) for score in chosen])
            panels[f"{title}: {bits:.2f} bits/dim"] = tiled(images)
        return [Picture("Held-out images", panels)] if panels else []
