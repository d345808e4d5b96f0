"""The two-level exchange, on a host of two ranks and a host of one."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.collectives import roles
from gradwire.compression import Hierarchical, ResidualMemory, TopKCompressor, grace_from_params
from gradwire.errors import UsageError
from tests import codec_oracles
from tests.graph_helpers import LinearLoss, assert_same_on_all_ranks, gradient, started_session
from tests.user_parts import PlainTopK

pytestmark = pytest.mark.ranks(3)

HOSTS, SHAPES = [[0, 1], [2]], [(30, 10), (7,)]
SGD = tf.train.GradientDescentOptimizer


def hierarchical(compressor, ranks_per_host=2):
    if compressor == "plain":
        return Hierarchical(PlainTopK(0.1), ResidualMemory(), ranks_per_host=ranks_per_host)
    names = {"compressor": compressor, "communicator": "hierarchical"}
    return grace_from_params({**names, **codec_oracles.PARAMS, "ranks_per_host": ranks_per_host})


@pytest.mark.parametrize("compressor", ["none", "topk", "topk+sign", "dgc", "onebit", "plain"])
def test_each_host_compresses_its_sum_once(compressor):
    model, grc = LinearLoss(SHAPES), hierarchical(compressor)
    optimizer = hvd.DistributedOptimizer(SGD(1), grace=grc)
    results = [result for result, _ in optimizer.compute_gradients(model.loss)]
    name = "topk" if compressor == "plain" else compressor
    states = [[codec_oracles.Rank(name, grc.memory.catalog_name) for _ in HOSTS] for _ in SHAPES]
    with started_session() as session:
        for step in range(3):
            assert all(np.isnan(each).all() for each in session.run(results, model.feed(9, np.inf)))
            found, traffic = session.run([results, optimizer.traffic], model.feed(step))
            assert_same_on_all_ranks(found)
            for place, (result, by_host) in enumerate(zip(found, states)):
                sent = []
                for ranks, state in zip(HOSTS, by_host):
                    total = sum(model.gradients(rank, step)[place] for rank in ranks)
                    state.compensate(total.ravel() * np.float32(2 / 3))
                    sent.append(state.send(None))
                np.testing.assert_allclose(result.ravel(), np.mean(sent, 0), atol=1e-5)
            assert (traffic.sent > 0) == (traffic.received > 0) == (hvd.rank() != 1)
    roles.release()


@pytest.mark.parametrize("ranks_per_host", [None, 1, 2])
def test_sums_and_embeddings_are_exact_without_compression(ranks_per_host):
    grc, rank = hierarchical("none", ranks_per_host), hvd.rank()
    rows = tf.IndexedSlices(tf.ones([2, 3]) * (1 + rank), [rank, 4], [6, 3])
    total, table = hvd.grouped_allreduce([gradient(5, rank), rows], op=hvd.Sum, grace=grc)
    total, table = tf.Session().run([total, table])
    np.testing.assert_allclose(total, sum(gradient(5, each) for each in range(3)), atol=1e-5)
    assert table.indices.tolist() == [0, 1, 2, 4]
    np.testing.assert_allclose(table.values[:, 0], [1, 2, 3, 6], rtol=1e-6)
    roles.release()


@pytest.mark.parametrize("compressor", ["powersgd", "qsgd", "randomk", "signsgd", "fp16"])
def test_other_codecs_keep_the_replicas_together(compressor):
    model = LinearLoss(SHAPES)
    train = hvd.DistributedOptimizer(SGD(1), grace=hierarchical(compressor)).minimize(model.loss)
    with started_session() as session:
        session.run(train, model.feed(0))
        weights = session.run(model.variables)
    assert_same_on_all_ranks(weights)
    assert np.vdot(weights[0], sum(model.gradients(rank, 0)[0] for rank in range(3))) < 0
    roles.release()


@pytest.mark.parametrize("exchange", ["gradients", "updates"])
@pytest.mark.parametrize("shortest", [1, 2])
def test_a_rank_whose_input_ends_stops_both_hosts(exchange, shortest):
    batches = tf.data.Dataset.range(2 if hvd.rank() == shortest else 5)
    batch = tf.cast(tf.data.make_one_shot_iterator(batches).get_next(), tf.float32)
    weight, step = tf.Variable(tf.zeros([20])), tf.train.get_or_create_global_step()
    optimizer = hvd.DistributedOptimizer(SGD(1), grace=hierarchical("topk"), exchange=exchange)
    train, steps = optimizer.minimize(tf.reduce_sum(weight * batch), step), 0
    with tf.train.MonitoredSession(hooks=[hvd.BroadcastGlobalVariablesHook(0)]) as session:
        while not session.should_stop():
            session.run(train)
            steps += 1
    assert steps == 2
    roles.release()


def test_integers_are_refused():
    with pytest.raises(UsageError, match="floating-point"):
        hvd.allreduce(tf.constant([1]), grace=Hierarchical(TopKCompressor(), ranks_per_host=2))
    roles.release()
