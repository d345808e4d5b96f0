"""`DistributedGradientTape`, `allreduce` and `step` in eager mode and under `tf.function`."""

import gc
import weakref

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from tensorflow.python.eager.context import eager_mode

import gradwire.tensorflow as hvd
from gradwire.compression import Allgather, Memory, ResidualMemory, grace_from_params
from gradwire.compression.engine.state import StateAccess
from gradwire.compression.registry import COMPRESSORS
from gradwire.errors import GradwireWarning
from tests import oracles
from tests.graph_helpers import assert_same_on_all_ranks, gradient, started_session, topk
from tests.user_parts import LazyMemory, PlainTopK

SHAPE = (8, 5)


def oracle(**options):
    return oracles.Exchange(oracles.compressor_named("topk"), **options)


def of_all_ranks(step, salt=0):
    return [gradient(SHAPE, rank, step, salt) for rank in range(hvd.size())]


def mine(step, salt=0):
    return tf.constant(of_all_ranks(step, salt)[hvd.rank()])


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def in_mode(mode, function):
    return tf.function(function) if mode == "function" else function


class OwnVariable(Memory):
    """Makes its variable before any exchange is built."""

    def __init__(self):
        self.residual = tf.Variable(tf.zeros(SHAPE), trainable=False)

    def compensate(self, tensor, name):
        return self.residual + tensor

    def update(self, tensor, name, compressor, tensor_compressed, ctx):
        return [self.residual.assign(tensor - compressor.decompress(tensor_compressed, ctx))]


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("mode", ["eager", "function"])
@pytest.mark.parametrize("parts", ["built in", "mixed", "user's"])
def test_residuals_outlive_tapes_scales_and_overflows(mode, parts):
    with eager_mode():
        memory = LazyMemory() if parts == "user's" else ResidualMemory()
        grc = topk() if parts == "built in" else Allgather(PlainTopK(0.1), memory)
        dense, table, unused = (tf.Variable(tf.zeros(SHAPE), name="twin") for _ in range(3))

        def gradients(first, second, scale):
            with tf.GradientTape() as tape:
                rows = tf.gather(table, tf.range(SHAPE[0]))
                loss = scale * (tf.reduce_sum(dense * first) + tf.reduce_sum(rows * second))
            tape = hvd.DistributedGradientTape(tape, grace=grc, loss_scale=scale)
            found = tape.gradient(loss, {"used": (dense, table), "unused": unused})
            assert isinstance(found["used"][1], tf.IndexedSlices)
            return {**found, "used": tuple(map(tf.convert_to_tensor, found["used"]))}

        run, expected = in_mode(mode, gradients), [oracle(), oracle()]
        for step in range(4):
            scale = 2.0**step
            poison = np.inf if hvd.rank() == hvd.size() - 1 else 1.0
            spoiled = run(mine(step), mine(step, 1) * poison, tf.constant(scale))
            assert np.isnan(spoiled["used"][0]).all() and np.isnan(spoiled["used"][1][0]).all()
            # A Python number makes tf.function trace again, and the state must carry over.
            found = run(mine(step), mine(step, 1), scale if step == 2 else tf.constant(scale))
            assert found["unused"] is None
            assert_same_on_all_ranks(found["used"])
            for salt, result in enumerate(found["used"]):
                assert_close(result / scale, expected[salt].step(of_all_ranks(step, salt)))


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("mode", ["eager", "function"])
def test_single_tensors_keep_their_state_by_name(mode):
    with eager_mode():
        grc, warm, own = topk(), topk(dense_steps=1), Allgather(PlainTopK(0.1), OwnVariable())

        def exchanges(first, second):
            twice = [grc.step(tensor, "a") for tensor in (first, second)]
            total = hvd.allreduce(second, op=hvd.Sum, name="b", grace=grc)
            return [*twice, total, warm.step(first, "a"), own.step(first, "a")]

        run = in_mode(mode, exchanges)
        a, b, after_warm_up, plain = oracle(), oracle(average=False), oracle(), oracle()
        for step in range(3):
            first, second = of_all_ranks(step), of_all_ranks(step, 1)
            warmed = after_warm_up.step(first) if step else np.mean(first, axis=0)
            expected = [a.step(first), a.step(second), b.step(second), warmed, plain.step(first)]
            assert_close(run(mine(step), mine(step, 1)), expected)
        with pytest.warns(GradwireWarning, match="share one memory"):
            assert_close(grc.step(mine(0)), oracle().step(of_all_ranks(0)))


@pytest.mark.ranks(1)
def test_every_compressor_gives_what_it_gives_in_a_graph():
    def grc(name):
        return grace_from_params({"compressor": name, "compress_ratio": 0.2})

    fed = tf.placeholder(tf.float32, SHAPE)
    results = [grc(name).step(fed, f"every {name}") for name in COMPRESSORS]
    with started_session() as session:
        expected = [session.run(results, {fed: gradient(SHAPE, 0, step)}) for step in range(2)]
    with eager_mode():
        grcs = {name: grc(name) for name in COMPRESSORS}
        for step in range(2):
            found = [each.step(mine(step), f"every {name}") for name, each in grcs.items()]
            assert_close(found, expected[step])


@pytest.mark.ranks(3)
def test_a_tape_may_be_wrapped_first_and_have_local_sources():
    with eager_mode():
        grc, shared, local = topk(), tf.zeros(SHAPE), tf.Variable(tf.zeros(SHAPE))
        expected = oracle()
        for step in range(2):
            with hvd.DistributedGradientTape(tf.GradientTape(), grace=grc) as tape:
                tape.watch(shared)
                loss = tf.reduce_sum((shared + local) * mine(step))
            tape.register_local_source(local)
            (kept,), (sent,) = tape.get_local_and_global_gradients(loss, [shared, local])
            assert_close(kept[1], mine(step) / 3)
            assert_close(sent[1], expected.step(of_all_ranks(step)))
        alive = weakref.ref(grc)
        del grc, tape
        gc.collect()
        assert alive() is None


@pytest.mark.ranks(3)
def test_a_function_in_a_graph_keeps_its_state_where_checkpoints_look():
    grc, fed, expected = topk(), tf.placeholder(tf.float32, SHAPE), oracle()
    result = tf.function(lambda tensor: grc.step(tensor, "inside"))(fed)
    access = StateAccess()
    with started_session() as session:
        for step in range(2):
            found = session.run(result, {fed: of_all_ranks(step)[hvd.rank()]})
            assert_close(found, expected.step(of_all_ranks(step)))
        assert_close(access.get(session)["inside/residual"], expected.residuals[hvd.rank()].ravel())
