"""`exchange="updates"`, against the rule in NumPy."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import gradwire.keras
import gradwire.tensorflow as hvd
from gradwire.checkpoints.checkpointer import Checkpointer
from gradwire.collectives import roles
from gradwire.collectives.group import Group
from gradwire.compression import Allgather, ResidualMemory, TopKCompressor, grace_from_params
from gradwire.errors import UsageError
from gradwire.rank_state import rank_state
from tests import codec_oracles
from tests.graph_helpers import assert_same_on_all_ranks, from_all_ranks, started_session
from tests.kungfu.simulation import SIZE, Problem, Simulation, assert_close, first_weights, momentum
from tests.user_parts import LazyMemory, PlainTopK


class Expected(Simulation):
    def __init__(self, ranks, compressor, every=1, apart=False, hosts=None):
        super().__init__(ranks)
        self.weights[:] = self.weights if apart else self.weights[0]
        self.anchor = None if apart else self.weights[0].copy()
        self.compressor, self.every = compressor, every
        self.hosts = hosts or [[rank] for rank in range(ranks)]

    def compressed(self, change):
        parts = np.split(change.astype(np.float32), [SIZE])
        rule = codec_oracles.compressed
        return np.concatenate([rule(self.compressor, x, codec_oracles.PARAMS, None) for x in parts])

    def step(self, step):
        self.apply(self.gradients(step))
        if self.anchor is None:
            self.weights[:] = self.anchor = self.weights.mean(0)
        elif (step + 1) % self.every == 0:
            for ranks in self.hosts:
                self.weights[ranks] = self.weights[ranks].mean(0)
            sent = np.array([self.compressed(own - self.anchor) for own in self.weights])
            self.weights += sent.mean(0) - sent
            self.anchor = self.anchor + sent.mean(0)


def grace(compressor, **more):
    if compressor == "plain":
        return Allgather(PlainTopK(0.1), ResidualMemory())
    return grace_from_params({"compressor": compressor, **codec_oracles.PARAMS, **more})


def together(problem):
    """A session in which all ranks have the weights of rank 0."""
    session = started_session()
    problem.vector.load(first_weights(0)[:SIZE], session)
    problem.table.load(first_weights(0)[SIZE:].reshape(4, 2), session)
    return session


def trained_by(optimizer, problem, grc, **options):
    optimizer = hvd.DistributedOptimizer(optimizer, grace=grc, exchange="updates", **options)
    return optimizer, optimizer.minimize(problem.loss, tf.train.get_or_create_global_step())


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize(
    "compressor, every, apart",
    [
        ("topk+sign", 1, False),
        ("topk+sign", 3, True),
        ("topk", 2, False),
        ("plain", 1, False),
        ("efsignsgd", 1, False),
        ("none", 2, False),
    ],
)
def test_it_follows_the_rule(compressor, every, apart, ranks):
    problem = Problem(use_resource=every == 2)
    optimizer, train = trained_by(momentum(), problem, grace(compressor), sync_every=every)
    oracle = "topk" if compressor == "plain" else compressor
    expected = Expected(ranks, oracle, every, apart and ranks > 1)
    with started_session() if apart else together(problem) as session:
        for step in range(7):
            traffic = session.run([train, optimizer.traffic], problem.feed(step))[1]
            expected.step(step)
            assert_close(problem.weights(session), expected.weights[problem.rank])
            is_first = apart and ranks > 1 and step == 0
            assert (traffic.sent > 0) == (is_first or (step + 1) % every == 0)


@pytest.mark.ranks(3)
def test_a_host_takes_its_mean_first():
    problem, expected = Problem(), Expected(3, "topk+sign", hosts=[[0, 1], [2]])
    grc = grace("topk+sign", communicator="hierarchical", ranks_per_host=2)
    _, train = trained_by(momentum(), problem, grc)
    with together(problem) as session:
        for step in range(4):
            session.run(train, problem.feed(step))
            expected.step(step)
            assert_close(problem.weights(session), expected.weights[problem.rank])
    roles.release()


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "compressor, more",
    [
        ("topk+qsgd", {"communicator": "alltoall"}),
        ("randomk", {}),
        ("topk+sign", {"dense_below": 10, "dense_steps": 2, "ratio_warmup_steps": 4}),
    ],
)
def test_no_exchange_moves_the_mean_model(compressor, more):
    """The problem is linear, so the mean model is that of synchronous SGD."""
    problem, expected = Problem(), Simulation(3)
    expected.weights[:] = expected.weights[0]
    _, train = trained_by(momentum(), problem, grace(compressor, **more))
    with together(problem) as session:
        for step in range(6):
            session.run(train, problem.feed(step))
            expected.sgd(step)
            weights = from_all_ranks(problem.weights(session))
            assert_close(np.mean(weights, 0), expected.weights[0])
            is_dense = step < more.get("dense_steps", 0)
            assert (len({each.tobytes() for each in weights}) == 1) == is_dense


@pytest.mark.ranks(2)
def test_an_unbiased_compressor_leaves_nothing_in_the_weights():
    problem = Problem()
    _, train = trained_by(momentum(), problem, grace("terngrad"))
    with together(problem) as session:
        session.run(train, problem.feed(0))
        assert_same_on_all_ranks([problem.weights(session)])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("scaler", ["inside", "outside"])
def test_an_overflow_on_one_rank_is_skipped_by_all(scaler):
    problem, expected = Problem(), Expected(2, "topk+sign")
    scaled = tf.train.experimental.MixedPrecisionLossScaleOptimizer
    inner = scaled(momentum(), "dynamic") if scaler == "inside" else momentum()
    optimizer = hvd.DistributedOptimizer(inner, grace=grace("topk+sign"), exchange="updates")
    train = (optimizer if scaler == "inside" else scaled(optimizer, "dynamic")).minimize(
        problem.loss
    )
    with together(problem) as session:
        for step in range(3):
            session.run(train, problem.feed(step, problem.rank == 1))
            session.run(train, problem.feed(step))
            expected.step(step)
            assert_close(problem.weights(session), expected.weights[problem.rank])


@pytest.mark.ranks(2)
def test_without_loss_scaling_a_nan_reaches_all_ranks():
    problem = Problem()
    _, train = trained_by(momentum(), problem, grace("topk+sign"))
    with together(problem) as session:
        session.run(train, problem.feed(0, problem.rank == 1))
        assert np.isnan(problem.weights(session)).all()


@pytest.mark.ranks(3)
def test_it_resumes_exactly_and_saves_the_mean_model(shared_dir):
    problem = Problem()
    _, train = trained_by(momentum(), problem, grace("topk+qsgd"), sync_every=2)
    checkpointer, ends = Checkpointer(shared_dir, rank_state(), Group()), []
    for first in (0, 3):
        with started_session() as session:
            checkpointer.restore(session)
            for step in range(first, 6):
                session.run(train, problem.feed(step))
                if step == 2:
                    checkpointer.save(session, 3)
                    mean = np.mean(from_all_ranks(session.run(problem.vector)), 0)
            ends.append(problem.weights(session).tobytes())
    assert ends[0] == ends[1] and len(set(from_all_ranks(ends[0]))) == 3
    assert_close(tf.train.load_variable(str(shared_dir), "vector"), mean)


@pytest.mark.ranks(2)
def test_keras_trains_and_validates_the_mean_model():
    inputs = np.random.RandomState(hvd.rank()).normal(size=(64, 20)).astype(np.float32)
    model = tf.keras.Sequential([tf.keras.layers.Dense(1, input_shape=[20])])
    optimizer = gradwire.keras.DistributedOptimizer(
        tf.keras.optimizers.Adam(0.05), grace=grace("topk+sign"), exchange="updates"
    )
    model.compile(optimizer, "mse")
    callbacks = gradwire.keras.callbacks
    both = [callbacks.BroadcastGlobalVariablesCallback(0), callbacks.MeanModelCallback()]
    held_out = np.eye(20), np.ones(20)
    history = model.fit(inputs, inputs.sum(1), 8, 15, 0, both, validation_data=held_out).history
    assert_same_on_all_ranks(model.get_weights())
    np.testing.assert_allclose(*from_all_ranks(history["val_loss"]), rtol=1e-5)
    assert history["val_loss"][-1] < 0.01 * history["val_loss"][0]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"grace": grace("powersgd")}, "does not tell what one rank has sent"),
        ({"grace": grace("dgc+sign")}, "DgcMemory adds momentum"),
        ({"grace": grace("signsgd")}, "a learning rate of its own"),
        ({"grace": grace_from_params({"compressor": "auto"})}, "'auto' weighs gradients"),
        ({"grace": Allgather(TopKCompressor(), LazyMemory())}, "in place of LazyMemory"),
        ({"backward_passes_per_step": 2}, "takes no backward_passes_per_step"),
        ({"sync_every": 0}, "sync_every is 0"),
        ({"exchange": "update"}, 'must be "gradients" or "updates"'),
        ({"exchange": "gradients", "sync_every": 2}, 'goes with exchange="updates"'),
    ],
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        hvd.DistributedOptimizer(momentum(), **{"exchange": "updates", **options})
