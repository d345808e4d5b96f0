"""The classifiers' model function."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.errors import UsageError
from gradwire.estimators import classifier_model_fn
from tests.graph_helpers import assert_same_on_all_ranks, from_all_ranks, started_session

SMALL = {"network": "allcnn", "num_classes": 6, "width": 0.05, "learning_rate": 0.01}
TOPK = {"compressor": "topk", "compress_ratio": 0.3}


def striped(count, side=8):
    """Noise with a bright row whose height is the label."""
    labels = np.arange(count) % 6
    images = np.random.RandomState(0).uniform(0, 0.3, (count, side, side, 3)).astype(np.float32)
    images[np.arange(count), labels] = 1
    return images, labels


def training_graph(side=8, **params):
    inputs = tf.placeholder(tf.float32, [None, side, side, 3]), tf.placeholder(tf.int64, [None])
    return inputs, classifier_model_fn(*inputs, "train", {**SMALL, **params})


def values_of(session, word):
    return session.run([one for one in tf.global_variables() if word in one.name])


@pytest.mark.unoptimized
def test_it_trains_evaluates_and_predicts_in_a_users_estimator(tmp_path):
    images, labels = striped(24)
    params = {**SMALL, "network": "mnist", "width": 0.5, "grace": TOPK}
    estimator = tf.estimator.Estimator(classifier_model_fn, str(tmp_path), params=params)

    def batch():
        return tf.data.Dataset.from_tensors(({"image": images}, labels))

    estimator.train(lambda: batch().repeat(), steps=80)
    metrics, rows = estimator.evaluate(batch), list(estimator.predict(batch))
    assert [row["classes"] for row in rows] == labels.tolist()
    assert metrics["accuracy"] == metrics["top_5_accuracy"] == 1
    entropy = -np.mean([np.log(row["probabilities"][label]) for row, label in zip(rows, labels)])
    assert metrics["loss"] == pytest.approx(entropy, abs=1e-5)
    events = tf.train.summary_iterator(str(next(tmp_path.glob("events.*"))))
    assert {"loss", "train-accuracy"} <= {
        one.tag for event in events for one in event.summary.value
    }


@pytest.mark.parametrize(
    "shape, dtype, params, message",
    [
        ([2, 8, 8, 3], tf.float32, {"network": "mnist"}, "num_classes, learning_rate in train"),
        ([2, 8, 8, 3], tf.uint8, SMALL, "normalised floats; got uint8"),
        ([2, None, 8, 3], tf.float32, SMALL, "known sides"),
        ([2, 8, 8, 3], tf.float32, {**SMALL, "network": "vgg_16"}, "at least 224x224"),
    ],
)
def test_what_cannot_work_is_named(shape, dtype, params, message):
    with tf.Graph().as_default(), pytest.raises(UsageError, match=message):
        classifier_model_fn(tf.placeholder(dtype, shape), [0, 1], "train", params)


def test_an_empty_batch_has_no_loss_and_changes_nothing():
    with tf.Graph().as_default():
        inputs, spec = training_graph(optimizer="momentum", weight_decay=0.1)
        with started_session() as session:
            before = values_of(session, "allcnn")
            assert session.run([spec.train_op, spec.loss], {inputs: striped(0)})[1] == 0
            np.testing.assert_equal(values_of(session, "allcnn"), before)
            assert session.run([spec.train_op, spec.loss], {inputs: striped(1)})[1] > 0
            assert all(mean.any() for mean in values_of(session, "moving_mean"))


@pytest.mark.ranks(2)
@pytest.mark.unoptimized
def test_ranks_agree_when_one_has_an_empty_batch():
    tf.set_random_seed(0)
    inputs, spec = training_graph(precision="fp16", loss_scale=8.0, grace=TOPK)
    with started_session() as session:
        before = session.run(tf.trainable_variables()[-1])
        session.run(spec.train_op, {inputs: striped(4 * hvd.rank())})
        assert_same_on_all_ranks(session.run(tf.trainable_variables()))
        assert np.abs(session.run(tf.trainable_variables()[-1]) - before).max() > 0
        assert values_of(session, "moving_mean")[0].any() == (hvd.rank() == 1)


@pytest.mark.ranks(2)
def test_dropout_differs_by_rank_batch_and_layer_and_repeats_on_resume(shared_dir):
    inputs, spec = training_graph(loss_scale=2.0)
    ops = tf.get_default_graph().get_operations()
    draws = [op.outputs[0][0, 0, 0, 0] for op in ops if op.type == "StatelessRandomUniform"]
    saver, (images, labels) = tf.train.Saver(), striped(2)

    def step(session, scale=1.0):
        return session.run([spec.train_op, draws], {inputs: (scale * images, labels)})[1]

    with started_session() as session:
        drawn = step(session) + step(session, np.nan)
        assert session.run(tf.train.get_global_step()) == 1
        saved = saver.save(session, f"{shared_dir}/{hvd.rank()}", write_state=False)
        last = step(session)
    with tf.Session() as session:
        saver.restore(session, saved)
        assert step(session) == last
    assert len(set(sum(from_all_ranks(drawn + last), []))) == 2 * 3 * 4


@pytest.mark.unoptimized
def test_a_slim_network_takes_a_step_in_fp16():
    with tf.Graph().as_default():
        inputs, spec = training_graph(
            32, network="inception_v2", optimizer="momentum", precision="fp16"
        )
        with started_session() as session:
            _, loss = session.run([spec.train_op, spec.loss], {inputs: striped(4, 32)})
            assert 0 < loss < 100 and all(mean.any() for mean in values_of(session, "moving_mean"))
            assert values_of(session, "Conv2d_1c_1x1/biases")[0].any()
