"""Embedding gradients, which cross the exchange as rows."""

import warnings

import horovod.tensorflow as horovod
import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire import kungfu
from gradwire.compression import Allgather, NoneCompressor, ResidualMemory, grace_from_params
from gradwire.compression.engine.state import StateAccess
from gradwire.compression.registry import COMPRESSORS
from gradwire.errors import GradwireWarning, UsageError
from tests import oracles
from tests.graph_helpers import (
    assert_same_on_all_ranks,
    from_all_ranks,
    gradient,
    started_session,
    topk,
)

SGD = tf.train.GradientDescentOptimizer
OPTIMIZERS = {
    "adadelta": lambda: tf.train.AdadeltaOptimizer(1.0),
    "adagrad": lambda: tf.train.AdagradOptimizer(0.1),
    "adam": lambda: tf.train.AdamOptimizer(0.1),
    "ftrl": lambda: tf.train.FtrlOptimizer(0.1),
    "momentum": lambda: tf.train.MomentumOptimizer(0.1, 0.9),
    "proximal": lambda: tf.train.ProximalAdagradOptimizer(0.1, l1_regularization_strength=0.1),
    "rmsprop": lambda: tf.train.RMSPropOptimizer(0.1, momentum=0.5),
    "sgd": lambda: SGD(0.1),
}
# More rows than the sweep visits in a step.
LARGE = (40_000, 32)


def named(compressor, ratio=0.01, **others):
    return grace_from_params({"compressor": compressor, "compress_ratio": ratio, **others})


class Lookup:
    """A table of ones, and a loss whose gradient is the rows that are fed."""

    def __init__(self, shape, dtype=tf.float32, use_resource=True, name="table"):
        self.shape = shape
        self.table = tf.Variable(tf.ones(shape, dtype), name=name, use_resource=use_resource)
        self.ids = tf.placeholder(tf.int32, [None])
        self.values = tf.placeholder(dtype, [None, *shape[1:]])
        self.loss = tf.reduce_sum(tf.gather(self.table, self.ids) * self.values)

    def drawn(self, rank, step, count=12):
        """With repeats, in unequal counts, and never from the last tenth of the table."""
        ids = np.random.RandomState([rank, step]).randint(self.shape[0] * 9 // 10, size=count)
        ids = np.concatenate([ids, ids[:rank]])
        return ids, gradient((len(ids), *self.shape[1:]), rank, step)

    def feed(self, ids, values):
        return {self.ids: ids, self.values: values}

    def step(self, step, count=12):
        return self.feed(*self.drawn(hvd.rank(), step, count))

    def dense(self, ids, values):
        table = np.zeros(self.shape, np.float64)
        np.add.at(table, ids, values)
        return table

    def of_all_ranks(self, step, count=12):
        return [self.dense(*self.drawn(rank, step, count)) for rank in range(hvd.size())]

    def exchange(self, grc, **options):
        optimizer = hvd.DistributedOptimizer(SGD(1), grace=grc, **options)
        ((result, _),) = optimizer.compute_gradients(self.loss, [self.table])
        return result, optimizer.traffic


def residual_of_all_ranks(state, session, shape):
    mine = state.get(session).get("table:0/residual", np.zeros(shape)).reshape(shape)
    return sum(from_all_ranks(mine))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("use_resource", [False, True])
def test_none_gives_horovods_result_under_every_optimizer(use_resource):
    pairs, feeds = {}, []
    for name, make in OPTIMIZERS.items():
        ours, theirs = (Lookup((20, 3), use_resource=use_resource, name=name) for _ in range(2))
        pairs[name] = ours.table, theirs.table
        feeds += [ours, theirs]
        for model, optimizer in (
            (ours, hvd.DistributedOptimizer(make(), grace=named("none"))),
            (theirs, horovod.DistributedOptimizer(make())),
        ):
            optimizer.minimize(model.loss, var_list=[model.table])
    with started_session() as session:
        for step in range(3):
            ids, values = feeds[0].drawn(hvd.rank(), step, 4)
            values[0] = 0  # A sparse rule acts on such a row too.
            feed = {key: fed for each in feeds for key, fed in each.feed(ids, values).items()}
            session.run(tf.get_collection(tf.GraphKeys.TRAIN_OP), feed)
        for name, (ours, theirs) in session.run(pairs).items():
            np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6, err_msg=name)
            assert (ours[:18] != 1).any()


def wrapped_by_user(grc):
    grc.send_receive = grc.send_receive
    return grc


