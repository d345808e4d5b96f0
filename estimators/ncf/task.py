"""`--model ncf`, as the shared loop sees it."""

from pathlib import Path
from typing import Any, Dict, Optional, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.errors import DataError
from gradwire.estimators import prediction_table
from gradwire.estimators.ncf.evaluation import COLUMNS, RatingData
from gradwire.estimators.ncf.model_fn import ncf_model_fn
from gradwire.estimators.ncf.params import PRESETS, READING, check_model
from gradwire.estimators.task import Params, Task, TaskData
from gradwire.pipelines.ratings.generated import generated_ratings
from gradwire.pipelines.ratings.reading import read_ratings
from gradwire.pipelines.ratings.split import leave_latest_out


class NCFTask(Task):
    """Its graph needs the data's `derived_params`."""

    headline = ("hit_rate", "ndcg")
    input_params = (
        *("train_negatives", "eval_negatives", "top_k", "min_ratings", *READING),
        *("generated_users", "generated_items"),
    )
    predicts_for_its_data = True

    def __init__(self, params: Params) -> None:
        check_model(params)
        super().__init__(params)

    @classmethod
    def presets(cls) -> Dict[str, Params]:
        return {name: dict(params) for name, params in PRESETS.items()}

    def open_data(self, path: Optional[Path], seed: int, skip_bad_records: bool) -> TaskData:
        """The split and the evaluation's negatives do not depend on `seed`."""
        params = self.params
        if path is None:
            ratings = generated_ratings(params["generated_users"], params["generated_items"])
        else:
            reading = {key: params[key] for key in READING if key in params}
            ratings = read_ratings(path, skip_bad_records, **reading)
        data = RatingData(leave_latest_out(ratings, params["min_ratings"]), params)
        # A row of an embedding means a user or an item only under the numbering it was trained on.
        if params.get("ratings_fingerprint", data.fingerprint) != data.fingerprint:
            raise DataError(
                f"{ratings.origin}: the model was trained on other data, or with other settings "
                "for reading it, and knows only those users and items. Name the original ratings "
                "with --data, or train on these in another --model-dir."
            )
        return data

    def model_fn(
        self, features: Any, labels: Any, mode: str, params: Params
    ) -> tf.estimator.EstimatorSpec:
        params = {**params, "val_batch_size": params["eval_negatives"] + 1}
        grace = params.get("grace") or {}
        if grace.get("compressor") == "topk" and (params.get("sync") or "sgd") == "sgd":
            # A weight's gradient arrives in rare bursts, for which Adam takes shorter steps.
            params["learning_rate"] /= grace["compress_ratio"] ** params["topk_rate_exponent"]
        return ncf_model_fn(features, labels, mode, params)

    def training_inputs(self, batch: Dict[str, tf.Tensor]) -> Tuple[Any, Any]:
        return {"user": batch["user"], "item": batch["item"]}, batch["label"]

    def serving_input(self) -> Tuple[tf.Tensor, Any]:
        pairs = tf.placeholder(tf.int32, [None, 2], "pairs")
        return pairs, {"user": pairs[:, 0], "item": pairs[:, 1]}

    def vote(self, outputs: Sequence[Dict[str, np.ndarray]]) -> Dict[str, np.ndarray]:
        """The median, which passes a threshold when most members do."""
        return {name: np.median([one[name] for one in outputs], axis=0) for name in outputs[0]}

    def write_predictions(self, results: Sequence[Any], out: Path) -> None:
        prediction_table.write(out, COLUMNS, [row for rows in results for row in rows])
