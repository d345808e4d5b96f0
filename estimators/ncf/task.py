"""`--model ncf`: recommendations from ratings."""

from pathlib import Path
from typing import Any, Optional, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.errors import DataError, UsageError, warn
from gradwire.estimators.ncf import evaluation, recommending
from gradwire.estimators.ncf.catalogue import Catalogue, rows_by_id
from gradwire.estimators.ncf.model_fn import ncf_model_fn
from gradwire.estimators.ncf.params import PARAMS, PRESETS, READING, check_model
from gradwire.gathering.values import allgather_object
from gradwire.pipelines.io.conventions import READING_VERSION
from gradwire.pipelines.ratings.negatives import TrainingPairs
from gradwire.pipelines.ratings.reading import read_ratings
from gradwire.pipelines.ratings.split import leave_latest_out
from gradwire.pipelines.ratings.table import generated_ratings, one_spelling
from gradwire.training import prediction_table
from gradwire.training.params import Params
from gradwire.training.task import Evaluation, Outputs, Task, TaskData, TrainedModel, Weights
from gradwire.training.train_op import compressor_rate_factor

_ADDING_IDS = "To add them, run that job's training command once more, with its own ratings."
_TABLES = {"user": "neumf/user_embeddings", "item": "neumf/item_embeddings"}


