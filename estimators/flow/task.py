"""`--model flow`, as the shared loop sees it."""

import contextlib
import functools
import math
from pathlib import Path
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple, cast

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group
from gradwire.errors import DataError
from gradwire.estimators import prediction_table
from gradwire.estimators.flow.evaluation import FlowData, finite_or_none
from gradwire.estimators.flow.model_fn import FlowSignals, flow_model_fn
from gradwire.estimators.flow.params import PRESETS, check_settings
from gradwire.estimators.flow.trained import TrainedFlow
from gradwire.estimators.image_grid import tiled
from gradwire.estimators.image_inputs import files_under, record_of
from gradwire.estimators.task import Findings, Params, Picture, Predictor, Score, Task, TaskData
from gradwire.graphs import per_graph
from gradwire.pipelines.io.image_files import quiet_decoders
from gradwire.pipelines.source import ExampleSource
from gradwire.pipelines.unlabelled.folders import open_unlabelled
from gradwire.pipelines.unlabelled.patches import photograph_patches
from gradwire.pipelines.unlabelled.source import fitted

_COLUMNS = ("file", "bits_per_dim")


class FlowTask(Task):
    """Its inference graphs need the data's `derived_params`."""

    headline = ("bits_per_dim", "importance_weighted_bits_per_dim")
    input_params = ("image_size", "input_channels", "training_patches", "held_out_patches")

    def __init__(self, params: Params) -> None:
        check_settings(params)
        super().__init__(params)

    @classmethod
    def presets(cls) -> Dict[str, Params]:
        return {name: dict(params) for name, params in PRESETS.items()}

    def open_data(self, path: Optional[Path], seed: int, skip_bad_records: bool) -> TaskData:
        """The images and their split do not depend on `seed`, so jobs can be compared."""
        if path is not None:
            return FlowData(open_unlabelled(path, skip_bad_records), self.params, skip_bad_records)
        sizes = (self.params[key] for key in ("image_size", "training_patches", "held_out_patches"))
        patches = photograph_patches(*sizes)
        side, channels = self.params["image_size"], self.params["input_channels"]
        params = {"image_shape": [side, side, channels], **self.params}
        return FlowData(patches, params, skip_bad_records)

    def model_fn(
        self, features: Any, labels: Any, mode: str, params: Params
    ) -> tf.estimator.EstimatorSpec:
        # `start` does the hook's work, once the loop knows that there is nothing to resume.
        return flow_model_fn(features, labels, mode, params)._replace(training_hooks=())

    def start(self, session: tf.Session, source: ExampleSource, has_weights: bool) -> None:
        initialization = per_graph(FlowSignals).initialization
        if has_weights:
            initialization.mark_done(session)
            return
        images: List[np.ndarray] = []
        order = np.random.RandomState(self.params["seed"] % 2**32).permutation(len(source))
        for index in order if Group().rank == 0 else ():
            # The pipeline reports a bad record, or skips it, when its turn comes.
            with contextlib.suppress(DataError):
                images.append(source.load(int(index), 0)["image"])
            if len(images) == initialization.size:
                break
        initialization.run(session, images)

    def training_inputs(self, batch: Dict[str, tf.Tensor]) -> Tuple[Any, Any]:
        return batch["image"], None

    def serving_input(self) -> Tuple[tf.Tensor, Any]:
        images = tf.placeholder(tf.uint8, [None, *self.params["image_shape"]], "images")
        return images, images

    def vote(self, outputs: Sequence[Dict[str, np.ndarray]]) -> Dict[str, np.ndarray]:
        """The even mixture of the members' distributions."""
        nats = [one["bits_per_dim"].astype(np.float64) * -self._nats_per_bit for one in outputs]
        return {"bits_per_dim": _mixture(nats) / -self._nats_per_bit}

    def examine(
        self,
        data: TaskData,
        scores: Sequence[Score],
        members: Sequence[Tuple[Task, Path]],
        is_thorough: bool,
    ) -> Findings:
        """The inversion error, samples of the first member, and if thorough the weighted bound."""

        def first(count: int) -> List[np.ndarray]:
            return [cast(FlowData, data).held_out_image(one["index"]) for one in scores[:count]]

        params = self.params
        inverted = first(params["inversion_images"])
        weighed = first(params["iw_images"] if is_thorough else 0)
        together = params.get("iw_batch_size", data.chunk_size)
        errors, bounds, pictures = [], [], []
        for number, (member, directory) in enumerate(members):
            with TrainedFlow(member.params, directory) as flow:
                if inverted:
                    errors.append(flow.inversion_error(inverted))
                if weighed:
                    bounds.append(flow.weighted_bounds(weighed, params["iw_samples"], together))
                if number == 0 and params["report_samples"]:
                    grid = tiled(flow.sample(params["report_samples"], params["seed"]))
                    pictures.append(Picture("Samples", {"Generated by the model": grid}))
        metrics: Dict[str, Optional[float]] = {
            "inversion_error": finite_or_none(np.max(errors)) if errors else None,
            "inversion_images": len(inverted),
        }
        for name, nats in zip(("importance_weighted", "single_draw"), zip(*bounds)):
            bits = _mixture(nats).mean() / -self._nats_per_bit
            metrics[f"{name}_bits_per_dim"] = finite_or_none(bits)
        if bounds:
            metrics["importance_weighted_images"] = len(weighed)
        return Findings(metrics, pictures)

    def sample(self, model_dir: Path, count: int, seed: int) -> np.ndarray:
        with TrainedFlow(self.params, model_dir) as flow:
            return flow.sample(count, seed)

    def prediction_jobs(self, path: Path, out: Path) -> Sequence[Callable[[Predictor], Any]]:
        prediction_table.require_replaceable(out, _COLUMNS)
        root, files = files_under(path)
        return [functools.partial(self._predict_file, root, file) for file in files]

    def write_predictions(self, results: Sequence[Any], out: Path) -> None:
        prediction_table.write(out, _COLUMNS, results)

    @property
    def _nats_per_bit(self) -> float:
        """Nats per image, for one bit per dimension."""
        return int(np.prod(self.params["image_shape"])) * math.log(2)

    def _predict_file(self, root: Path, file: Path, predictor: Predictor) -> prediction_table.Row:
        record = record_of(file)
        with quiet_decoders():
            outputs = predictor(fitted(record, self.params["image_shape"])[None])
        return file.relative_to(root).as_posix(), round(float(outputs["bits_per_dim"][0]), 6)


def _mixture(log_likelihoods: Sequence[np.ndarray]) -> np.ndarray:
    return np.logaddexp.reduce(np.array(log_likelihoods), 0) - math.log(len(log_likelihoods))
