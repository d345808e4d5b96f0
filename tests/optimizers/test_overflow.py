"""An overflow on one rank, under every loss-scale wrapper and in both wrapping orders."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.compression import Allgather, TopKCompressor, grace_from_params
from gradwire.compression.engine import fused
from gradwire.errors import GradwireWarning
from tests import oracles, user_parts
from tests.graph_helpers import LinearLoss, assert_same_on_all_ranks, started_session, topk

pytestmark = pytest.mark.ranks(1, 3)

SGD = tf.train.GradientDescentOptimizer


def with_loss_scale(kind, optimizer):
    """The wrapper and its scale, which starts at 1024 and doubles every second step."""
    if kind == "core":
        scale = tf.train.experimental.DynamicLossScale(1024, 2)
        return tf.train.experimental.MixedPrecisionLossScaleOptimizer(optimizer, scale), scale()
    if kind == "contrib":
        from tensorflow.contrib import mixed_precision

        manager = mixed_precision.ExponentialUpdateLossScaleManager(1024, 2, 1, decr_ratio=0.5)
        return mixed_precision.LossScaleOptimizer(optimizer, manager), manager.get_loss_scale()
    wrapper = hvd.LossScaleOptimizer(optimizer, 1024 if kind == "fixed" else "dynamic", 1024, 2)
    return wrapper, wrapper.loss_scale


@pytest.mark.ranks(3)
@pytest.mark.parametrize("scaler_is", ["inside", "outside"])
@pytest.mark.parametrize(
    "kind, passes", [("dynamic", 2), ("fixed", 1), ("core", 1), ("contrib", 2)]
)
def test_all_ranks_skip_together(kind, scaler_is, passes, ranks):
    test_the_rest_is_as_if_the_step_had_not_happened(kind, scaler_is, passes, ranks)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("scaler_is", ["inside", "outside"])
@pytest.mark.parametrize("kind", ["dynamic", "fixed", "core", "contrib"])
def test_the_rest_is_as_if_the_step_had_not_happened(kind, scaler_is, passes, ranks):
    model = LinearLoss([(40,), (5, 6)])
    options = {"grace": topk(), "backward_passes_per_step": passes}
    if scaler_is == "inside":
        scaler, scale = with_loss_scale(kind, SGD(1))
        optimizer = hvd.DistributedOptimizer(scaler, **options)
    else:
        optimizer, scale = with_loss_scale(kind, hvd.DistributedOptimizer(SGD(1), **options))
    step = tf.train.get_or_create_global_step()
    pairs = optimizer.compute_gradients(model.loss, model.variables)
    train = optimizer.apply_gradients(pairs, step)

    scales, good = [], [0, 1, 2, 4, 5, 7, 8, 9]
    with started_session() as session:
        for number in range(10):
            before = session.run([model.variables, scale])
            session.run(train, model.feed(number, None if number in good else np.inf))
            weights, scale_now = session.run([model.variables, scale])
            assert_same_on_all_ranks([*weights, scale_now])
            scales.append(scale_now)
            if number not in good:
                np.testing.assert_equal(weights, before[0])
                assert scale_now == before[1] / (1 if kind == "fixed" else 2)
        assert session.run(step) == len(good)
    assert (len(set(scales)) > 1) == (kind != "fixed")

    for place, value in enumerate(weights):
        oracle, expected = oracles.Exchange(oracles.compressor_named("topk")), 0
        for numbers in np.reshape(good, (-1, passes)):
            sums = [sum(model.gradients(rank, n)[place] for n in numbers) for rank in range(ranks)]
            expected -= oracle.step(sums)
        np.testing.assert_allclose(value, expected, atol=1e-5)


@pytest.mark.parametrize("compressor", ["none", "fp16", "topk"])
def test_one_bad_bucket_spoils_every_result_and_changes_no_residual(compressor):
    model = LinearLoss([(200,), (200,), (200,)])
    grc = grace_from_params({"compressor": compressor, "memory": "residual", "compress_ratio": 0.1})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused, "BUCKET_ELEMENTS", 200)
        pairs = hvd.DistributedOptimizer(SGD(1), grace=grc).compute_gradients(model.loss)
    results = [result for result, _ in pairs]
    with started_session() as disturbed, started_session() as calm:
        for step in range(3):
            expected = calm.run(results, model.feed(step))
            np.testing.assert_equal(disturbed.run(results, model.feed(step)), expected)
            assert np.isnan(disturbed.run(results, model.feed(50 + step, np.nan))).all()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("dtype, huge", [("float32", 3e38), ("float16", 6e4)])
def test_a_sum_that_overflows_counts_as_an_overflow(dtype, huge):
    fed = tf.placeholder(dtype, [2])
    result = hvd.allreduce(fed, op=hvd.Sum, grace=topk(0.5))
    with tf.Session() as session:
        assert np.isnan(session.run(result, {fed: [huge, 1]})).all()
        assert not session.run(result, {fed: [0, 0]}).any()


def test_accumulation_and_an_overflow_with_a_users_memory(ranks):
    model = LinearLoss([(40,)])
    grc = Allgather(TopKCompressor(0.1), user_parts.LazyMemory())
    options = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    optimizer = hvd.LossScaleOptimizer(hvd.DistributedOptimizer(SGD(1), grace=grc, **options))
    train = optimizer.minimize(model.loss)
    with started_session() as session:
        for number in range(5):
            session.run(train, model.feed(number, np.nan if number == 1 else None))
        weights, skipped = session.run([model.variables[0], optimizer.skipped_steps])
    oracle = oracles.Exchange(oracles.compressor_named("topk"))
    expected = sum(
        oracle.step([sum(model.gradients(rank, n)[0] for n in pair) / 2 for rank in range(ranks)])
        for pair in [(0, 2), (3, 4)]
    )
    np.testing.assert_allclose(weights, -expected, atol=1e-5)
    assert skipped == 1


@pytest.mark.ranks(1)
def test_a_scale_that_cannot_be_known_gets_a_warning_whose_remedy_works():
    model = LinearLoss([(40,)])
    scale = tf.Variable(4.0, trainable=False, name="loss_scale")
    with pytest.warns(GradwireWarning, match=r"DistributedOptimizer\(..., loss_scale=scale\)"):
        hvd.DistributedOptimizer(SGD(1), grace=topk()).compute_gradients(model.loss * scale)
    with pytest.warns(GradwireWarning, match="loss_scale=scale"):
        hvd.DistributedOptimizer(SGD(1), grace=topk()).compute_gradients(
            model.loss, grad_loss=scale
        )
    (scaled,) = tf.gradients(model.loss * scale, model.variables)
    with pytest.warns(GradwireWarning, match=r"allreduce\(..., loss_scale=scale\)"):
        hvd.allreduce(scaled, grace=topk())
    # Any warning from here on is an error.
    hvd.DistributedOptimizer(SGD(1), grace=topk()).compute_gradients(model.loss * 0.5)
    told = hvd.DistributedOptimizer(SGD(1), grace=topk(), loss_scale=scale)
    results = [
        told.compute_gradients(model.loss * scale)[0][0] / scale,
        hvd.allreduce(scaled, grace=topk(), loss_scale=scale) / scale,
        hvd.allreduce(scaled / scale, grace=topk()),
    ]
    oracle = oracles.Exchange(oracles.compressor_named("topk"))
    with started_session() as session:
        for step in range(3):
            scale.load(8.0**step, session)
            expected = oracle.step(model.gradients(0, step))
            np.testing.assert_array_equal(session.run(results, model.feed(step)), [expected] * 3)
