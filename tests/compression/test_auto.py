"""The cost model against sums by hand, and `auto` in a user's own job."""

import math
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.compression import grace_from_params
from gradwire.compression.planning import auto, choosing, probes
from gradwire.compression.planning.costs import CodecCost, Link, break_even, cost_of
from gradwire.errors import UsageError
from tests.graph_helpers import LinearLoss, assert_same_on_all_ranks, from_all_ranks

MEGABYTE = 1e6
# A model of 100 MB: each rung's payload and seconds.
CODECS = [
    CodecCost(dict(params), size * MEGABYTE, seconds, 0.001)
    for params, size, seconds in zip(
        choosing.LADDER,
        [100, 50, 25, 6, 1.25, 0.25, 0.08],
        [0.01, 0.012, 0.04, 0.03, 0.02, 0.02, 0.021],
    )
]


def test_a_cost_adds_up_the_codec_the_latency_and_the_bytes():
    link, topk = Link(10 * MEGABYTE, 0.001), CODECS[4]
    assert cost_of(topk, "allgather", link, 8) == pytest.approx((0.027, 0.0005, 8.75e6, 0.875))
    sliced = cost_of(topk, "alltoall", link, 8)
    assert sliced == pytest.approx((0.020875, 0.001, 2.1875e6, 0.21875))
    assert cost_of(topk, "alltoall", link, 1024).received_bytes < 2.5 * MEGABYTE


def test_a_delay_hides_the_round_trip_and_as_much_of_the_wire_as_the_steps_last():
    link, topk = Link(10 * MEGABYTE, 0.1), CODECS[4]
    assert cost_of(CODECS[0], "allreduce", link, 2).latency_seconds == pytest.approx(0.301)
    assert cost_of(topk, "allgather", link, 2, behind=1).seconds == pytest.approx(0.021)
    assert cost_of(topk, "allgather", link, 2, behind=0.05).seconds == pytest.approx(0.125 - 0.05)
    assert cost_of(topk, "alltoall", link, 2, behind=1) == cost_of(topk, "alltoall", link, 2)


def test_auto_blames_the_round_trip_only_where_it_is_to_blame():
    def reason(megabytes_per_second, round_trip):
        link = Link(megabytes_per_second * MEGABYTE, round_trip)
        return choosing.choose(CODECS, 0.1, link, 2).reason

    assert "--sync updates hides it" in reason(100, 0.1)
    assert "--sync updates" not in reason(100, 0.001) + reason(0.1, 0.1)


def test_auto_takes_no_compressor_that_saves_no_bytes():
    tiny = [codec._replace(payload_bytes=13 if at else 4) for at, codec in enumerate(CODECS)]
    assert choosing.choose(tiny, 0.001, Link(MEGABYTE, 1.0), 2).rung == 0


def test_at_its_break_even_bandwidth_a_compressor_takes_as_long_as_dense():
    def both(codec, communicator, rate, ranks):
        link = Link(rate, 0.001)
        dense = cost_of(CODECS[0], "allreduce", link, ranks)
        return cost_of(codec, communicator, link, ranks), dense

    rate = break_even(*both(CODECS[2], "allgather", MEGABYTE, 4))
    compressed, dense = both(CODECS[2], "allgather", rate, 4)
    assert compressed.seconds == pytest.approx(dense.seconds)
    assert break_even(*both(CODECS[2], "allgather", MEGABYTE, 8)) is None
    assert break_even(*both(CODECS[1]._replace(seconds=0), "allreduce", MEGABYTE, 8)) == math.inf


@pytest.mark.parametrize(
    "megabytes_per_second, step_seconds, ranks, expected",
    [
        (10_000, 1, 2, "none by allreduce, the mildest that adds under 10%"),
        (1000, 1, 2, "fp16 by allreduce"),
        (500, 1, 2, "u8bit by allgather"),
        (100, 1, 2, "topk at 0.05 by allgather"),
        (100, 1, 64, "topk at 0.01 by alltoall"),
        (1, 0.01, 2, "topk+sign at 0.002 by allgather, the mildest within 5% of the fastest"),
        (100_000, 0.001, 2, "none by allreduce, the mildest within 5% of the fastest"),
    ],
)
def test_the_mildest_setting_that_is_fast_enough_is_chosen(
    megabytes_per_second, step_seconds, ranks, expected
):
    link = Link(megabytes_per_second * MEGABYTE, 0.0001)
    assert f"auto chose {expected}" in choosing.choose(CODECS, step_seconds, link, ranks).reason


