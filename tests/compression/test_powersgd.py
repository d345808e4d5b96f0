"""PowerSGD on real ranks, against NumPy."""

import warnings

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.collectives.group import Group
from gradwire.compression import Allreduce, PowerSGDCompressor, PowerSGDMemory, grace_from_params
from gradwire.compression.engine import exchange
from gradwire.compression.engine.state import StateAccess
from gradwire.compression.engine.transaction import ExchangeOptions
from gradwire.errors import GradwireWarning, UsageError
from tests.graph_helpers import assert_same_on_all_ranks, from_all_ranks, gradient
from tests.powersgd_oracle import PowerSGDExchange
from tests.user_parts import DecodeThenAverage

on_ranks = pytest.mark.ranks(1, 3)

SHAPES = [(), (0,), (7,), (2, 2), (4, 0), (40, 1), (9, 33), (5, 4, 17), (3, 3, 4, 16), (2100, 35)]


class OwnMemory(PowerSGDMemory):
    def compensate(self, tensor, name):
        return super().compensate(tensor, name)


def make(path="fast", rank=1, momentum=0.9, seed=0):
    compressor = PowerSGDCompressor(momentum, seed=seed)
    memory = (OwnMemory if path == "own memory" else PowerSGDMemory)(compressor.q_memory, rank)
    return (DecodeThenAverage if path == "own communicator" else Allreduce)(compressor, memory)


class Job:
    """One exchange of fed tensors."""

    def __init__(self, grc, shapes, dtype=tf.float32, **options):
        self.inputs = [tf.placeholder(dtype, shape) for shape in shapes]
        items = [exchange.make_item(grc.memory, x, f"w{n}") for n, x in enumerate(self.inputs)]
        self.exchanged = grc.exchange_items(items, ExchangeOptions(Group(), **options))
        self.access, self.session = StateAccess(), tf.Session()

    def step(self, values):
        return self.session.run(self.exchanged, dict(zip(self.inputs, values)))

    def state(self):
        return self.access.get(self.session)


def gradients(shapes, step):
    return [gradient(shape, hvd.rank(), step, salt) for salt, shape in enumerate(shapes)]


def assert_close(got, expected, tolerance=1e-4):
    assert got.shape == expected.shape and got.dtype == expected.dtype
    np.testing.assert_allclose(got, expected, 0, tolerance * np.abs(expected).max(initial=0))


def assert_follows(job, oracles, values, tolerance=1e-4):
    results = job.step(values).results
    assert_same_on_all_ranks(results)
    for result, oracle, of_ranks in zip(results, oracles, zip(*from_all_ranks(values))):
        assert_close(result, oracle.step(of_ranks), tolerance)


@on_ranks
@pytest.mark.parametrize("path", ["fast", "own memory", "own communicator"])
@pytest.mark.parametrize("rank, momentum, average", [(1, 0.9, True), (3, 0, False)])
def test_every_shape_gives_the_oracles_result(path, rank, momentum, average):
    shapes = SHAPES if path == "fast" else [(), (7,), (3, 3, 4, 16)]
    job = Job(make(path, rank, momentum, seed=5), shapes, average=average)
    oracles = [PowerSGDExchange(rank, momentum, 5, average) for _ in shapes]
    for step in range(4):
        assert_follows(job, oracles, gradients(shapes, step))
    kept = job.state()
    assert any("momentum" in name for name in kept) == bool(momentum)
    assert "w1/residual" not in kept
    residual = oracles[-1].residuals[hvd.rank()].astype(np.float32)
    assert_close(kept[f"w{len(shapes) - 1}/residual"], residual.ravel())


@on_ranks
@pytest.mark.parametrize("path", ["fast", "own memory"])
@pytest.mark.parametrize("dtype, tolerance", [("float16", 1e-2), ("float64", 1e-4)])
def test_other_types_and_unknown_shapes(path, dtype, tolerance):
    job = Job(make(path), [None, None], tf.as_dtype(dtype))
    oracles = [PowerSGDExchange(), PowerSGDExchange()]
    for step in range(3):
        values = [each.astype(dtype) for each in gradients([(5,), (6, 7)], step)]
        assert_follows(job, oracles, values, tolerance)


@on_ranks
def test_it_recovers_from_zeros_and_works_at_any_scale():
    scales = (1e-30, 1, 1e30)
    job = Job(make(rank=2, momentum=0), [(12, 9)] * 3)
    oracles = [PowerSGDExchange(2, 0) for _ in scales]
    assert_follows(job, oracles, [np.zeros((12, 9), np.float32)] * 3)
    for step in range(3):
        values = [gradient((12, 9), hvd.rank(), step) * np.float32(scale) for scale in scales]
        assert_follows(job, oracles, values)
    assert all(np.any(result) for result in job.step(values).results)


