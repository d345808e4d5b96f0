"""The shared training op under each `sync`, against the simulation of the rules."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from gradwire.checkpoints.checkpointer import Checkpointer
from gradwire.collectives.group import Group
from gradwire.graphs import per_graph
from gradwire.rank_state import rank_state
from gradwire.training.minimization import Minimizations, divergence_in
from gradwire.training.train_op import train_step
from tests.graph_helpers import assert_same_on_all_ranks, from_all_ranks, started_session
from tests.kungfu import simulation as sim
from tests.kungfu.simulation import Problem, Simulation, assert_close, momentum

pytestmark = pytest.mark.ranks(3)

PARAMS = {
    "every": {"sync": "averaging", "sync_alpha": 0.5, "sync_every": 3},
    "adaptive": {"sync": "adaptive", "sync_change_step": 3},
}


class Clipping(Simulation):
    def apply(self, gradients):
        super().apply(gradients * np.minimum(1, 5 / np.linalg.norm(gradients, axis=1))[:, None])


@pytest.mark.parametrize("name", PARAMS)
def test_ranks_skip_together_and_clip_what_they_apply(name, ranks):
    problem, expected = Problem(), Clipping(ranks)
    statistic = tf.Variable(0.0, trainable=False)
    tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, statistic.assign_add(1))
    params = {**PARAMS[name], "loss_scale": 4.0}
    train = train_step(momentum(), problem.loss, params, max_norm=5, gradient_scale=8)
    (recorded,) = per_graph(Minimizations).run_by(train.op)
    with started_session() as session:
        for step in range(5):
            for overflows in (True, False):
                feed = problem.feed(step, overflows and problem.rank == 1)
                (_, loss, applied), traffic = session.run([train[:3], recorded.step.traffic], feed)
                assert applied != overflows
                assert_same_on_all_ranks([loss])
            sim.simulate(name, expected, step)
            assert_close(problem.weights(session), expected.weights[problem.rank])
            assert (traffic.sent == 0) == (name == "every" and step % 3 > 0)
        assert session.run([statistic, tf.train.get_global_step()]) == [5, 5]


@pytest.mark.parametrize("sync", ["averaging", "pair"])
def test_without_loss_scaling_a_nan_ends_the_step_before_any_update(sync):
    problem = Problem()
    train = train_step(momentum(), problem.loss, {"sync": sync})
    is_pair = rank_state().is_asynchronous
    assert is_pair == (sync == "pair") and rank_state().may_differ
    assert is_pair != any(op.type.startswith("Horovod") for op in train.op.graph.get_operations())
    with started_session() as session:
        if problem.rank == 2 or not is_pair:
            with pytest.raises(tf.errors.InvalidArgumentError) as caught:
                session.run(train.op, problem.feed(0, problem.rank == 2))
            assert "the loss of rank 2 is" in divergence_in(caught.value)
        np.testing.assert_array_equal(problem.weights(session), sim.first_weights(problem.rank))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", PARAMS)
def test_resuming_compressed_averaging_is_exact(name, shared_dir, ranks):
    problem = Problem()
    grace = {"compressor": "topk", "compress_ratio": 0.1, "dense_below": 10}
    params = {**PARAMS[name], "sync_every": 2, "sync_change_step": 6, "grace": grace}
    train, checkpointer = (
        train_step(momentum(), problem.loss, params),
        Checkpointer(shared_dir, rank_state(), Group()),
    )
    ends = []
    for first in (0, 3):
        with started_session() as session:
            assert checkpointer.restore(session) == (first > 0)
            for step in range(first, 8):
                session.run(train.op, problem.feed(step))
                if step == 2:
                    checkpointer.save(session, 3)
            ends.append(problem.weights(session).tobytes())
    assert ends[0] == ends[1]
    assert len(set(from_all_ranks(ends[0]))) == (1 if name == "adaptive" else ranks)