@pytest.mark.parametrize("shapes", [[(300, 100), (100,), ()], [(5000, 4000), *[(900, 900)] * 30]])
def test_a_codec_is_measured_on_the_whole_model_even_if_it_is_sampled(shapes):
    codec = probes.measure_codec({"compressor": "fp16"}, shapes)
    assert codec.payload_bytes == pytest.approx(2 * sum(np.prod(shape) for shape in shapes))
    assert codec.seconds > 0


def test_auto_refuses_what_it_cannot_choose():
    with pytest.raises(UsageError, match="chooses the memory too"):
        grace_from_params({"compressor": "auto", "memory": "none"})
    with tf.Graph().as_default(), pytest.raises(UsageError, match="DistributedOptimizer"):
        grace_from_params({"compressor": "auto"}).step(tf.ones([3]), "w")


def job(folder, last_step, grace):
    """Returns each step's payload and the weights. A step overflows before and after the choice."""
    with tf.Graph().as_default():
        model, step = LinearLoss([(50_000,), (7,)]), tf.train.get_or_create_global_step()
        optimizer = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(1), grace=grace)
        train = hvd.LossScaleOptimizer(optimizer, 8).minimize(model.loss, step)
        hooks, sent = [hvd.RankCheckpointHook(folder, 100, last_step)], []
        with tf.train.SingularMonitoredSession(hooks) as session:
            read = session.raw_session().run
            while not session.should_stop():
                if read(step) in (2, 8):
                    session.run(train, model.feed(0, np.inf))
                sent.append(session.run([train, optimizer.traffic.sent], model.feed(read(step)))[1])
            return sent, read(model.variables)


@pytest.mark.ranks(3)
@pytest.mark.unoptimized
def test_a_choice_that_slices_the_gradients_is_kept_too(shared_dir, ranks):
    test_auto_is_dense_then_its_choice_and_keeps_that_across_a_resume(shared_dir, 2, ranks)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("rung", [pytest.param(None, marks=pytest.mark.unoptimized), 4])
def test_auto_is_dense_then_its_choice_and_keeps_that_across_a_resume(shared_dir, rung, ranks):
    """A slow link cannot be had here, so all but one case overrule the measured choice."""
    choose, grace = choosing.measure_and_choose, grace_from_params({"compressor": "auto"})
    told = rung and choosing.Recommendation(rung, choosing.params_of(rung, ranks), "As told.")
    with mock.patch.object(choosing, "measure_and_choose", lambda *given: told or choose(*given)):
        sent, _ = job(shared_dir / "auto", 7, grace)
    assert all(choice == grace.choice for choice in from_all_ranks(grace.choice))
    assert sent[: auto.TIMED_STEPS - 1] == [4 * 50_007] * (auto.TIMED_STEPS - 1)

    resumed = grace_from_params({"compressor": "auto"})
    later, weights = job(shared_dir / "auto", 16, resumed)
    assert resumed.choice is None
    assert_same_on_all_ranks(weights)
    named = grace_from_params({**grace.choice.params, "dense_steps": auto.TIMED_STEPS - 1})
    wanted_sent, wanted = job(shared_dir / "named", 16, named)
    assert later == pytest.approx(wanted_sent[7:], abs=64)
    # Under alltoall a slice's owner follows from the name, which has the branch's suffix.
    atol = 0.3 if grace.choice.params["communicator"] == "alltoall" else 0
    np.testing.assert_allclose(weights[0], wanted[0], atol=atol)


@pytest.mark.ranks(2)
@pytest.mark.unoptimized
def test_two_optimizers_can_choose_in_one_step():
    graces = [grace_from_params({"compressor": "auto"}) for _ in range(2)]
    train = []
    for grace in graces:
        weight = tf.Variable(tf.ones([100]))
        optimizer = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(1), grace=grace)
        train.append(optimizer.minimize(tf.reduce_sum(weight), var_list=[weight]))
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for _ in range(auto.TIMED_STEPS):
            session.run(train)
    assert all(grace.choice for grace in graces)
