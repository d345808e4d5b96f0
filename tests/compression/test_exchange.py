"""The built-in parts on real ranks, against NumPy."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.collectives.group import Group
from gradwire.compression import Allgather, ResidualMemory, TopKCompressor, grace_from_params
from gradwire.compression.engine import fused
from gradwire.errors import GradwireWarning, UsageError
from tests import oracles
from tests.graph_helpers import (
    OUTER_RANKS,
    LinearLoss,
    gradient,
    started_session,
    topk,
)

pytestmark = pytest.mark.ranks(1, 2, 3)

SGD = tf.train.GradientDescentOptimizer


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("compressor", ["none", "fp16", "topk"])
def test_other_float_types_come_back_in_their_own(compressor, dtype, ranks):
    fed = tf.placeholder(dtype, [3, 11])
    grc = grace_from_params({"compressor": compressor, "compress_ratio": 0.1})
    result = grc.step(fed, "w")
    inputs = [
        (gradient((3, 11), rank).astype("float64") / 3).astype(dtype) for rank in range(ranks)
    ]
    value = tf.Session().run(result, {fed: inputs[hvd.rank()]})
    oracle = oracles.Exchange(oracles.compressor_named(compressor), feedback=False)
    error = 4e-3 if "16" in dtype + compressor else {"none": 1e-15, "topk": 1e-6}[compressor]
    assert value.dtype == dtype
    np.testing.assert_allclose(
        value, oracle.step([each.astype("float64") for each in inputs]), atol=error
    )


def test_integers_are_reduced_exactly(ranks):
    counts = tf.constant([2**40 + hvd.rank(), 3], tf.int64)
    total = tf.Session().run(hvd.allreduce(counts, op=hvd.Sum, grace=topk()))
    assert total.tolist() == [ranks * 2**40 + sum(range(ranks)), 3 * ranks]


def test_what_was_sent_plus_the_residual_is_the_sum_of_the_gradients(ranks):
    fed = tf.placeholder(tf.float32, [200])
    result = hvd.allreduce(fed, op=hvd.Sum, grace=topk(0.05), name="w")
    whole = [
        [np.round(8 * gradient(200, rank, step)) for step in range(6)] for rank in range(ranks)
    ]
    with tf.Session() as session:
        received = sum(session.run(result, {fed: values}) for values in whole[hvd.rank()])
        assert not np.array_equal(received, np.sum(whole, (0, 1)))
        received += sum(session.run(result, {fed: np.zeros(200)}) for _ in range(20))
    np.testing.assert_array_equal(received, np.sum(whole, (0, 1)))


def test_zero_and_equal_gradients_end_finite_and_keep_the_rest(ranks):
    fed = tf.placeholder(tf.float32, [40])
    result = topk(0.25).step(fed, "w")
    with tf.Session() as session:
        assert not session.run(result, {fed: np.zeros(40)}).any()
        # Only rank 0 has anything to send, and its ties go to the lower index.
        first = session.run(result, {fed: np.full(40, -6.0 * (hvd.rank() == 0))})
        later = [session.run(result, {fed: np.zeros(40)}) for _ in range(4)]
    for step, value in enumerate([first, *later]):
        np.testing.assert_array_equal(value, np.where(np.arange(40) // 10 == step, -6 / ranks, 0))


def test_buckets_change_no_result_and_each_has_one_collective(ranks):
    model = LinearLoss([(300,), (500,), (40,), (2000,), (7,)])
    together = hvd.DistributedOptimizer(SGD(1), grace=topk()).compute_gradients(model.loss)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused, "BUCKET_ELEMENTS", 1000)
        apart = hvd.DistributedOptimizer(SGD(1), grace=topk()).compute_gradients(model.loss)
    types = [op.type for op in tf.get_default_graph().get_operations()]
    # The tensor of 7 values is not worth a bucket, so it joins the full one.
    assert types.count("GradwireEncode") == types.count("GradwireDecode") == 1 + 2
    assert types.count("GradwireAllgather") == (3 if ranks > 1 else 0)
    assert not any(kind.startswith("Horovod") for kind in types)
    with started_session() as session:
        for step in range(3):
            values = session.run(
                [[g for g, _ in together], [g for g, _ in apart]], model.feed(step)
            )
            for one, other in zip(*values):
                np.testing.assert_array_equal(one, other)


@pytest.mark.parametrize("compressor", ["none", "topk"])
@pytest.mark.ranks(3)
def test_ranks_may_build_their_graphs_in_different_orders_and_scopes(compressor, ranks):
    order = np.random.RandomState(hvd.rank()).permutation(6).tolist()
    variables = {i: tf.Variable(tf.zeros([50]), name=f"layer_{i}") for i in order}
    loss = sum(tf.reduce_sum(variables[i] * gradient(50, hvd.rank(), i)) for i in order)
    grc = grace_from_params({"compressor": compressor, "compress_ratio": 0.1})
    with tf.name_scope(f"tower_{hvd.rank()}"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused, "BUCKET_ELEMENTS", 100)
        patch.setattr(Group, "is_fusion_off", False)
        train = hvd.DistributedOptimizer(SGD(1), grace=grc).minimize(loss)
        named = {i: grc.step(gradient(50, hvd.rank(), i), f"extra_{i}") for i in order}
    with started_session() as session:
        _, extras = session.run([train, named])
        for i in range(6):
            oracle = oracles.Exchange(oracles.compressor_named(compressor))
            expected = oracle.step([gradient(50, rank, i) for rank in range(ranks)])
            np.testing.assert_allclose(-session.run(variables[i]), expected, atol=1e-6)
            np.testing.assert_allclose(extras[i], expected, atol=1e-6)


def test_state_is_per_graph_per_session_and_outside_the_variables(ranks):
    grc = Allgather(TopKCompressor(0.5), ResidualMemory(), ranks)
    for _ in range(2):
        with tf.Graph().as_default() as graph:
            result = grc.step(tf.constant([3.0, 2.0]), "w")
            assert not tf.global_variables() and not tf.local_variables()
            graph.finalize()
            for _ in range(2):
                with tf.Session() as session:
                    assert [session.run(result).tolist() for _ in range(2)] == [[3, 0], [0, 4]]


def test_a_name_keys_the_state_and_unnamed_tensors_have_their_own():
    grc = topk(0.5)
    with tf.Session() as session:
        assert session.run(grc.step(tf.constant([3.0, 2.0]), "w")).tolist() == [3, 0]
        assert session.run(topk(0.5).step(tf.zeros([2]), "w")).tolist() == [0, 0]
        assert session.run(grc.step(tf.zeros([2]), "w")).tolist() == [0, 2]
        assert session.run(hvd.allreduce(tf.constant([3.0, 2.0]), grace=grc)).tolist() == [3, 0]
        assert session.run(hvd.allreduce(tf.zeros([2]), grace=grc)).tolist() == [0, 0]
        with pytest.raises(tf.errors.InvalidArgumentError, match="holds 2 elements.* has 3"):
            session.run(grc.step(tf.zeros([3]), "w"))


def test_the_start_up_broadcast_leaves_residuals_alone(ranks):
    model = LinearLoss([(50,)])
    ((result, _),) = hvd.DistributedOptimizer(SGD(1), grace=topk()).compute_gradients(model.loss)
    broadcast = hvd.broadcast_global_variables(0)
    oracle = oracles.Exchange(oracles.compressor_named("topk"))
    with started_session() as session:
        for step in range(3):
            expected = oracle.step([model.gradients(rank, step)[0] for rank in range(ranks)])
            np.testing.assert_array_equal(session.run(result, model.feed(step)), expected)
            session.run(broadcast)


def test_horovods_other_arguments_keep_their_meaning(ranks):
    fed = tf.placeholder(tf.float32, None)
    options = {"prescale_factor": 0.5, "postscale_factor": 8.0, "device_dense": "/gpu:0"}
    result = hvd.allreduce(
        fed, average=False, grace=topk(memory_beta=0.5, memory_gamma=2), **options
    )
    oracle = oracles.Exchange(oracles.compressor_named("topk"), beta=0.5, gamma=2, average=False)
    with tf.Session() as session:
        for step in range(3):
            expected = 8 * oracle.step([gradient(64, rank, step) / 2 for rank in range(ranks)])
            value = session.run(result, {fed: gradient(64, hvd.rank(), step)})
            np.testing.assert_array_equal(value, expected)


@pytest.mark.parametrize("compressor", ["none", "topk"])
def test_the_ops_stay_on_the_host_beside_a_model_on_a_gpu(compressor, ranks):
    with tf.device("/gpu:0"):
        model = LinearLoss([(50,)])
        grc = grace_from_params({"compressor": compressor, "compress_ratio": 0.01})
        optimizer = hvd.DistributedOptimizer(SGD(1), grace=grc, device_dense="/gpu:0")
        train = optimizer.minimize(model.loss)
    devices = {op.type: op.device.upper() for op in tf.get_default_graph().get_operations()}
    assert all("CPU:0" in device for kind, device in devices.items() if kind.startswith("Gradwire"))
    if ranks > 1 and compressor == "none":
        assert "GPU:0" in devices["HorovodAllreduce"]
    with tf.Session(config=tf.ConfigProto(allow_soft_placement=True)) as session:
        session.run(tf.global_variables_initializer())
        session.run(train, model.feed(0))
        assert session.run(model.variables[0]).any()


@pytest.mark.ranks(3)
def test_a_process_set_averages_over_its_members():
    mine = tf.constant([6.0 * hvd.rank() + 2, 0])
    if hvd.rank() == 1:
        with pytest.raises(UsageError, match="not a member"):
            hvd.allreduce(mine, grace=topk(), process_set=OUTER_RANKS)
        return
    with pytest.raises(UsageError, match="world_size=3, but 2 rank"):
        hvd.allreduce(mine, grace=topk(world_size=3), process_set=OUTER_RANKS)
    result = hvd.allreduce(mine, grace=topk(world_size=2), process_set=OUTER_RANKS)
    assert tf.Session().run(result).tolist() == [8, 0]


@pytest.mark.ranks(2)
def test_ranks_that_disagree_on_the_ratio_get_an_error():
    result = topk(0.1 + 0.1 * hvd.rank()).step(tf.ones([50]), "w")
    with pytest.raises(tf.errors.DataLossError, match="same compressor, parameters and tensor"):
        tf.Session().run(result)


@pytest.mark.parametrize("compressor", ["none", "fp16", "topk"])
def test_traffic_is_what_the_collective_was_handed(compressor, ranks):
    model = LinearLoss([(300, 100), (64,)])
    optimizer = hvd.DistributedOptimizer(
        SGD(1), grace=grace_from_params({"compressor": compressor, "compress_ratio": 0.01})
    )
    optimizer.minimize(model.loss)
    ops = tf.get_default_graph().get_operations()
    (encode,) = [op for op in ops if op.type == "GradwireEncode"]
    traffic, payload = started_session().run([optimizer.traffic, encode.outputs[0]], model.feed(0))
    assert (traffic.sent, traffic.dense) == (payload.nbytes, 4 * 30_064)
    if compressor == "topk":
        assert traffic.dense >= 65 * traffic.sent
        assert traffic.received == (ranks - 1) * traffic.sent
    else:
        assert traffic.sent == {"none": 4, "fp16": 2}[compressor] * 30_064
        assert traffic.received == 2 * (ranks - 1) * traffic.sent // ranks


@pytest.mark.ranks(3)
def test_a_setting_that_moves_more_than_dense_gets_a_warning():
    with pytest.warns(GradwireWarning, match="moves more than no compression.*Lower the ratio"):
        topk(0.7).step(tf.zeros([1000]), "w")
    topk(0.6).step(tf.zeros([1000]), "w")