WAYS = {
    "none": lambda ftrl: hvd.DistributedOptimizer(ftrl, grace=named("none")),
    "warm-up": lambda ftrl: hvd.DistributedOptimizer(ftrl, grace=topk(dense_steps=1)),
    "dense_names": lambda ftrl: hvd.DistributedOptimizer(ftrl, grace=topk(dense_names="table")),
    "auto": lambda ftrl: hvd.DistributedOptimizer(ftrl, grace=named("auto")),
    "own parts": lambda ftrl: hvd.DistributedOptimizer(ftrl, grace=wrapped_by_user(topk(1))),
    "scaled": lambda ftrl: hvd.LossScaleOptimizer(hvd.DistributedOptimizer(ftrl, grace=topk(1))),
    "passes": lambda ftrl: hvd.DistributedOptimizer(
        ftrl, grace=topk(1), backward_passes_per_step=2
    ),
    "kungfu": kungfu.SynchronousSGDOptimizer,
    "adaptive": lambda ftrl: kungfu.AdaptiveSGDOptimizer(ftrl, change_step=1),
    "variance": lambda ftrl: kungfu.MonitorGradientVarianceOptimizer(ftrl, verbose=False),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", list(WAYS))
def test_ftrl_leaves_unused_rows_alone(way):
    table = tf.Variable(tf.ones([10, 2]), name="table")
    loss = tf.reduce_sum(tf.gather(table, [0] + 9 * [1]))
    step = tf.train.create_global_step()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Converting sparse")
        train = WAYS[way](tf.train.FtrlOptimizer(0.1)).minimize(loss, step)
    with started_session() as session:
        for _ in range(8):
            session.run(train)
        rows = session.run(table)
    assert (rows[2:] == 1).all() and (rows[:2] < 0.9).all()


@pytest.mark.ranks(2)
def test_sparse_as_dense_exchanges_the_whole_table():
    model = Lookup((1000, 8))
    result, traffic = model.exchange(topk(0.001), sparse_as_dense=True)
    value, traffic = started_session().run([result, traffic], model.step(0))
    oracle = oracles.Exchange(oracles.compressor_named("topk", 0.001))
    expected = oracle.step([each.astype(np.float32) for each in model.of_all_ranks(0)])
    np.testing.assert_allclose(value, expected, atol=1e-6)
    assert traffic.sent < 64 and traffic.dense == 32_000


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "compressor, shape",
    [(name, (300, 8)) for name in COMPRESSORS]
    + [(name, LARGE) for name in ("none", "fp16", "topk", "threshold", "randomk", "dgc", "qsgd")],
)
def test_every_compressor_keeps_the_promises_in_horovods_bytes(compressor, shape, ranks):
    model = Lookup(shape)
    result, traffic = model.exchange(named(compressor))
    state, used = StateAccess(), set()
    with started_session() as session:
        for step, count in enumerate([12, 2, 500, 0, 12]):
            feed = model.step(step, count)
            rows, bytes_ = session.run([result, traffic], feed)
            assert bytes_.dense == len(feed[model.ids]) * (4 * shape[1] + 4)
            assert bytes_.sent <= max(bytes_.dense, 2)
            assert_same_on_all_ranks([rows.indices, rows.values])
            assert np.isfinite(rows.values).all() and (np.diff(rows.indices) > 0).all()
            used.update(*from_all_ranks(feed[model.ids].tolist()))
            assert set(rows.indices) <= used
            if step == 0 and compressor != "randomk":
                total = sum(model.of_all_ranks(step, count))[rows.indices]
                assert np.vdot(rows.values, total) > 0

            before = state.get(session)
            ids, values = model.drawn(hvd.rank(), step)
            values[-1, -1] = [np.inf, np.nan][step % 2] if hvd.rank() == step % ranks else 1
            spoiled = session.run(result, model.feed(ids, values)).values
            assert spoiled.size and np.isnan(spoiled).all()
            after = state.get(session)
            assert all(np.array_equal(before.get(key, 0 * after[key]), after[key]) for key in after)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "compressor", ["topk", "randomk", "adaq", "threshold", "onebit", "u8bit", "sketch", "fp16"]
)
@pytest.mark.parametrize("shape, ratio", [((300, 8), 0.01), (LARGE, 0.002)])
def test_nothing_is_lost(compressor, shape, ratio, ranks):
    model = Lookup(shape)
    result, _ = model.exchange(named(compressor, ratio, memory="residual", threshold=0.5))
    state, (given, applied) = StateAccess(), np.zeros((2, *shape))
    with started_session() as session:
        for step, count in enumerate([300, 1, 40, 0, 300, 2, 2, 40]):
            rows = session.run(result, model.step(step, count))
            for rank in range(ranks):
                np.add.at(given, *model.drawn(rank, step, count))
            np.add.at(applied, rows.indices, ranks * rows.values)
        owed = residual_of_all_ranks(state, session, shape)
    assert owed.any()
    np.testing.assert_allclose(applied + owed, given, atol=1e-4)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("compressor", ["topk", "dgc", "randomk", "adaq"])
