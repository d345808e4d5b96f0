"""Flow++'s Estimator and its Python interface, with a tiny flow on generated images."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from PIL import Image

from gradwire.collectives.group import Group
from gradwire.errors import DataError, UsageError
from gradwire.estimators import flow, flow_model_fn
from gradwire.estimators.flow.params import PARAMS as DECLARED
from gradwire.estimators.flow.task import FlowTask
from gradwire.estimators.flow.trained import TrainedFlow
from gradwire.gathering import allgather_object
from gradwire.models import flow as layers
from gradwire.pipelines.examples import ExampleInput
from gradwire.pipelines.layout import Split
from gradwire.pipelines.order import Order
from gradwire.pipelines.transport.feed import Feed
from gradwire.training import loop
from gradwire.training.params import defaults_in
from gradwire.training.train_op import train_step
from tests.estimators.models import model_of
from tests.graph_helpers import assert_same_on_all_ranks, started_session

pytestmark = pytest.mark.unoptimized

IMAGES = np.random.RandomState(0).randint(60, 120, (15, 8, 8, 3)).astype(np.uint8)
TRAIN = tf.estimator.ModeKeys.TRAIN


def tiny_flow():
    """A constructor of the user's own. It has no coupling, whose graph takes seconds to build."""
    dequantizer = layers.Dequantizer(layers.Compose([]), filters=1, blocks=0)
    return dequantizer, layers.Compose([layers.ImgProc(), layers.Norm()])


PARAMS = {"flow_constructor": tiny_flow, "init_batch_size": 4, "learning_rate_warmup_steps": 0}
TASK_PARAMS = {**defaults_in(DECLARED), **PARAMS, "batch_size": 2, "seed": 0, "image_size": 8}
GAIN = "norm/half_0/gain"


def write_images(folder):
    if Group().rank == 0:
        folder.mkdir()
        for number, image in enumerate(IMAGES):
            Image.fromarray(image).save(folder / f"{number}.png")
    allgather_object(None)
    return folder


def train_to(steps, directory, data, init_from=None):
    grace = {"compressor": "topk", "compress_ratio": 0.1}
    task = FlowTask({**TASK_PARAMS, "steps": steps, "grace": grace})
    opened = task.open_data(data, False)
    feed = Feed(ExampleInput(opened.training, Order(0, 2)), Split(Group().size))
    directory.mkdir(exist_ok=True)
    plan = loop.TrainingPlan(directory, init_from=init_from)
    with tf.Graph().as_default():
        loop.train(task, opened, feed, loop.Context(Group()), plan)
    saved = tf.train.load_checkpoint(str(directory))
    return saved.get_tensor(GAIN), saved.get_tensor(f"{GAIN}/weight_average")


@pytest.mark.ranks(1)
def test_the_loop_initialises_once_and_resumes_exactly(shared_dir):
    data = write_images(shared_dir / "images")
    gain, average = train_to(0, shared_dir / "stopped", data)
    assert (gain > 1).all()
    np.testing.assert_array_equal(gain, average)
    train_to(2, shared_dir / "stopped", data)
    whole = train_to(4, shared_dir / "whole", data)
    assert not np.array_equal(*whole)
    np.testing.assert_array_equal(train_to(4, shared_dir / "stopped", data), whole)
    np.testing.assert_array_equal(
        train_to(0, shared_dir / "new", data, shared_dir / "whole"), whole
    )


