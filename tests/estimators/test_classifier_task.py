"""Classifier jobs: their settings, evaluation, predictions and export."""

import csv
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from PIL import Image

import gradwire.tensorflow as hvd
from gradwire.errors import DataError, UsageError
from gradwire.estimators.classifier.evaluation import HeldOutImages
from gradwire.models.classifiers import CLASSIFIERS
from gradwire.pipelines.classification.arrays import ArrayImages
from gradwire.pipelines.classification.generated import generated_digits, generated_shapes
from gradwire.pipelines.classification.labelled import ImageSet
from gradwire.training import trained
from gradwire.training.task import TaskData
from tests.estimators.models import answering, model_of, task_of
from tests.graph_helpers import from_all_ranks, started_session
from tests.jobs.commands import spec_of

pytestmark = pytest.mark.unoptimized

NAMES = ["=1+1", "a,b", 'say "x"', "-", "é", "@f", "g"]
DERIVED = {"num_classes": 7, "class_names": NAMES, "input_dtype": "uint8"}
PIXELS = np.random.RandomState(0).randint(0, 256, (230, 8, 8, 1)).astype(np.uint8)
LABELS = np.arange(230) % 7


class Damaged(ArrayImages):
    def read(self, index):
        if index % 100 == 3:
            raise DataError(f"record {index} is damaged.")
        return super().read(index)


def task_with(**params):
    return task_of("mnist", image_size=8, **DERIVED, **params)


def data_of(images, names=NAMES):
    return TaskData(
        None, HeldOutImages(ImageSet(images, images, names, "", ""), task_with().params)
    )


def save_untrained(task, folder):
    """Returns the saved model's probabilities for PIXELS."""
    with tf.Graph().as_default():
        tf.set_random_seed(0)
        outputs = task.model_fn(PIXELS / np.float32(255), None, "infer", task.params).predictions
        with started_session() as session:
            tf.train.Saver().save(session, f"{folder}/model.ckpt", 0)
            return session.run(outputs["probabilities"])


@pytest.mark.parametrize("preset", ["default", "reference"])
def test_every_preset_is_accepted(preset):
    for name in CLASSIFIERS:
        assert spec_of(model=name, preset=preset).task().network == name


def test_an_image_size_that_cannot_work_is_refused_with_one_that_can():
    with pytest.raises(UsageError, match="image_size is 64; it must be .* from 75 "):
        spec_of(model="inception_v3", set={"image_size": "64"}).task()


def test_what_the_data_decided_cannot_be_set():
    saved = spec_of(model="mnist")
    saved.derived_params.update(DERIVED)
    with pytest.raises(UsageError, match="no such parameter"):
        spec_of(saved, set={"num_classes": "3"})


@pytest.mark.parametrize("images", [generated_digits(20, 20), generated_shapes(32, 20, 20)])
def test_generated_images_repeat_and_the_splits_share_none(images):
    def pixels(split):
        return [split.read(index).image.tobytes() for index in range(20)]

    assert pixels(images.training) == pixels(images.training)
    assert len({*pixels(images.training), *pixels(images.held_out)}) == 40
    assert images.training.read(0).image.shape == images.training.shape


@pytest.mark.ranks(1, 2, 3)
def test_evaluation_on_any_rank_count_is_that_of_one_process(shared_dir):
    task, folder = task_with(), Path(shared_dir) / str(hvd.rank())
    data = data_of(Damaged(PIXELS, LABELS))
    good = np.arange(230) % 100 != 3
    probabilities = save_untrained(task, folder)[good]
    with model_of(task, folder, data, skip=True) as model:
        evaluated = task.evaluate(model)
        with mock.patch.multiple(trained, shard=list, unshard=list):
            alone = task.evaluate(answering(model, task, data, skip=True))

    assert model.skipped == [f"record {index} is damaged." for index in (3, 103, 203)]
    true = probabilities[np.arange(227), LABELS[good]]
    better = (probabilities > true[:, None]).sum(axis=1)
    expected = [np.mean(better == 0), np.mean(better < 5), -np.log(true).mean()]
    assert list(evaluated.metrics.values()) == pytest.approx(expected)
    assert evaluated.metrics == alone.metrics


