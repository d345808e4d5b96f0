"""Horovod's and KungFu's other functions, beside `grace=` and beside preprocessing ranks."""

import copy
import warnings

import horovod.tensorflow as horovod
import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import gradwire.keras
import gradwire.tensorflow as hvd
from gradwire import kungfu
from gradwire.collectives.group import Group
from gradwire.compression import grace_from_params
from gradwire.compression.engine.state import StateAccess
from gradwire.errors import UsageError
from tests.graph_helpers import assert_same_on_all_ranks, from_all_ranks, started_session, topk
from tests.pipelines.jobs import Echo, job


def plain(**others):
    return grace_from_params({"compressor": "none", **others})


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    "options",
    [
        {"average": False, "prescale_factor": 0.3},
        {"average": False, "postscale_factor": 0.3},
        {"average": True, "prescale_factor": 2.5, "postscale_factor": 0.5},
        {"average": True},
    ],
)
def test_integers_are_scaled_and_rounded_as_in_horovod(options, ranks):
    counts = tf.constant([10, 100, -7 * hvd.rank()])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        both = [
            hvd.allreduce(counts, grace=plain(), **options),
            horovod.allreduce(counts, **options),
        ]
    ours, theirs = tf.Session().run(both)
    assert ours.tolist() == theirs.tolist()
    if ranks == 2 and options.get("prescale_factor") == 0.3:
        assert ours[:2].tolist() == [6, 60]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("op", ["Sum", "Average"])
def test_allreduce_has_horovods_gradient(op):
    given = tf.constant([1.0, 2.0])
    options = {"op": getattr(hvd, op), "postscale_factor": 3.0}
    gradients = [
        tf.gradients(result * [1.0 + hvd.rank(), 5.0], given)[0]
        for result in (
            hvd.allreduce(given, grace=topk(0.5), **options),
            horovod.allreduce(given, **options),
        )
    ]
    ours, theirs = tf.Session().run(gradients)
    assert ours.tolist() == theirs.tolist() == ([9, 30] if op == "Sum" else [4.5, 15])


@pytest.mark.ranks(1)
def test_exchanged_gradients_say_why_they_have_no_gradient():
    weight = tf.Variable([1.0])
    optimizer = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(1), grace=topk())
    ((exchanged, _),) = optimizer.compute_gradients(weight**2)
    with pytest.raises(UsageError, match="no gradient of their own"):
        tf.gradients(exchanged, weight)


@pytest.mark.ranks(2)
def test_grouped_allreduce_is_one_exchange():
    last = tf.placeholder_with_default(2.0 * hvd.rank(), [])
    rows = tf.IndexedSlices([[4.0]], [hvd.rank()], [3, 1])
    tensors = [tf.constant([1.0, -6.0]), tf.constant([3.0, 1.0]), last, rows]
    results = hvd.grouped_allreduce(tensors, name="all", grace=topk(0.5))
    with tf.Session() as session:
        assert np.isnan(session.run(results, {last: np.inf})[0]).all()
        first, second, third, fourth = session.run(results)
    assert (first.tolist(), second.tolist(), third) == ([0, -6], [3, 0], 1)
    assert fourth.indices.tolist() == [0, 1] and fourth.values.tolist() == [[2], [2]]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("communicator", ["allreduce", "allgather", "alltoall"])
@pytest.mark.parametrize("general", [False, True])
def test_a_mean_that_fits_float16_is_no_overflow(communicator, general, ranks):
    params = {"compressor": "fp16", "memory": "residual", "communicator": communicator}
    wide, narrow = grace_from_params(params), plain(communicator=communicator)
    if general:
        wide.send_receive = wide.send_receive
    fed = tf.placeholder(tf.float32, [2])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Gathering them moves more than a ring.
        results = [wide.step(fed, "wide"), narrow.step(tf.cast(fed, tf.float16), "narrow")]
    state = StateAccess()
    with tf.Session() as session:
        # The smallest float16 keeps its one digit wherever nothing overflows.
        assert session.run(results[0], {fed: [2**-24, 1]}).tolist() == [2**-24, 1]
        for mean in session.run(results, {fed: [60_000, -64]}):
            np.testing.assert_allclose(mean, [60_000, -64], 2**-10)
        assert np.abs(state.get(session)["wide/residual"]).max() < 2**-10 * 60_000 * ranks
        assert np.isnan(session.run(results, {fed: [[1, 200_000][hvd.rank() == 1], 1]})[1]).all()


@pytest.mark.ranks(2)
def test_a_sum_that_is_repeated_is_counted():
    weight, fed = tf.Variable(tf.zeros([100])), tf.placeholder(tf.float32, [])
    grc = grace_from_params({"compressor": "fp16"})
    optimizer = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(1), grace=grc)
    train = optimizer.minimize(tf.reduce_sum(fed * weight))
    with started_session() as session:
        sent = [session.run([train, optimizer.traffic], {fed: x})[1].sent for x in (1, 60_000)]
        assert sent == [200, 400] and (session.run(weight) == -60_001).all()


@pytest.mark.ranks(2)
def test_join_is_refused_with_gathered_payloads_in_either_order():
    hvd.allreduce(tf.ones([4]), grace=plain())
    joined = hvd.join()
    with pytest.raises(UsageError, match="RankCheckpointHook"):
        hvd.allreduce(tf.ones([4]), grace=topk())
    with pytest.raises(UsageError, match="gathered payloads"):
        hvd.join()
    assert tf.Session().run(joined) in (0, 1)