class NCFTask(Task):
    PARAMS, PRESETS = PARAMS, PRESETS
    METRICS = {"hit_rate": "max", "ndcg": "max"}
    OPTIONS = ("user",)

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        check_model(params)
        self._exported: Optional[Catalogue] = None

    def open_data(self, path: Optional[Path], skip_bad_records: bool) -> TaskData:
        """The split and the evaluation's negatives do not depend on the seed."""
        params, version = self.params, self.params.get("reading_version", READING_VERSION)
        if path is None:
            ratings = generated_ratings(params["generated_users"], params["generated_items"])
        else:
            reading = {key: params[key] for key in READING}
            ratings = read_ratings(path, skip_bad_records, **reading, is_version_1=version == 1)
        split = leave_latest_out(ratings, params["min_ratings"])
        fingerprint = split.fingerprint()
        # A row of an embedding means a user or an item only under the numbering it was trained on.
        if params.get("ratings_fingerprint", fingerprint) != fingerprint:
            raise DataError(
                f"{ratings.origin}: the model was trained on other data, or with other settings "
                "for reading it, and knows only those users and items. Name the original ratings "
                "with --data, or train on these in another --model-dir, with --init-from this one."
            )
        derived = {
            "num_users": len(split.user_ids),
            "num_items": len(split.item_ids),
            "ratings_fingerprint": fingerprint,
        }
        if path is not None:
            derived["reading_version"] = version
        training = TrainingPairs(split, params["train_negatives"])
        return TaskData(training, split, split.description, fingerprint, split.skipped, derived)

    def model_fn(
        self, features: Any, labels: Any, mode: str, params: Params
    ) -> tf.estimator.EstimatorSpec:
        params = {**params, "val_batch_size": params["eval_negatives"] + 1}
        params["learning_rate"] /= self._burstiness()
        spec = ncf_model_fn(features, labels, mode, params)
        if self._exported is None:
            return spec

        def score(users: tf.Tensor, items: tf.Tensor) -> tf.Tensor:
            return ncf_model_fn({"user": users, "item": items}, None, mode, params).predictions[
                "logits"
            ]

        found = recommending.recommend_in_graph(
            score, self._exported, features["user_id"], params["top_k"]
        )
        output = tf.estimator.export.PredictOutput(found)
        return spec._replace(export_outputs={**spec.export_outputs, recommending.SIGNATURE: output})

    def learning_rate_factor(self) -> float:
        return compressor_rate_factor(self.params) / self._burstiness()

    def serving_input_receiver_fn(self) -> Any:
        pairs = tf.placeholder(tf.int32, [None, 2], "pairs")
        features = {"user": pairs[:, 0], "item": pairs[:, 1]}
        features["user_id"] = tf.placeholder(tf.string, [None], "users")
        by_id = {recommending.SIGNATURE: {"users": features["user_id"]}}
        return tf.estimator.export.ServingInputReceiver(features, {"pairs": pairs}, by_id)

    def keep(self, data: Optional[TaskData], folder: Path) -> None:
        assert data is not None
        Catalogue.of(data.held_out).save(folder)

    def match_weights(
        self, saved: Weights, drawn: Weights, data: Optional[TaskData], folder: Path
    ) -> str:
        """Each id takes its row along, and a new one starts from a drawn row."""
        assert data is not None
        before, split, remarks = Catalogue.load(folder), data.held_out, []
        tables = {
            role: [name for name in saved if name.startswith(_TABLES[role])] for role in _TABLES
        }
        if before is None:
            if any(
                len(saved[name]) != len(drawn[name]) for names in tables.values() for name in names
            ):
                raise UsageError(
                    f"{folder} has other users or items, and no ids to match by. {_ADDING_IDS}"
                )
            return f"{folder} has no ids, so its users and items are taken to be these."
        for role, old, new in (
            ("user", before.user_ids, split.user_ids),
            ("item", before.item_ids, split.item_ids),
        ):
            rows = rows_by_id(old)
            sources = np.array([rows.get(name, -1) for name in new])
            is_known = sources >= 0
            for name in tables[role]:
                if saved[name].shape == (len(old), *drawn[name].shape[1:]):
                    saved[name] = np.where(is_known[:, None], saved[name][sources], drawn[name])
                elif len(saved[name]) != len(old):
                    raise DataError(
                        f"The ids in {folder} are not those of its weights. {_ADDING_IDS}"
                    )
            remarks.append(f"{is_known.sum():,} {role}(s) matched by id, {np.sum(~is_known):,} new")
        return f"{'; '.join(remarks)}."

    def before_export(self, model: TrainedModel) -> None:
        saved = _saved_catalogue(model)
        try:
            self._exported = saved or Catalogue.of(model.open_data().held_out)
        except UsageError:
            message = f"{model.folder} has neither ids nor its ratings, so the export takes no ids."
            warn(f"{message} {_ADDING_IDS}")

    def vote(self, outputs: Sequence[Outputs]) -> Outputs:
        """The median, which passes a threshold when most members do."""
        return {name: np.median([one[name] for one in outputs], axis=0) for name in outputs[0]}

    def evaluate(self, model: TrainedModel) -> Evaluation:
        split, params = model.open_data().held_out, self.params
        return Evaluation(evaluation.rank(model, split, params["eval_negatives"], params["top_k"]))

    def predict(self, model: TrainedModel, path: Optional[Path], out: Path) -> int:
        """Recommends to each `--user`, or to every user that the model knows."""
        prediction_table.require_replaceable(out, recommending.COLUMNS)
        if path is not None:
            model.open_data()  # Refuses other ratings than the model's.
        catalogue = _saved_catalogue(model) or Catalogue.of(model.open_data().held_out)
        top_k = self.params["top_k"]
        rows = rows_by_id(catalogue.user_ids)
        asked = [one_spelling(name).strip() for name in model.options.get("user", ())]
        for name in [name for name in asked if name not in rows]:
            warn(f"The user {name!r} is unknown, and gets the popular items.")
        found = model.map(
            lambda name: recommending.recommend(model, catalogue, name, rows.get(name), top_k),
            asked or catalogue.user_ids,
        )
        if model.is_first:
            prediction_table.write(
                out, recommending.COLUMNS, [row for each in found for row in each]
            )
        return len(found)

    def _burstiness(self) -> float:
        """Under top-k a weight's gradient comes in rare bursts, which shortens Adam's steps."""
        grace = self.params.get("grace") or {}
        is_top_k = str(grace.get("compressor")).partition("+")[0] == "topk"
        if not is_top_k or (self.params.get("sync") or "sgd") != "sgd":
            return 1.0
        return float(grace["compress_ratio"] ** self.params["topk_rate_exponent"])


def _saved_catalogue(model: TrainedModel) -> Optional[Catalogue]:
    """None unless all ranks find it, so that all go the same way."""
    saved = Catalogue.load(model.folder)
    return saved if all(allgather_object(saved is not None)) else None
