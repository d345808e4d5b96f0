"""Every registered compressor, with every memory and communicator, against NumPy.

A new compressor enters by being registered, and fails here until it has an oracle.
"""

import functools
import hashlib
import itertools
import re
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire import cc_ops
from gradwire.compression import grace_from_params
from gradwire.compression.engine.state import StateAccess
from gradwire.compression.engine.transports import first_owner
from gradwire.compression.registry import COMMUNICATORS, COMPRESSORS, MEMORIES
from gradwire.errors import GradwireWarning, UsageError
from tests import codec_oracles
from tests.codec_oracles import PARAMS
from tests.graph_helpers import (
    LinearLoss,
    assert_same_on_all_ranks,
    from_all_ranks,
    gradient,
    started_session,
)
from tests.powersgd_oracle import PowerSGDExchange
from tests.ranks import CHECKOUT

SHAPES = [(9, 11), (), (1,), (7,), (3, 5), (2, 3, 4, 5), (31,), (32,), (33,), (10_001,), (0,)]
SGD = tf.train.GradientDescentOptimizer

PAIRED = ("dgc", "efsignsgd", "powersgd")
ENCODERS = ("GradwireEncode", "GradwireEncodeSlices", "GradwireLowRankProject")
SUMMABLE = ("none", "fp16", "randomk", "powersgd")


def can_work(compressor, memory, communicator):
    if "+" in compressor:
        return communicator != "allreduce" and can_work(compressor.split("+")[0], memory, "")
    if (compressor in PAIRED or memory in PAIRED) and compressor != memory:
        return False
    if compressor == "powersgd":
        return communicator == "allreduce"
    if compressor in ("signsgd", "signum") and communicator == "alltoall":
        return False
    return communicator != "allreduce" or compressor in SUMMABLE


# tests/compression/test_stacked.py has all pairs, and test_hierarchical.py that communicator.
STACKED = ("topk+sign", "topk+qsgd", "randomk+u8bit", "threshold+fp16", "dgc+onebit")
FLAT = [name for name in COMMUNICATORS if name != "hierarchical"]
SETTINGS = list(itertools.product([*COMPRESSORS, *STACKED], MEMORIES, FLAT))
WORKING = [setting for setting in SETTINGS if can_work(*setting)]


def make(compressor, memory=None, communicator=None):
    names = {"compressor": compressor, "memory": memory, "communicator": communicator}
    return grace_from_params({**names, **PARAMS})


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default():
        yield


def test_all_of_graces_parts_and_alltoall_are_registered():
    assert (len(COMPRESSORS), len(MEMORIES)) == (19, 5)
    assert {"allreduce", "allgather", "broadcast", "alltoall"} <= set(COMMUNICATORS)


def test_every_compressor_class_is_in_the_catalog():
    sources = (CHECKOUT / "gradwire/compression/compressors").glob("*.py")
    names = re.findall(r"class (\w+Compressor)\(", "".join(path.read_text() for path in sources))
    assert {*names, "NoneCompressor"} == {each.__name__ for each in COMPRESSORS.values()}


def test_every_other_setting_is_refused_naming_a_part_that_works():
    for setting in set(SETTINGS) - set(WORKING):
        with pytest.raises(UsageError, match="which is (memory|communicator) '") as caught:
            make(*setting)
        named = str(caught.value).split("'")[-2]
        assert any(named in others for name, *others in WORKING if name == setting[0])


@pytest.mark.parametrize("setting", WORKING, ids="-".join)
def test_built_in_parts_take_the_fused_path_wherever_their_class_lives(setting):
    grc = make(*setting)
    assert grc.fused_plan() is not None
    for part in (grc.compressor, grc.memory, grc):
        part.__class__ = type("Moved", (type(part),), {"__module__": "elsewhere"})
    assert grc.fused_plan() is not None


@pytest.mark.parametrize(
    "part, method",
    [
        *[("compressor", method) for method in ("compress", "decompress", "aggregate")],
        *[("memory", "compensate"), ("memory", "update"), ("", "step"), ("", "send_receive")],
    ],
)
def test_a_subclass_that_overrides_a_method_has_it_called(part, method):
    grc, calls = make("topk"), []
    changed = getattr(grc, part, grc)
    inherited = getattr(type(changed), method)

    @functools.wraps(inherited)
    def override(*args):
        calls.append(method)
        return inherited(*args)

    changed.__class__ = type("Mine", (type(changed),), {method: override})
    assert grc.fused_plan() is None
    exchanged(grc, FedGradients(SHAPES[:1]))
    assert calls