def dense_model(optimizer):
    model = tf.keras.Sequential([tf.keras.layers.Dense(1, input_shape=[4], name="only")])
    model.compile(optimizer, "mse")
    return model


def examples():
    inputs = np.random.RandomState(hvd.rank()).randn(8, 4).astype(np.float32)
    return inputs, inputs[:, :1]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", ["from_config", "deepcopy"])
def test_the_copy_of_a_keras_optimizer_still_compresses(way):
    original = gradwire.keras.DistributedOptimizer(tf.keras.optimizers.SGD(1), grace=topk(0.25))
    if way == "deepcopy":
        optimizer = copy.deepcopy(original)
    else:
        optimizer = type(original).from_config(original.get_config())
    weight = tf.Variable(tf.zeros([4]), use_resource=True)
    loss = tf.reduce_sum(weight * np.roll(np.float32([8, 1, 1, 1]), hvd.rank()))
    train = optimizer.get_updates(loss, [weight])
    with started_session() as session:
        session.run(train)
        assert session.run(weight).tolist() == [-4, -4, 0, 0]


@pytest.mark.ranks(2)
def test_a_compiled_keras_model_becomes_an_estimator(shared_dir):
    with tf.Session().as_default():
        sgd = gradwire.keras.DistributedOptimizer(tf.keras.optimizers.SGD(0.1), grace=topk(0.5))
        folder = str(shared_dir / str(hvd.rank()))
        estimator = tf.keras.estimator.model_to_estimator(dense_model(sgd), model_dir=folder)
    estimator.train(
        lambda: tf.data.Dataset.from_tensors(examples()).repeat(),
        hooks=[hvd.BroadcastGlobalVariablesHook(0)],
        steps=60,
    )
    kernel = estimator.get_variable_value("only/kernel")
    assert_same_on_all_ranks([kernel])
    np.testing.assert_allclose(kernel.ravel(), [1, 0, 0, 0], atol=0.1)


IN_KERAS = {
    "averaging": lambda sgd: kungfu.SynchronousAveragingOptimizer(sgd),
    "compressed": lambda sgd: kungfu.SynchronousAveragingOptimizer(sgd, grace=topk(0.5)),
    "pair": kungfu.PairAveragingOptimizer,
    "adaptive": lambda sgd: kungfu.AdaptiveSGDOptimizer(sgd, change_step=3),
    "variance": lambda sgd: kungfu.MonitorGradientVarianceOptimizer(sgd, verbose=False),
    "noise": lambda sgd: kungfu.MonitorGradientNoiseScaleOptimizer(sgd, 8),
    "scaled": lambda sgd: hvd.LossScaleOptimizer(hvd.DistributedOptimizer(sgd, grace=topk(0.5))),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", list(IN_KERAS))
def test_keras_fits_with_a_wrapped_tf_train_optimizer(way):
    with tf.Session().as_default():
        model = dense_model(IN_KERAS[way](tf.train.GradientDescentOptimizer(0.1)))
        callbacks = [kungfu.BroadcastGlobalVariablesCallback(with_keras=True)]
        losses = model.fit(*examples(), epochs=30, verbose=0, callbacks=callbacks).history["loss"]
        kungfu.run_barrier()
    assert losses[-1] < losses[0] / 5


@pytest.mark.ranks(2)
def test_load_model_takes_legacy_opts(shared_dir):
    with tf.Session().as_default():
        path = str(shared_dir / f"{hvd.rank()}.h5")
        dense_model(tf.keras.optimizers.SGD(0.1)).save(path)
        for grace in (None, topk()):
            loaded = gradwire.keras.load_model(path, legacy_opts=True, grace=grace)
            assert hasattr(loaded.optimizer, "register_local_var")


@pytest.mark.ranks(2)
def test_kungfus_broadcasts():
    variable = tf.Variable(float(5 + hvd.rank()))
    with started_session() as session:
        assert session.run(kungfu.broadcast(variable)) == 5
        session.run(kungfu.broadcast_variables([variable]))
        assert session.run(variable) == 5


@pytest.mark.ranks(3)
def test_every_size_covers_the_compute_ranks_after_any_second_init():
    with job(Echo(40), batch_size=1, num_pre=1) as pipeline:
        horovod.init()
        if pipeline:
            check_sizes()
        hvd.init()
        assert hvd.global_process_set.ranks == [0, 1]
    assert from_all_ranks(hvd.size()) == [3, 3, 3]


def check_sizes():
    assert (Group().size, hvd.local_size(), hvd.cross_size(), hvd.is_homogeneous()) == (
        2,
        2,
        1,
        True,
    )
    value = tf.constant([[2.0 * hvd.rank()]])
    normalised = hvd.SyncBatchNormalization(epsilon=1e-12)(value, training=True)
    fetches = [hvd.allreduce(value, grace=plain()), normalised, hvd.local_size_op()]
    mean, normalised, local_size = started_session().run(fetches)
    assert (mean, local_size) == (1, 2) and normalised == pytest.approx(2 * hvd.rank() - 1)
    warm_up = gradwire.keras.callbacks.LearningRateWarmupCallback(1.0, steps_per_epoch=10**9)
    assert warm_up.multiplier(0) == pytest.approx(1 / 2)
    with pytest.raises(UsageError, match="preprocessing ranks"):
        hvd.join()