def always_class_four(images):
    return {"classes": np.full(len(images), 4), "probabilities": np.eye(7)[[4] * len(images)]}


def evaluated_on(data):
    return task_with().evaluate(answering(always_class_four, task_with(), data))


def test_a_bad_held_out_record_fails_unless_it_may_be_skipped():
    with pytest.raises(DataError, match=r"record 3 is damaged.*skip"):
        evaluated_on(data_of(Damaged(PIXELS, LABELS)))


def test_other_classes_are_matched_by_name_or_refused():
    images = ArrayImages(PIXELS[:4], [0, 1, 1, 1])
    metrics, (right, wrong), *_ = evaluated_on(data_of(images, ["g", "e\u0301"]))
    assert metrics["accuracy"] == 0.75
    assert len(right.panels) == 3 and list(wrong.panels) == ["#0: g, predicted é (100%)"]
    with pytest.raises(DataError, match="not trained on: 'cat'"):
        data_of(images, ["g", "cat"])


def test_the_majority_wins_a_vote_and_the_mean_probability_a_tie():
    members = np.array(
        [
            [[0.4, 0.3, 0.3], [0.5, 0.4, 0.1]],
            [[0.4, 0.3, 0.3], [0.0, 0.9, 0.1]],
            [[0.0, 0.0, 1.0], [0.3, 0.3, 0.4]],
        ]
    )
    voted = task_with().vote([{"classes": one.argmax(1), "probabilities": one} for one in members])
    assert voted["classes"].tolist() == [0, 1]
    np.testing.assert_allclose(voted["probabilities"], members.mean(axis=0))


@pytest.mark.ranks(1, 3)
def test_predictions_are_one_table_in_input_order_without_formulas(shared_dir):
    task, folder, out = task_with(), Path(shared_dir) / str(hvd.rank()), Path(shared_dir) / "out"
    probabilities = save_untrained(task, folder)
    (folder / "in").mkdir()
    files = ["2.png", "10.png", "=cmd().png", "a,\n.png"]
    for name, pixels in zip(files, PIXELS):
        Image.fromarray(pixels[..., 0]).save(folder / "in" / name)
    (folder / "in" / "3.png").write_bytes(b"damaged")
    with model_of(task, folder, skip=True) as model:
        written, skipped = task.predict(model, folder / "in", out), model.skipped
    from_all_ranks(None)

    assert written == 4 and len(skipped) == 1 and "3.png" in skipped[0]
    with (out / "predictions.csv").open(newline="", encoding="utf-8") as handle:
        rows = list(csv.DictReader(handle))
    assert [row["file"] for row in rows] == ["2.png", "10.png", "'=cmd().png", "a,\n.png"]
    guarded = ["'=1+1", "a,b", 'say "x"', "'-", "é", "'@f", "g"]
    for row, expected in zip(rows, probabilities):
        assert row["class"] == guarded[expected.argmax()]
        assert float(row["probability"]) == pytest.approx(expected.max(), abs=1e-5)


def test_a_table_of_the_users_own_is_not_replaced(tmp_path):
    (tmp_path / "predictions.csv").write_text("mine\n")
    with pytest.raises(UsageError, match="not an earlier prediction"):
        task_with().predict(model_of(task_with(), tmp_path), tmp_path, tmp_path)


def test_an_export_takes_bytes_and_has_only_stock_ops(tmp_path):
    probabilities = save_untrained(task_with(), tmp_path)
    with model_of(task_with(), tmp_path) as model:
        model.export(tmp_path / "export")
    with tf.Graph().as_default(), tf.Session() as session:
        saved = tf.saved_model.load(session, ["serve"], str(tmp_path / "export"))
        signature = saved.signature_def["serving_default"]
        images, outputs = signature.inputs["images"], signature.outputs["probabilities"]
        exported = session.run(outputs.name, {images.name: PIXELS})
    assert images.dtype == tf.uint8
    assert not [
        node for node in saved.graph_def.node if node.op.startswith(("Horovod", "Gradwire"))
    ]
    np.testing.assert_allclose(exported, probabilities, atol=1e-6)