class FedGradients(tf.train.GradientDescentOptimizer):
    """Stands for a model, without the backward graph that each of many settings would build."""

    feed, gradients = LinearLoss.feed, LinearLoss.gradients

    def __init__(self, shapes):
        super().__init__(1)
        self.shapes = shapes
        self.inputs = [tf.placeholder(tf.float32, shape) for shape in shapes]

    def compute_gradients(self, loss):
        return [
            (fed, SimpleNamespace(name=name_of(number), shape=fed.shape))
            for number, fed in enumerate(self.inputs)
        ]


def name_of(number):
    return f"w{number}:0"


def exchanged(grc, optimizer, loss=None):
    # Some settings move more than dense, and say so.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", GradwireWarning)
        pairs = hvd.DistributedOptimizer(optimizer, grace=grc).compute_gradients(loss)
    return [result for result, _ in pairs]


class Twin:
    """A second codec under the same names, which so draws the same random numbers."""

    def __init__(self, compressor):
        with tf.Graph().as_default():
            self.inputs = [tf.placeholder(tf.float32, [None]) for _ in SHAPES]
            codec = make(compressor).compressor
            payloads = [codec.compress(fed, name_of(i)) for i, fed in enumerate(self.inputs)]
            self.outputs = [codec.decompress(*payload) for payload in payloads]
            self.state, self.session = StateAccess(), tf.Session()

    def restarted(self):
        self.state.set(self.session, {})
        return lambda values: self.session.run(self.outputs, dict(zip(self.inputs, values)))


twin_of = functools.lru_cache(maxsize=1)(Twin)


class PowerSGDExpected:
    def __init__(self, compressor, memory):
        self.oracles = [PowerSGDExchange() for _ in SHAPES]

    def step(self, gradients):
        by_tensor = zip(*from_all_ranks(gradients))
        return [oracle.step(each) for oracle, each in zip(self.oracles, by_tensor)]

    def residuals(self):
        return [oracle.residuals.get(hvd.rank(), 0) for oracle in self.oracles]


class Expected:
    """The oracle of one setting. Where chance decides, it checks what a second codec draws."""

    def __init__(self, compressor, memory):
        self.name = compressor
        self.states = [codec_oracles.Rank(compressor, memory) for _ in SHAPES]
        self.draw = (
            twin_of(compressor).restarted() if codec_oracles.is_checked(compressor) else None
        )

    def step(self, gradients):
        compensated = [
            state.compensate(each.ravel()) for state, each in zip(self.states, gradients)
        ]
        drawn = self.draw(compensated) if self.draw else []
        sent = [state.send(got) for state, got in itertools.zip_longest(self.states, drawn)]
        return [codec_oracles.aggregate(self.name, each) for each in zip(*from_all_ranks(sent))]

    def residuals(self):
        return [state.residual for state in self.states]


