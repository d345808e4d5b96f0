"""What the conformance suite does not ask of `Alltoall`: its traffic, and users' own parts."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.compression import Alltoall, Compressor, ResidualMemory, TopKCompressor
from gradwire.compression.engine.state import StateAccess
from tests.graph_helpers import (
    LinearLoss,
    assert_same_on_all_ranks,
    from_all_ranks,
    started_session,
    topk,
)

SGD = tf.train.GradientDescentOptimizer
SHAPES = [(70, 100), (2100,), (5,), ()]


class AboveOne(Compressor):
    """Its payloads differ in length, and hold a scalar and booleans."""

    def __init__(self):
        super().__init__(tensors_size_are_same=False)

    def compress(self, tensor, name):
        kept = tf.abs(tensor) > 1
        return [kept, tf.boolean_mask(tensor, kept) / 2, tf.constant(2, tf.int8)], tf.shape(tensor)

    def decompress(self, tensors, ctx):
        kept, halves, two = tensors
        return tf.scatter_nd(tf.cast(tf.where(kept), tf.int32), halves * tf.cast(two, "float"), ctx)


def run(grc, steps=4):
    """Returns the weights, the residuals and the last step's traffic."""
    with tf.Graph().as_default():
        model = LinearLoss(SHAPES)
        optimizer = hvd.DistributedOptimizer(SGD(1), grace=grc)
        train, state = optimizer.minimize(model.loss), StateAccess()
        with started_session() as session:
            for step in range(steps):
                traffic = session.run([train, optimizer.traffic], model.feed(step))[1]
            return model, session.run(model.variables), state.get(session), traffic


def on_the_general_path(grc):
    grc.send_receive = grc.send_receive
    return grc


@pytest.mark.ranks(3)
@pytest.mark.parametrize("is_users", [False, True])
def test_nothing_is_lost_in_either_round(ranks, is_users):
    compressor = AboveOne() if is_users else TopKCompressor(0.1)
    model, weights, state, _ = run(Alltoall(compressor, ResidualMemory()))
    assert_same_on_all_ranks(weights)
    for number, weight in enumerate(weights):
        given = sum(model.gradients(r, step)[number] for r in range(ranks) for step in range(4))
        kept = np.sum(from_all_ranks(state[f"w{number}:0/residual"]), 0).reshape(SHAPES[number])
        np.testing.assert_allclose(kept - ranks * weight, given, atol=1e-4)
    assert np.count_nonzero(weights[0]) and np.count_nonzero(state["w0:0/residual"])


@pytest.mark.ranks(2)
def test_both_paths_cut_the_same_slices():
    fast = run(topk(communicator="alltoall"))[1]
    general = run(on_the_general_path(topk(communicator="alltoall")))[1]
    for one, other in zip(fast, general):
        np.testing.assert_allclose(one, other, atol=1e-5)


@pytest.mark.ranks(3)
def test_a_rank_receives_what_a_ring_would_bring_it():
    gathered = run(topk())[3]
    received = np.mean(from_all_ranks(run(topk(communicator="alltoall"))[3].received))
    assert gathered.received == pytest.approx(2 * gathered.sent, rel=0.02)
    assert received == pytest.approx(4 / 3 * gathered.sent, rel=0.05)


@pytest.mark.ranks(3)
def test_all_stop_at_the_step_where_one_runs_out_of_data(shared_dir):
    batch = tf.data.make_one_shot_iterator(tf.data.Dataset.range(5 - hvd.rank() // 2)).get_next()
    loss = tf.reduce_sum(tf.get_variable("w", [4000]) * tf.cast(batch, tf.float32))
    optimizer = hvd.DistributedOptimizer(SGD(1), grace=topk(communicator="alltoall"))
    train = optimizer.minimize(loss, tf.train.get_or_create_global_step())
    with tf.train.MonitoredTrainingSession(hooks=[hvd.RankCheckpointHook(shared_dir)]) as session:
        while not session.should_stop():
            session.run(train)
    assert tf.train.load_variable(str(shared_dir), "global_step") == 4