def test_a_sparsifier_treats_a_small_table_as_if_it_were_dense(compressor):
    model = Lookup((300, 8))
    grc = named(compressor, communicator="allgather")
    rows = tf.convert_to_tensor(model.exchange(grc)[0])
    # Random draws follow the name, which two exchanges of one graph cannot share.
    with tf.Graph().as_default():
        other = Lookup((300, 8))
        dense, theirs = other.exchange(grc, sparse_as_dense=True)[0], started_session()
    with started_session() as session:
        for step in range(5):
            expected = theirs.run(dense, other.step(step, 50))
            np.testing.assert_array_equal(session.run(rows, model.step(step, 50)), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("compressor", ["topk", "dgc", "randomk"])
@pytest.mark.parametrize("shape, ratio, later", [(LARGE, 0.002, 60), ((300, 8), 0.02, 1)])
def test_a_row_that_is_touched_once_gets_all_of_its_gradient(compressor, shape, ratio, later):
    """The first step has more than the ratio lets through. Others then keep the budget in use."""
    model = Lookup(shape)
    result, traffic = model.exchange(named(compressor, ratio, momentum=0))
    ids, values = model.drawn(hvd.rank(), 0, 150)
    busy = np.arange(shape[0] - later, shape[0])
    with started_session() as session:
        rows = session.run(result, model.feed(ids, values))
        applied, mean = (
            model.dense(rows.indices, rows.values),
            np.mean(model.of_all_ranks(0, 150), 0),
        )
        assert np.abs(applied - mean).max() > 0.1
        for _ in range(150):
            feed = model.feed(busy, np.full((later, shape[1]), 100))
            rows, bytes_ = session.run([result, traffic], feed)
            np.add.at(applied, rows.indices, rows.values)
            assert bytes_.sent <= bytes_.dense
    np.testing.assert_allclose(applied[:-later], mean[:-later], atol=1e-5)


@pytest.mark.ranks(2)
def test_rows_that_always_outnumber_the_ratio_leave_room_for_a_rare_one():
    model = Lookup(LARGE)
    result, _ = model.exchange(topk(1e-4))
    applied, rare = np.zeros(LARGE), np.arange(20_000, 20_008)
    with started_session() as session:
        feeds = [model.feed(rare, np.ones((8, 32)))]
        feeds += 6 * [model.feed(np.arange(50), np.full((50, 32), 1e-3))]
        for feed in feeds:
            rows = session.run(result, feed)
            np.add.at(applied, rows.indices, rows.values)
    assert (applied[rare] == 1).all()


@pytest.mark.ranks(1)
def test_rows_within_the_ratio_cost_no_state_however_large_the_table():
    ids = tf.constant([7, 2**31 - 2, 7], tf.int64)
    slices = tf.IndexedSlices(tf.ones([3, 64]), ids, tf.constant([2**31 - 1, 64], tf.int64))
    result, state = hvd.allreduce(slices, grace=topk(0.01)), StateAccess()
    with tf.Session() as session:
        rows = session.run(result)
        assert sum(value.size for value in state.get(session).values()) == 1
    assert rows.indices.tolist() == [7, 2**31 - 2] and rows.values[:, 0].tolist() == [2, 1]


def run_job(folder, first, last, **options):
    with tf.Graph().as_default():
        model = Lookup(LARGE)
        optimizer = hvd.DistributedOptimizer(SGD(1), grace=topk(0.001), **options)
        train = optimizer.minimize(model.loss, tf.train.create_global_step())
        state = StateAccess()
        with tf.train.MonitoredTrainingSession(hooks=[hvd.RankCheckpointHook(folder)]) as session:
            for step in range(first, last):
                session.run(train, model.step(step, [100, 10][step % 2]))
            return session.run(model.table), residual_of_all_ranks(state, session, LARGE), model


@pytest.mark.ranks(2)
def test_resume_is_exact(shared_dir):
    run_job(shared_dir / "stopped", 0, 2)
    resumed, calm = run_job(shared_dir / "stopped", 2, 6), run_job(shared_dir / "calm", 0, 6)
    assert np.array_equal(resumed[0], calm[0]) and np.array_equal(resumed[1], calm[1])


@pytest.mark.ranks(2)
def test_the_residual_of_a_dense_table_is_carried_on(shared_dir):
    assert run_job(shared_dir, 0, 1, sparse_as_dense=True)[1].any()
    table, owed, model = run_job(shared_dir, 1, 4)
    given = sum(sum(model.of_all_ranks(step, [100, 10][step % 2])) for step in range(4))
    np.testing.assert_allclose(2 * (1 - table) + owed, given, atol=1e-4)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("compressor", ["none", "topk"])
@pytest.mark.parametrize(
    "dtype, shape", [("float16", (50, 8)), ("float64", (50, 2, 3)), ("float32", (50,))]
)
def test_other_types_and_shapes_come_back_as_they_were(compressor, dtype, shape, ranks):
    model = Lookup(shape, tf.as_dtype(dtype))
    result, traffic = model.exchange(named(compressor, 1), op=hvd.Sum)
    rows, bytes_ = started_session().run([result, traffic], model.step(0))
    assert rows.values.dtype == dtype and rows.indices.dtype == np.int32
    assert rows.dense_shape.tolist() == list(shape) and bytes_.sent <= bytes_.dense
    tolerance = {"float16": 2e-2, "float32": 1e-6}.get(dtype, 0 if compressor == "none" else 1e-6)
    expected = sum(model.of_all_ranks(0))
    np.testing.assert_allclose(model.dense(rows.indices, rows.values), expected, 1e-15, tolerance)


@pytest.mark.ranks(3)
def test_votes_and_powersgds_momentum_act_on_the_touched_rows():
    slices = tf.IndexedSlices([[2.0], [-3.0]], [0, 1 + hvd.rank() // 2], [9, 1])
    vote, smoothed = (named(name).step(slices, name) for name in ("signsgd", "powersgd"))
    with tf.Session() as session:
        assert session.run(vote).values.ravel().tolist() == [1, -1, -1]
        for factor in (2, 2.9):
            rows = session.run(smoothed)
            np.testing.assert_allclose(rows.values.ravel(), factor * np.float32([2, -2, -1]), 1e-6)


@pytest.mark.ranks(1)
def test_dgc_clips_the_norm_of_the_merged_rows():
    slices = tf.IndexedSlices([[3.0], [3.0], [8.0]], [4, 4, 5], [9, 1])
    result = named("dgc", 1, gradient_clipping=5.0).step(slices, "w")
    np.testing.assert_allclose(tf.Session().run(result).values.ravel(), [3, 4], 1e-6)


@pytest.mark.ranks(2)
def test_accumulated_rows_are_exchanged_as_rows_and_show_an_overflow():
    model = Lookup((300, 8))
    result, traffic = model.exchange(named("none"), backward_passes_per_step=2)
    with started_session() as session:
        assert not session.run(result, model.step(0)).values.any()
        poison = model.feed([3], np.full((1, 8), np.inf if hvd.rank() else 0))
        assert np.isnan(session.run(result, poison).values[0]).all()
        rows, bytes_ = session.run([result, traffic], model.step(1))
    expected = np.mean(model.of_all_ranks(0), 0) + np.mean(model.of_all_ranks(1), 0)
    np.testing.assert_allclose(model.dense(rows.indices, rows.values), expected, atol=1e-6)
    assert bytes_.sent < 26 * 36


@pytest.mark.ranks(2)
def test_a_users_own_parts_show_an_overflow_and_warn_of_a_large_table():
    grc, model = wrapped_by_user(Allgather(NoneCompressor(), ResidualMemory())), Lookup((30, 2))
    result, _ = model.exchange(grc)
    poison = model.feed([3], np.full((1, 2), np.inf if hvd.rank() else 0))
    assert np.isnan(started_session().run(result, poison).values[0]).all()
    with pytest.warns(GradwireWarning, match="embedding of 1,280,000 elements"):
        Lookup(LARGE).exchange(grc)


@pytest.mark.ranks(2)
def test_a_local_table_stays_rows_on_its_rank():
    model = Lookup((30, 2))
    optimizer = hvd.DistributedOptimizer(SGD(1), grace=topk())
    optimizer.register_local_var(model.table)
    ((result, _),) = optimizer.compute_gradients(model.loss)
    rows = started_session().run(result, model.feed([hvd.rank()], [[2, 4]]))
    assert rows.indices.tolist() == [hvd.rank()] and rows.values.tolist() == [[1, 2]]


@pytest.mark.ranks(2)
def test_a_tape_returns_rows_eagerly_from_one_function():
    from tensorflow.python.eager import context

    with context.eager_mode():
        table, grc = tf.Variable(tf.ones([10, 2]), name="eager_table"), topk(1)
        for count in (1, 3):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.gather(table, [hvd.rank()] * count))
            rows = hvd.DistributedGradientTape(tape, grace=grc).gradient(loss, table)
            assert rows.indices.numpy().tolist() == [0, 1]
            assert (rows.values.numpy() == count / 2).all()


@pytest.mark.ranks(1)
def test_bad_rows_are_refused():
    with pytest.raises(UsageError, match="dense_shape"):
        topk().step(tf.IndexedSlices(tf.ones([1, 2]), tf.constant([0])), "w")
    result = topk().step(tf.IndexedSlices(tf.ones([1, 2]), tf.constant([5]), [5, 2]), "w")
    with pytest.raises(tf.errors.InvalidArgumentError, match="row 5 of a table with 5 rows"):
        tf.Session().run(result)