class AlltoallExpected:
    """Each slice is a tensor of its own, to which its owner adds what the others have sent."""

    def __init__(self, compressor, memory):
        self.name, self.slices = compressor, []
        for number, shape in enumerate(SHAPES):
            size = int(np.prod(shape))
            count = min(hvd.size(), max(1, size // 1024))
            for part in range(count):
                owner = (first_owner(name_of(number), hvd.size()) + part) % hvd.size()
                span = slice(size * part // count, size * (part + 1) // count)
                state = codec_oracles.Rank(compressor, memory)
                self.slices.append((number, part, span, owner, state))
        self.steps = 0

    def step(self, gradients):
        results = [[] for _ in SHAPES]
        for number, part, span, owner, state in self.slices:
            is_owner, values = owner == hvd.rank(), gradients[number].ravel()[span]
            sent = from_all_ranks(None if is_owner else self.send(state, values, number, part))
            total = None
            if is_owner:
                # The order of float32 sums matters where a value lies between two codes.
                others = sum(each for each in sent if each is not None)
                total = self.send(state, values, number, part, others)
            total = from_all_ranks(total)[owner]
            results[number].append(codec_oracles.aggregate(self.name, [total]) / hvd.size())
        self.steps += 1
        return [np.concatenate(parts) for parts in results]

    def send(self, state, values, number, part, others=0):
        state.compensate(values, others)
        if not codec_oracles.is_checked(self.name):
            return state.send(None)
        draw = slice_twin_of(self.name)
        return state.send(draw(state.compensated, name_of(number), self.steps, part))

    def residuals(self):
        kept = [np.zeros(shape, np.float32).ravel() for shape in SHAPES]
        for number, _, span, _, state in self.slices:
            kept[number][span] = state.residual
        return kept


def mix(x):
    """SplitMix64."""
    x = (x + 1) * 0x9E3779B97F4A7C15 % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ x >> shift) * factor % 2**64
    return x ^ x >> 31


@functools.lru_cache(maxsize=1)
def slice_twin_of(compressor):
    """The plain codec on one slice, with the random numbers of that slice and step."""
    codec, ops = make(compressor).compressor.fused_codec(), cc_ops.load()
    with tf.Graph().as_default():
        fed, stream = tf.placeholder(tf.float32, [None]), tf.placeholder(tf.int64, [1])
        inputs = [fed], tf.constant(codec.params, tf.float64), stream
        payload = ops.gradwire_encode(*inputs, 1.0, codec=codec.name, wire=tf.uint8)
        (result,), _ = ops.gradwire_decode(*inputs, payload, 1.0, codec=codec.name)
        session = tf.Session()

    def draw(values, name, step, part):
        rank = hvd.rank() if codec.randomness == "own" else -1
        salt = int.from_bytes(hashlib.sha256(f"0 {rank} {name}".encode()).digest()[:7], "little")
        whole = mix(mix(salt) + step)
        chosen = np.array([mix(whole + part) if part else whole], np.uint64)
        return session.run(result, {fed: values, stream: chosen.view(np.int64)})

    return draw


def oracle_of(compressor, memory, communicator):
    if compressor == "powersgd":
        return PowerSGDExpected(compressor, memory)
    return (AlltoallExpected if communicator == "alltoall" else Expected)(compressor, memory)


# A communicator moves payloads unread. So beside allgather, one of each kind is enough: of a fixed
# and of a changing length, with a state, with the ranks' own and with shared draws, and stacked.
KINDS = ("none", "u8bit", "topk", "threshold", "dgc", "efsignsgd", "qsgd", "randomk", "topk+sign")
MOVED_BY = {"alltoall": KINDS, "broadcast": ("none", "threshold")}


def is_for_three_ranks(compressor, memory, communicator):
    """With a memory, a setting does all that it does without."""
    is_moved = communicator not in MOVED_BY or compressor in MOVED_BY[communicator]
    return is_moved and (memory != "none" or (compressor, communicator) == ("topk", "allgather"))


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "setting", [each for each in WORKING if is_for_three_ranks(*each)], ids="-".join
)
def test_a_setting_matches_its_oracle_and_keeps_the_promises(setting):
    check_against_the_oracle(*setting)


def is_for_one_rank(compressor, memory, communicator):
    """Each compressor without a memory, and in the slices that three ranks have not seen."""
    if communicator == "alltoall":
        return memory != "none" and compressor not in KINDS or compressor == "topk"
    if compressor in PAIRED:
        return communicator != "broadcast"
    return compressor == "topk" or (memory, communicator) == ("none", "allgather")


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    "setting", [each for each in WORKING if is_for_one_rank(*each)], ids="-".join
)
def test_a_setting_matches_its_oracle_on_one_rank(setting):
    check_against_the_oracle(*setting)


def check_against_the_oracle(compressor, memory, communicator):
    model = FedGradients(SHAPES)
    results = exchanged(make(compressor, memory, communicator), model)
    types = [op.type for op in tf.get_default_graph().get_operations()]
    # The fused path encodes all of these tensors at once, and stages no state by itself.
    assert sum(map(types.count, ENCODERS)) == 1 and "GradwireStage" not in types
    assert not tf.global_variables()
    state = StateAccess()
    expected = oracle_of(compressor, memory, communicator)
    atol = 2e-2 if (compressor, communicator) == ("fp16", "allreduce") else 2e-5

    session, history = tf.Session(), []
    for step in range(3):
        # An overflow on one rank changes nothing on any.
        poison = [np.inf, np.nan, -np.inf][step]
        feed = model.feed(50 + step)
        if hvd.rank() == hvd.size() - 1:
            feed[model.inputs[[9, 1, 5][step]]].flat[-1] = poison
        assert all(np.isnan(value).all() for value in session.run(results, feed))
        if step == 2:  # Resuming needs nothing but the saved state.
            saved = state.get(session)
            session = tf.Session()
            state.set(session, saved)
        values = session.run(results, model.feed(step))
        history.append(values[0])
        assert_same_on_all_ranks(values)
        for value, shape, wanted in zip(
            values, SHAPES, expected.step(model.gradients(hvd.rank(), step))
        ):
            assert np.shape(value) == shape
            np.testing.assert_allclose(np.ravel(value), np.ravel(wanted), rtol=1e-4, atol=atol)

    # Nothing is lost: the residuals are the oracle's.
    saved = state.get(session)
    for number, wanted in enumerate(expected.residuals()):
        kept = saved.get(f"{name_of(number)}/residual", 0)
        np.testing.assert_allclose(kept, np.ravel(wanted), rtol=1e-4, atol=2e-5)

    if communicator == "alltoall" and set(compressor.split("+")) & set(codec_oracles.MOMENTS):
        return  # There the per-tensor path names its draws after the slices.
    with tf.Graph().as_default():
        first = FedGradients(SHAPES[:1])
        grc = make(compressor, memory, communicator)
        grc.send_receive = grc.send_receive  # An override, as far as gradwire can tell.
        (general,) = exchanged(grc, first)
        with tf.Session() as session:
            for step, fast in enumerate(history):
                assert np.isnan(session.run(general, first.feed(step, np.inf))).all()
                np.testing.assert_allclose(session.run(general, first.feed(step)), fast, 1e-5, atol)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("compressor", ["fp16", "topk", "threshold", "signsgd", "powersgd"])
