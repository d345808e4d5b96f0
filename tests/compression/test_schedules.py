"""Ratios that change with the step, dense warm-up, and tensors that are kept dense."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.compression import Allgather, NoneMemory, TopKCompressor, grace_from_params
from gradwire.errors import GradwireWarning
from tests import oracles, user_parts
from tests.graph_helpers import LinearLoss, gradient, started_session, topk

pytestmark = pytest.mark.ranks(1, 2)

SGD = tf.train.GradientDescentOptimizer
SAME_EVERYWHERE = gradient(10_000, 0)


def counts_sent(folder, grc, last_step):
    with tf.Graph().as_default():
        weights = tf.Variable(tf.zeros([10_000]))
        optimizer = hvd.DistributedOptimizer(SGD(1), grace=grc)
        step = tf.train.get_or_create_global_step()
        pairs = optimizer.compute_gradients(tf.reduce_sum(weights * SAME_EVERYWHERE))
        train = optimizer.apply_gradients(pairs, step)
        hooks, counts = [hvd.RankCheckpointHook(folder, last_step=last_step)], []
        with tf.train.MonitoredTrainingSession(hooks=hooks) as session:
            while not session.should_stop():
                counts.append(np.count_nonzero(session.run([train, pairs[0][0]])[1]))
    return counts


def test_dgcs_warm_up_follows_the_global_step_across_a_resume(shared_dir):
    grc = grace_from_params({"compressor": "dgc", "compress_ratio": 0.001, "ratio_warmup_steps": 8})
    counts = counts_sent(shared_dir, grc, 3) + counts_sent(shared_dir, grc, 10)
    assert counts == [2500, 2500, 625, 625, 156, 156, 40, 40, 10, 10]


def test_a_dense_warm_up_and_a_function_of_the_step_do_too(shared_dir):
    grc = topk(lambda step: tf.where(step < 4, 0.5, 0.125), dense_steps=3)
    counts = counts_sent(shared_dir, grc, 2) + counts_sent(shared_dir, grc, 6)
    assert counts == [10_000, 10_000, 10_000, 5000, 1250, 1250]


def test_without_a_global_step_schedules_count_the_exchanges_that_took_effect():
    fed = tf.placeholder(tf.float32, [8])
    compressor = TopKCompressor(lambda step: 1 / (step + 1))
    results = [Allgather(compressor, NoneMemory(), dense_steps=n).step(fed, "w") for n in (0, 2)]
    with tf.Session() as session:
        assert np.isnan(session.run(results, {fed: np.full(8, np.inf)})).all()
        counts = [np.count_nonzero(session.run(results, {fed: np.ones(8)}), 1) for _ in range(4)]
    assert np.transpose(counts).tolist() == [[8, 4, 2, 2], [8, 8, 2, 2]]


def test_a_ratio_may_be_fed_and_is_then_checked_at_run_time():
    ratio = tf.placeholder(tf.float32, [])
    result = Allgather(TopKCompressor(ratio), NoneMemory()).step(tf.ones([8]), "w")
    with tf.Session() as session:
        assert session.run(result, {ratio: 0.25}).sum() == 2
        with pytest.raises(tf.errors.InvalidArgumentError, match="compress_ratio is 2; it must"):
            session.run(result, {ratio: 2})


@pytest.mark.ranks(1)
def test_changing_the_attribute_after_the_graph_is_built_gets_a_warning():
    grc = topk(0.5)
    grc.compressor.compress_ratio = 0.25
    assert tf.Session().run(grc.step(tf.ones([8]), "w")).sum() == 2
    with pytest.warns(GradwireWarning, match="keeps the old one.*ratio_warmup_steps"):
        grc.compressor.compress_ratio = 0.1


@pytest.mark.parametrize("own_parts", [False, True])
def test_dense_rules_send_exact_means_and_leave_the_residual_alone(own_parts, ranks):
    model = LinearLoss([(400,), (5,), (400,)])
    rules = {"dense_steps": 2, "dense_below": 6, "dense_names": ["nothing", "^w2"]}
    grc = topk(**rules)
    if own_parts:
        grc = Allgather(user_parts.PlainTopK(0.1), user_parts.LazyMemory(), **rules)
    optimizer = hvd.DistributedOptimizer(SGD(1), grace=grc)
    results = [result for result, _ in optimizer.compute_gradients(model.loss)]
    oracle = oracles.Exchange(oracles.compressor_named("topk"))
    with started_session() as session:
        for step in range(4):
            values, traffic = session.run([results, optimizer.traffic], model.feed(step))
            by_tensor = list(zip(*(model.gradients(rank, step) for rank in range(ranks))))
            expected = [np.mean(gradients, 0) for gradients in by_tensor]
            if step >= 2:
                expected[0] = oracle.step(by_tensor[0])
            np.testing.assert_allclose(np.concatenate(values), np.concatenate(expected), atol=1e-6)
            assert traffic.sent == 4 * 805 if step < 2 else 4 * 405 < traffic.sent < 4 * 500


def test_uneven_data_ends_together_during_and_after_a_dense_warm_up():
    rows = gradient((3 if hvd.rank() == 0 else 5, 30), hvd.rank())
    batch = tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensor_slices(rows)).get_next()
    grc = Allgather(user_parts.PlainTopK(0.1), dense_steps=2)
    step = tf.train.get_or_create_global_step()
    loss = tf.reduce_sum(tf.Variable(tf.zeros([30])) * batch)
    train = hvd.DistributedOptimizer(SGD(1), grace=grc).minimize(loss, step)
    hooks = [hvd.BroadcastGlobalVariablesHook(0), tf.train.FinalOpsHook(step)]
    with tf.train.MonitoredTrainingSession(hooks=hooks) as session:
        while not session.should_stop():
            session.run(train)
    assert hooks[1].final_ops_values == 3


@pytest.mark.parametrize("clipping", [True, 3.0])
def test_dgcs_memory_clips_and_still_sees_an_overflow(clipping, ranks):
    fed = tf.placeholder(tf.float32, [4])
    params = {"compressor": "dgc", "compress_ratio": 1, "gradient_clipping": clipping}
    result = grace_from_params(params).step(fed, "w")
    inputs = np.array([[30, 0, 40, 0], [0, 0, 0, 1], [0, 1, 0, 0]], np.float32)[:ranks]
    norms = np.linalg.norm(inputs, axis=1, keepdims=True)
    if clipping is True:
        expected = np.minimum(inputs, np.sqrt(np.mean(norms**2)))
    else:
        expected = inputs * np.minimum(1, clipping / np.sqrt(ranks) / norms)
    with tf.Session() as session:
        spoilt = [np.inf, 1, 1, 1] if hvd.rank() == 0 else np.ones(4)
        assert np.isnan(session.run(result, {fed: spoilt})).all()
        value = session.run(result, {fed: inputs[hvd.rank()]})
    np.testing.assert_allclose(value, expected.mean(0), rtol=1e-6)