@pytest.mark.ranks(2)
def test_the_hook_gives_all_ranks_the_weights_of_the_first_ranks_batch():
    images = tf.constant(IMAGES[:4] // (1 + Group().rank))
    spec = flow_model_fn(images, None, TRAIN, PARAMS)
    with tf.train.SingularMonitoredSession(spec.training_hooks) as session:
        values = session.raw_session().run([f"{GAIN}:0", f"{GAIN}/weight_average:0"])
    assert_same_on_all_ranks(values)
    np.testing.assert_array_equal(*values)
    assert (values[0] > 1).all()


def test_a_users_estimator_does_not_initialise_again(tmp_path):
    def batches(images):
        return lambda: tf.data.Dataset.from_tensor_slices(images).batch(2).repeat()

    estimator = tf.estimator.Estimator(flow_model_fn, str(tmp_path), params=PARAMS)
    first = estimator.train(batches(IMAGES), steps=1).get_variable_value(GAIN)
    second = estimator.train(batches(IMAGES * 2), steps=1).get_variable_value(GAIN)
    assert (first > 1).all() and 0 < np.abs(second - first).max() < 0.01
    bits = estimator.evaluate(batches(IMAGES[:2]), steps=1)["bits_per_dim"]
    alone = estimator.predict(lambda: tf.data.Dataset.from_tensor_slices(IMAGES[:2]).batch(1))
    assert np.mean([one["bits_per_dim"] for one in alone]) == pytest.approx(bits, rel=1e-5)


def test_a_skipped_step_leaves_the_averages_and_an_empty_batch_is_finite():
    with tf.Graph().as_default():
        images = tf.placeholder(tf.uint8, [None, 8, 8, 3])
        spec = flow_model_fn(images, None, TRAIN, {**PARAMS, "loss_scale": "dynamic"})
        gain, average = (
            next(one for one in tf.global_variables() if one.op.name == name)
            for name in (GAIN, f"{GAIN}/weight_average")
        )
        with started_session() as session:
            gain.load(np.full((8, 8, 3), 1e37), session)
            session.run(spec.train_op, {images: IMAGES})
            assert session.run(tf.train.get_global_step()) == 0
            assert (session.run(average) == 1).all()
            gain.load(np.full((8, 8, 3), 2), session)
            assert session.run([spec.train_op, spec.loss], {images: IMAGES[:0]})[1] == 0
            assert (session.run(gain) == 2).all() and (session.run(average) > 1).all()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("scales", [(None, 1.0), (128.0, 0.25)])
def test_clipping_follows_the_exchange_in_true_units(scales):
    weights = tf.Variable([0.0, 0.0])
    loss = tf.reduce_sum(weights * [[6.0, 0.0], [0.0, 8.0]][Group().rank])
    optimizer = tf.train.GradientDescentOptimizer(1)
    step = train_step(
        optimizer, loss, {"loss_scale": scales[0]}, max_norm=1, gradient_scale=scales[1]
    )
    with started_session() as session:
        assert session.run([step.op, step.gradient_norm])[1] == pytest.approx(5)
        np.testing.assert_allclose(session.run(weights), [-0.6, -0.8], rtol=1e-6)


@pytest.mark.ranks(1, 3)
def test_evaluation_is_that_of_one_rank_alone(ranks, shared_dir):
    """The three held-out images are one chunk, so the other ranks have no example."""
    data, checkpoint = write_images(shared_dir / "images"), shared_dir / "model.ckpt-0"
    images = tf.placeholder(tf.uint8, [None, 8, 8, 3])
    bits = flow_model_fn(images, None, tf.estimator.ModeKeys.PREDICT, PARAMS).predictions
    opened = FlowTask(TASK_PARAMS).open_data(data, False)
    held_out = np.stack([opened.held_out.load(index, 0)["image"] for index in range(3)])
    with started_session() as session:
        expected = session.run(bits["bits_per_dim"], {images: held_out})
        if Group().rank == 0:
            tf.train.Saver().save(session, str(checkpoint), write_meta_graph=False)
    allgather_object(None)
    metrics = flow.evaluate(
        flow_constructor=tiny_flow,
        seed=0,
        restore_checkpoint=checkpoint,
        total_bs=6,
        iw_samples=12,
        dataset=data,
        image_size=8,
    )
    assert metrics["bits_per_dim"] == np.mean(expected.tolist())
    assert metrics["inversion_error"] < 1e-3
    assert metrics["importance_weighted_bits_per_dim"] < metrics["single_draw_bits_per_dim"]
    restore = model_of(FlowTask(TASK_PARAMS), checkpoint).restore
    with TrainedFlow({**PARAMS, "image_shape": (8, 8, 3)}, restore) as trained:
        unshared, _ = trained.weighted_bounds(held_out, 12, together=12)
        latents = [np.random.RandomState([7, one]).normal(size=(8, 8, 3)) for one in range(5)]
        np.testing.assert_array_equal(trained.sample(5, 7), trained.decode(np.stack(latents)))
    weighted = -unshared.mean() / (8 * 8 * 3 * np.log(2))
    assert metrics["importance_weighted_bits_per_dim"] == pytest.approx(weighted, rel=1e-6)


@pytest.mark.ranks(2)
def test_train_logs_and_validates_and_its_flow_encodes(shared_dir):
    logdir = shared_dir / "log"
    options = {
        "flow_constructor": tiny_flow,
        "logdir": logdir,
        "lr_schedule": lambda step: 0.001 * step,
        "dropout_p": 0.0,
        "seed": 0,
        "init_bs": 8,
        "ema_decay": 0.9,
        "steps_per_log": 2,
        "epochs_per_val": 1,
        "max_grad_norm": 1.0,
        "dataset": write_images(shared_dir / "images"),
        "image_size": 8,
        "epochs": 2,
    }
    with pytest.raises(UsageError, match="multiple of the 2 ranks"):
        flow.train(total_bs=3, **options)
    records = flow.train(total_bs=6, **options)
    assert [one["lr"] for one in records if "lr" in one] == pytest.approx([0.001, 0.003])
    assert [one["iter"] for one in records if "val_bpd" in one] == [2, 4]
    assert set().union(*records) == {
        *("iter", "epoch", "bpd", "gnorm", "lr", "fps", "sps"),
        *("val_bpd", "val_inverr", "num_val_examples", "samples"),
    }
    saturated = np.concatenate([IMAGES, np.zeros_like(IMAGES[:1]), np.full_like(IMAGES[:1], 255)])
    latents = flow.encode(saturated, logdir, tiny_flow)
    np.testing.assert_array_equal(flow.decode(latents, logdir, tiny_flow), saturated)


def test_the_data_decides_the_shape_where_its_format_fixes_one(tmp_path):
    task = FlowTask({**TASK_PARAMS, "image_size": 4})
    with pytest.raises(DataError, match="holds no images"):
        task.open_data(tmp_path, False)
    np.savez(tmp_path / "digits.npz", x=np.zeros((10, 28, 30), np.uint8), y=np.arange(10) % 2)
    digits = task.open_data(tmp_path / "digits.npz", False)
    assert digits.training.load(0, 0)["image"].shape == (28, 28, 1)
    folder = task.open_data(write_images(tmp_path / "images"), False)
    assert (len(folder.training), len(folder.held_out)) == (12, 3)
    assert folder.held_out.signature == task.open_data(None, False).held_out.signature


def test_the_vote_is_the_mixture_of_the_members():
    task = FlowTask({**TASK_PARAMS, "image_shape": [1, 1, 1]})
    voted = task.vote([{"bits_per_dim": np.array([1.0])}, {"bits_per_dim": np.array([3.0])}])
    np.testing.assert_allclose(2 ** -voted["bits_per_dim"], (1 / 2 + 1 / 8) / 2)