@on_ranks
def test_a_matrix_of_lower_rank_arrives_whole():
    matrix = np.outer(gradient(20, 0), gradient(30, 1))
    job = Job(make(rank=4, momentum=0), [matrix.shape])
    for _ in range(3):
        assert_close(job.step([matrix]).results[0], matrix)


@on_ranks
@pytest.mark.parametrize("path", ["fast", "own memory"])
def test_an_overflow_changes_no_state(path, ranks):
    shapes = [(7,), (9, 33)]
    job = Job(make(path, rank=2), shapes)
    job.step(gradients(shapes, 0))
    before = job.state()
    for victim, poison in [(0, np.inf), (1, -np.inf), (1, np.nan), (1, 3e38)]:
        values = gradients(shapes, 1)
        if hvd.rank() == ranks - 1:
            values[victim].flat[-1] = poison
        exchanged = job.step(values)
        assert not exchanged.finite and all(np.isnan(each).all() for each in exchanged.results)
        np.testing.assert_equal(job.state(), before)
    assert job.step(gradients(shapes, 1)).finite


@on_ranks
def test_the_state_is_in_unscaled_units():
    shapes, scale = [(7,), (9, 33)], tf.placeholder(tf.float32, [])
    job = Job(make(), shapes, prescale=1 / scale, postscale=scale)
    job.inputs.append(scale)
    oracles = [PowerSGDExchange() for _ in shapes]
    for step, factor in enumerate([1024.0, 4.0, 32768.0]):
        values = gradients(shapes, step)
        results = job.step([*(factor * each for each in values), factor]).results
        for result, oracle, of_ranks in zip(results, oracles, zip(*from_all_ranks(values))):
            assert_close(result / factor, oracle.step(of_ranks))


@on_ranks
def test_a_bucket_takes_two_sums_and_counts_their_bytes(ranks):
    job = Job(make(rank=2), SHAPES)
    sums = [op for op in tf.get_default_graph().get_operations() if op.type == "HorovodAllreduce"]
    assert len(sums) == (2 if ranks > 1 else 0)
    traffic = job.step(gradients(SHAPES, 0)).traffic
    assert traffic.sent == 4 * sum(map(PowerSGDExchange(2).elements_sent, SHAPES))
    assert traffic.received == pytest.approx(traffic.sent * 2 * (ranks - 1) / ranks, abs=2)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("path", ["fast", "own memory"])
def test_only_more_than_dense_is_warned_of(path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", GradwireWarning)
        make(path, rank=50).step(tf.zeros([20, 20]))
        make(path).step(tf.zeros([20, 20], tf.float16))
        with pytest.raises(GradwireWarning, match="more than no compression"):
            make(path).step(tf.zeros([400], tf.float16))


def test_the_instruction_set_changes_no_bit(monkeypatch):
    shapes, outcomes = [(9, 33), (1100, 401), (5, 70_001), (50_000, 7), (300_001,)], set()
    values = [gradient(shape, 0) for shape in shapes]
    for instruction_set in ("portable", "avx2", "avx512"):
        monkeypatch.setenv("GRADWIRE_SIMD", instruction_set)
        with tf.Graph().as_default():
            job = Job(make(rank=2), shapes)
            results = [*job.step(values).results, *job.step(values).results]
            outcomes.add(b"".join(result.tobytes() for result in results))
    assert len(outcomes) == 1


def test_the_name_alone_chooses_its_partners():
    grc = grace_from_params({"compressor": "powersgd", "compress_rank": 4})
    assert (type(grc), type(grc.memory), grc.memory.compress_rank) == (Allreduce, PowerSGDMemory, 4)
    assert grc.memory.q_memory is grc.compressor.q_memory


@pytest.mark.parametrize(
    "params, remedy",
    [
        ({"memory": "residual"}, "Use PowerSGDMemory"),
        ({"memory": "none"}, "Use PowerSGDMemory"),
        ({"communicator": "allgather"}, "Use Allreduce"),
        ({"communicator": "broadcast"}, "Use Allreduce"),
        ({"compressor": "qsgd", "memory": "powersgd"}, "does not work with PowerSGDMemory"),
        ({"compress_rank": 0}, "compress_rank is 0"),
        ({"momentum_factor": 1}, "below 1"),
    ],
)
def test_what_cannot_work_is_refused(params, remedy):
    with pytest.raises(UsageError, match=remedy):
        grace_from_params({"compressor": "powersgd", **params})


def test_one_compressor_has_one_rank():
    compressor = PowerSGDCompressor()
    Allreduce(compressor, PowerSGDMemory(compress_rank=2))
    with pytest.raises(UsageError, match="already has a memory with compress_rank=2"):
        Allreduce(compressor, PowerSGDMemory(compress_rank=3))