def test_awkward_gradients_end_the_same_on_all_ranks(compressor):
    test_awkward_gradients_end_finite_in_their_own_type(compressor)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("compressor", [*COMPRESSORS, *STACKED])
def test_awkward_gradients_end_finite_in_their_own_type(compressor):
    variables = [
        tf.Variable(tf.zeros([20, 5], dtype)) for dtype in ("float16", "float64", "float32")
    ]
    fed = tf.placeholder(tf.float32, [20, 5])
    loss = sum(tf.reduce_sum(tf.cast(each, tf.float32) * fed) for each in variables)
    table = tf.Variable(tf.zeros([20, 5]))
    tf.Variable(0.0, name="unused")
    rows = [3, 3, 7][: 1 + hvd.rank()]
    loss += tf.reduce_sum(tf.gather(table, rows) * fed[: len(rows)])
    *results, nothing = exchanged(make(compressor), SGD(1), loss)
    assert nothing is None
    assert [each.dtype for each in results] == [
        each.dtype.base_dtype for each in [*variables, table]
    ]
    results[-1] = tf.convert_to_tensor(results[-1])
    only_here = gradient((20, 5), 0) * (hvd.rank() == 0)
    with started_session() as session:
        for number, values in enumerate([np.zeros((20, 5)), np.full((20, 5), -2), only_here]):
            outputs = session.run(results, {fed: values})
            assert all(np.isfinite(output).all() for output in outputs)
            assert_same_on_all_ranks(outputs)
            if number == 0 and compressor not in ("signsgd", "signum"):
                assert not np.any(outputs)
            if number == 1:
                assert outputs[2].min() < 0 >= outputs[2].max()


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("compressor", ["signsgd", "signum"])
def test_a_vote_favours_neither_sign(compressor, ranks):
    sign = 1 if hvd.rank() == 0 else -1
    for general in (False, True):
        grc = make(compressor)
        if general:
            grc.send_receive = grc.send_receive
        result = tf.Session().run(grc.step([0.0, 5.0 * sign, -0.1 * sign, 0.1], "w"))
        assert result.tolist() == {1: [1, 1, -1, 1], 2: [0, 0, 0, 1], 3: [1, -1, 1, 1]}[ranks]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("compressor", list(codec_oracles.MOMENTS))
def test_random_draws_differ_by_rank_tensor_step_and_seed(compressor):
    values = tf.constant(gradient(500, 0))

    def draw(name, seed):
        codec = grace_from_params(
            {"compressor": compressor, "compress_seed": seed, **PARAMS}
        ).compressor
        return codec.decompress(*codec.compress(values, name))

    with tf.Session() as session:
        draws = [draw("a", 0), draw("b", 0), draw("a", 1), draw("a", 0)]
        first, second = session.run(draws), session.run(draws)
    np.testing.assert_array_equal(first[0], first[3])
    assert len({each.tobytes() for each in first + second}) == 6
    by_rank = set(from_all_ranks(first[0].tobytes()))
    assert len(by_rank) == (1 if compressor == "randomk" else 3)


@pytest.mark.parametrize("compressor", list(codec_oracles.MOMENTS))
def test_a_random_compressor_has_its_mean_and_variance(compressor):
    values, draws = gradient(200, 0), 3000
    result = make(compressor, "none").step(values, "w")
    with tf.Session() as session:
        run = session.make_callable(result)
        samples = np.array([run() for _ in range(draws)], np.float64)
    mean, variance = codec_oracles.MOMENTS[compressor](values, PARAMS)
    assert ((samples - mean) ** 2).sum(1).mean() <= 1.03 * variance
    errors = samples.mean(0) - mean
    assert (errors**2).sum() <= 1.5 * variance / draws
    # Neighbours are drawn independently, or nearly so under a fixed count.
    noise = (samples - mean) / np.maximum(samples.std(0), 1e-9) * (samples.std(0) > 1e-6)
    assert abs(np.mean(noise[:, 1:] * noise[:, :-1])) < 0.015
    assert abs(np.mean(noise[1:] * noise[:-1])) < 0.015
