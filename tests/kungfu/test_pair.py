"""Pair averaging. Ranks that step in turns give an outcome that a simulation can follow."""

import collections

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire import kungfu
from gradwire.collectives.peers import choose_peer
from tests.graph_helpers import from_all_ranks, started_session
from tests.kungfu import simulation as sim
from tests.kungfu.simulation import Problem, Simulation, assert_close, momentum
from tests.ranks import CHECKOUT, launch


def test_the_next_rank_is_drawn_twice_as_often_as_another_and_the_own_never():
    counts = collections.Counter(choose_peer(7, 3, 4, count) for count in range(4000))
    np.testing.assert_allclose([counts[rank] for rank in range(4)], [2000, 1000, 1000, 0], 0.1)


def take_turns(session, train, problem, expected, step, seed=0):
    for rank in range(len(expected.weights)):
        gradients, peer = expected.gradients(step), choose_peer(seed, rank, 3, step)
        expected.weights[rank] = (expected.weights[rank] + expected.weights[peer]) / 2
        expected.apply(gradients, rank)
        if rank == problem.rank:
            session.run(train, problem.feed(step))
        from_all_ranks(None)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", ["reference", "resource", "keras", "inside", "outside"])
def test_ranks_in_turns_follow_the_rule(kind, ranks):
    problem, expected = Problem(kind in ("resource", "keras")), Simulation(ranks)
    expected.weights[:] = expected.weights[0]
    inner = tf.keras.optimizers.SGD(sim.RATE, sim.MOMENTUM) if kind == "keras" else momentum()
    inner = hvd.LossScaleOptimizer(inner) if kind == "inside" else inner
    optimizer = kungfu.PairAveragingOptimizer(inner, seed=5)
    optimizer = hvd.LossScaleOptimizer(optimizer) if kind == "outside" else optimizer
    if kind == "keras":
        train = optimizer.minimize(problem.compute_loss, [problem.vector, problem.table])
    else:
        train = optimizer.minimize(problem.loss)
    assert not any(op.type.startswith("Horovod") for op in train.graph.get_operations())
    start = kungfu.BroadcastGlobalVariablesOp()
    with started_session() as session:
        session.run(start)
        for step in range(4):
            if kind.endswith("side") and problem.rank == 1:
                session.run(train, problem.feed(step, overflows=True))
            take_turns(session, train, problem, expected, step, seed=5)
            assert_close(problem.weights(session), expected.weights[problem.rank])


@pytest.mark.ranks(3)
def test_an_interval_puts_the_mean_of_all_between_the_pair_steps(ranks):
    problem, expected = Problem(), Simulation(ranks)
    train = kungfu.AdaptiveSGDOptimizer(momentum(), interval=3).minimize(problem.loss)
    with started_session() as session:
        for step in range(5):
            if step % 3:
                take_turns(session, train, problem, expected, step)
            else:
                session.run(train, problem.feed(step))
                expected.averaging(step, alpha=1)
                from_all_ranks(None)
            assert_close(problem.weights(session), expected.weights[problem.rank])


@pytest.mark.ranks(3)
def test_a_peer_that_has_diverged_is_not_averaged_with():
    problem = Problem()
    train = kungfu.PairAveragingOptimizer(momentum()).minimize(problem.loss)
    with started_session() as session:
        for step in range(8):
            session.run(train, problem.feed(step, overflows=problem.rank == 1))
            from_all_ranks(None)
        assert np.isfinite(problem.weights(session)).all() == (problem.rank != 1)


@pytest.mark.ranks(3)
def test_keras_fit_takes_another_number_of_steps_on_each_rank():
    rank = kungfu.current_rank()
    model = tf.keras.Sequential([tf.keras.layers.Dense(1, input_shape=[2], name="layer")])
    model.compile(kungfu.PairAveragingOptimizer(tf.keras.optimizers.SGD(0.2)), "mse")
    inputs = np.random.RandomState(rank).randn(800 if rank else 8, 2)
    callbacks = [kungfu.BroadcastGlobalVariablesCallback()]
    model.fit(inputs, inputs @ [2, -1], batch_size=8, verbose=0, callbacks=callbacks)
    # The others keep averaging with the model at which rank 0 stopped, and that holds them back.
    errors = from_all_ranks(np.linalg.norm(model.get_weights()[0].ravel() - [2, -1]))
    assert 0.01 < max(errors[1:]) < errors[0]


def check_the_uneven_job(transport, folder):
    script = CHECKOUT / "tests" / "kungfu" / "uneven_job.py"
    job = launch(script, 3, folder, env={"OMPI_MCA_btl": transport}, timeout=90)
    assert job.returncode == 0 and job.stdout.count("finished") == 3, job.stdout + job.stderr


def test_a_frozen_rank_and_one_that_has_left_hold_nobody_up(tmp_path):
    check_the_uneven_job("self,vader", tmp_path)
