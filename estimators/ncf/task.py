"""`--model ncf`: recommendations from ratings."""

from pathlib import Path
from typing import Any, Optional, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.errors import DataError
from gradwire.estimators import prediction_table
from gradwire.estimators.ncf import evaluation
from gradwire.estimators.ncf.model_fn import ncf_model_fn
from gradwire.estimators.ncf.params import PARAMS, PRESETS, READING, check_model
from gradwire.estimators.params import Params
from gradwire.estimators.task import Evaluation, Outputs, Task, TaskData, TrainedModel
from gradwire.estimators.train_op import compressor_rate_factor
from gradwire.pipelines.ratings.generated import generated_ratings
from gradwire.pipelines.ratings.negatives import TrainingPairs
from gradwire.pipelines.ratings.reading import read_ratings
from gradwire.pipelines.ratings.split import leave_latest_out

_COLUMNS = ("user", "rank", "item", "score")


class NCFTask(Task):
    PARAMS, PRESETS = PARAMS, PRESETS
    METRICS = {"hit_rate": "max", "ndcg": "max"}

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        check_model(params)

    def open_data(self, path: Optional[Path], skip_bad_records: bool) -> TaskData:
        """The split and the evaluation's negatives do not depend on the seed."""
        params = self.params
        if path is None:
            ratings = generated_ratings(params["generated_users"], params["generated_items"])
        else:
            ratings = read_ratings(path, skip_bad_records, **{key: params[key] for key in READING})
        split = leave_latest_out(ratings, params["min_ratings"])
        fingerprint = split.fingerprint()
        # A row of an embedding means a user or an item only under the numbering it was trained on.
        if params.get("ratings_fingerprint", fingerprint) != fingerprint:
            raise DataError(
                f"{ratings.origin}: the model was trained on other data, or with other settings "
                "for reading it, and knows only those users and items. Name the original ratings "
                "with --data, or train on these in another --model-dir."
            )
        derived = {
            "num_users": len(split.user_ids),
            "num_items": len(split.item_ids),
            "ratings_fingerprint": fingerprint,
        }
        training = TrainingPairs(split, params["train_negatives"])
        return TaskData(training, split, split.description, fingerprint, split.skipped, derived)

    def model_fn(
        self, features: Any, labels: Any, mode: str, params: Params
    ) -> tf.estimator.EstimatorSpec:
        params = {**params, "val_batch_size": params["eval_negatives"] + 1}
        params["learning_rate"] /= self._burstiness()
        return ncf_model_fn(features, labels, mode, params)

    def learning_rate_factor(self) -> float:
        return compressor_rate_factor(self.params) / self._burstiness()

    def serving_input_receiver_fn(self) -> Any:
        pairs = tf.placeholder(tf.int32, [None, 2], "pairs")
        features = {"user": pairs[:, 0], "item": pairs[:, 1]}
        return tf.estimator.export.ServingInputReceiver(features, {"pairs": pairs})

    def vote(self, outputs: Sequence[Outputs]) -> Outputs:
        """The median, which passes a threshold when most members do."""
        return {name: np.median([one[name] for one in outputs], axis=0) for name in outputs[0]}

    def evaluate(self, model: TrainedModel) -> Evaluation:
        split, params = model.open_data().held_out, self.params
        return Evaluation(evaluation.rank(model, split, params["eval_negatives"], params["top_k"]))

    def predict(self, model: TrainedModel, path: Optional[Path], out: Path) -> int:
        """Recommends to each user of the ratings that the model was trained on."""
        prediction_table.require_replaceable(out, _COLUMNS)
        split, top_k = model.open_data().held_out, self.params["top_k"]
        users = range(len(split.user_ids))
        found = model.map(lambda user: evaluation.recommend(model, split, user, top_k), users)
        if model.is_first:
            prediction_table.write(out, _COLUMNS, [row for rows in found for row in rows])
        return len(found)

    def _burstiness(self) -> float:
        """Under top-k a weight's gradient comes in rare bursts, which shortens Adam's steps."""
        grace = self.params.get("grace") or {}
        is_top_k = str(grace.get("compressor")).partition("+")[0] == "topk"
        if not is_top_k or (self.params.get("sync") or "sgd") != "sgd":
            return 1.0
        return float(grace["compress_ratio"] ** self.params["topk_rate_exponent"])
