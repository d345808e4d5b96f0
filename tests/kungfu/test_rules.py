"""The synchronous rules against a NumPy simulation of all ranks."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire import kungfu
from gradwire.compression.engine.state import StateAccess
from gradwire.errors import UsageError
from tests.graph_helpers import assert_same_on_all_ranks, from_all_ranks, started_session, topk
from tests.kungfu import simulation as sim
from tests.kungfu.simulation import RULES, SIZE, Problem, Simulation, assert_close, momentum

pytestmark = pytest.mark.ranks(3)


@pytest.mark.parametrize("name", RULES)
def test_each_step_follows_the_rule(name, ranks):
    """Keras, below, has resource variables under every rule."""
    problem, expected = Problem(use_resource=name == "every"), Simulation(ranks)
    optimizer, count = sim.distributed(name, momentum()), tf.train.get_or_create_global_step()
    train = optimizer.minimize(problem.loss, count)
    with started_session() as session:
        for step in range(5):
            _, traffic = session.run([train, optimizer.traffic], problem.feed(step))
            sim.simulate(name, expected, step)
            assert_close(problem.weights(session), expected.weights[problem.rank])
            assert (traffic.sent == traffic.received == 0) == (name == "every" and step % 3 > 0)
            if name == "adaptive" and step >= 2:
                slots = session.run(optimizer.variables())
                assert_same_on_all_ranks([problem.weights(session), *slots])
        assert session.run([count, problem.idle]) == [5, sim.first_weights(problem.rank)[0]]


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_gradient_that_is_the_weight_itself_is_the_one_before_averaging(use_resource):
    rank = kungfu.current_rank()
    weight = tf.Variable(np.full(1000, rank, np.float32), use_resource=use_resource)
    optimizer = kungfu.SyncModelAveragingSGDOptimizer(tf.train.GradientDescentOptimizer(1))
    train = optimizer.apply_gradients([(weight.value(), weight)])
    with started_session() as session:
        session.run(train)
        assert_close(session.run(weight), 1 - rank)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", RULES)
def test_keras_fit_follows_the_rule(name, ranks):
    """The prediction is w.x, so the loss below has the gradient w + x."""
    rank, expected = kungfu.current_rank(), Simulation(ranks)
    expected.weights[:] = expected.weights[0]
    layer = tf.keras.layers.Dense(1, use_bias=False, input_shape=[SIZE], name="layer")
    model, inner = tf.keras.Sequential([layer]), tf.keras.optimizers.SGD(sim.RATE, sim.MOMENTUM)
    model.compile(sim.distributed(name, inner), lambda _, out: out + tf.nn.l2_loss(layer.kernel))
    model.set_weights([sim.first_weights(rank)[:SIZE, None]])
    inputs = np.array([sim.pull(rank, step) for step in range(5)])
    callbacks = [kungfu.BroadcastGlobalVariablesCallback()]
    model.fit(inputs, np.zeros(5), batch_size=1, shuffle=False, verbose=0, callbacks=callbacks)
    for step in range(5):
        sim.simulate(name, expected, step)
    assert_close(model.get_weights()[0].ravel(), expected.weights[rank, :SIZE])
    assert tf.keras.backend.get_value(inner.iterations) == 5


@pytest.mark.parametrize("alpha", [1, 0.5])
def test_top_k_of_the_change_follows_its_rule_and_loses_nothing(alpha, ranks):
    problem, expected = Problem(), Simulation(ranks)
    grace = topk(0.1, dense_names="table")
    optimizer = kungfu.SynchronousAveragingOptimizer(momentum(), alpha=alpha, every=2, grace=grace)
    train, state = optimizer.minimize(problem.loss), StateAccess()
    anchor, residuals = expected.weights.mean(0), np.zeros_like(expected.weights)
    with started_session() as session:
        for step in range(7):
            gradients = expected.gradients(step)
            if step % 2 == 0:
                owed = residuals + alpha * (expected.weights - anchor)
                sent = owed.copy()
                for row in sent if step else []:
                    row[np.argsort(np.abs(row[:SIZE]))[:-4]] = 0
                residuals, kept = owed - sent, (1 - alpha) * (expected.weights - anchor)
                anchor = anchor + sent.mean(0)
                expected.weights = anchor + kept
            expected.apply(gradients)
            _, traffic = session.run([train, optimizer.traffic], problem.feed(step))
            assert_close(problem.weights(session), expected.weights[problem.rank])
            assert step == 0 or (0 < traffic.sent < traffic.dense / 2) == (step % 2 == 0)
        (residual,) = (each for key, each in state.get(session).items() if "residual" in key)
        assert_close(residual, residuals[problem.rank, :SIZE])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("compressor", ["topk", "efsignsgd", "powersgd", "fp16"])
def test_compressed_averaging_ends_on_the_true_mean(compressor):
    """The ranks move apart once and then stand still, while the residuals drain."""
    weight, push = tf.Variable(tf.zeros([16, 12])), tf.placeholder(tf.float32, [16, 12])
    grace = topk(compressor=compressor, momentum_factor=0)
    sgd = tf.train.GradientDescentOptimizer(1)
    train = kungfu.SyncModelAveragingSGDOptimizer(sgd, grace=grace).apply_gradients(
        [(push, weight)]
    )
    mine = np.random.RandomState(kungfu.current_rank()).uniform(-1, 1, [16, 12])
    with started_session() as session:
        for step in range(60):
            session.run(train, {push: mine * (step == 0)})
        assert_same_on_all_ranks([session.run(weight)])
        np.testing.assert_allclose(
            session.run(weight), -np.mean(from_all_ranks(mine), 0), atol=0.05
        )


def test_synchronous_sgd_with_grace_is_the_distributed_optimizer():
    results = []
    for distribute in (kungfu.SynchronousSGDOptimizer, hvd.DistributedOptimizer):
        with tf.Graph().as_default():
            problem = Problem()
            train = distribute(momentum(), grace=topk(dense_below=10)).minimize(problem.loss)
            with started_session() as session:
                for step in range(3):
                    session.run(train, problem.feed(step))
                results.append(problem.weights(session))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("name, examples", [("every", 6), ("every", 7), ("adaptive", 6)])
def test_under_the_hooks_all_stop_when_one_ranks_data_ends(name, examples):
    rank = kungfu.current_rank()
    weight, statistic = tf.Variable(1.0 + rank), tf.Variable(0.0, trainable=False)
    data = tf.data.Dataset.range(examples if rank == 1 else 20).make_one_shot_iterator().get_next()
    count = tf.train.get_or_create_global_step()
    train = sim.distributed(name, momentum()).minimize(weight * tf.cast(data, tf.float32), count)
    train, seen = tf.group(train, statistic.assign_add(1.0 + rank)), []
    hooks = [kungfu.BroadcastGlobalVariablesHook(), kungfu.AdaSGDHook(3)]
    last = tf.train.FinalOpsHook(count)
    with tf.train.SingularMonitoredSession([*hooks, last]) as session:
        while not session.should_stop():
            session.run(train)
            seen.append(session.raw_session().run(statistic))
    assert last.final_ops_values == examples and seen[:4] == [1 + rank, 2 + 2 * rank, 3, 4 + rank]


def test_the_broadcast_hook_leaves_restored_replicas_apart(shared_dir):
    ends = []
    for steps in (2, 0):
        with tf.Graph().as_default():
            problem, count = Problem(), tf.train.get_or_create_global_step()
            train = sim.distributed("averaging", momentum()).minimize(problem.loss, count)
            hooks = [hvd.RankCheckpointHook(shared_dir), kungfu.BroadcastGlobalVariablesHook()]
            with tf.train.SingularMonitoredSession(hooks) as session:
                for step in range(steps):
                    session.run(train, problem.feed(step))
                ends.append(problem.weights(session.raw_session()).tobytes())
    assert ends[0] == ends[1] and len(set(from_all_ranks(ends[0]))) == 3


def test_the_mean_model_is_lent_and_the_initializer_copies_rank_0(ranks):
    problem, first = Problem(), Simulation(ranks).weights
    optimizer = sim.distributed("averaging", momentum())
    optimizer.minimize(problem.loss)
    initializer = optimizer.distributed_initializer()
    with tf.train.MonitoredSession() as session:
        with kungfu.mean_model(session):
            assert_close(problem.weights(session), first.mean(0))
        np.testing.assert_array_equal(problem.weights(session), first[problem.rank])
        session.run(initializer)
        np.testing.assert_array_equal(problem.weights(session), first[0])


def test_the_collective_ops_and_the_queries(ranks):
    rank = kungfu.current_rank()
    assert from_all_ranks([rank, kungfu.current_local_rank()]) == [[0, 0], [1, 1], [2, 2]]
    assert kungfu.current_cluster_size() == kungfu.current_local_size() == ranks
    slices = tf.IndexedSlices(tf.ones([1]), tf.constant([rank]), tf.constant([4]))
    number, nothing, matrix, rows = kungfu.group_all_reduce([rank, None, tf.eye(2), slices])
    others = [kungfu.all_reduce(rank + 2, op) for op in ("sum", "min", "max", "prod")]
    with tf.Session() as session:
        values = session.run([number, matrix, rows, others, kungfu.barrier()])
    np.testing.assert_equal(values, [3, 3 * np.eye(2), [1, 1, 1, 0], [9, 2, 4, 24], nothing])
    kungfu.run_barrier()


def test_what_cannot_work_is_refused():
    for arguments, keywords in [((5,), {}), ((), {}), ((), {"interval": 2, "change_step": 2})]:
        with pytest.raises(TypeError, match=r"change_step=N.*interval=N"):
            kungfu.AdaptiveSGDOptimizer(momentum(), *arguments, **keywords)
    with pytest.raises(TypeError, match="got 'adam'"):
        kungfu.PairAveragingOptimizer("adam")
    with pytest.raises(UsageError, match="only once"):
        kungfu.PairAveragingOptimizer(kungfu.SynchronousSGDOptimizer(momentum()))
    with pytest.raises(UsageError, match="alpha is 2"):
        kungfu.SynchronousAveragingOptimizer(momentum(), alpha=2)
    lossy = [topk(memory="none"), topk(memory_beta=0.5)]
    for grace in lossy + [topk(compressor=name) for name in ("signsgd", "dgc", "powersgd")]:
        with pytest.raises(UsageError, match="Use TopKCompressor with ResidualMemory"):
            kungfu.SynchronousAveragingOptimizer(momentum(), grace=grace)
