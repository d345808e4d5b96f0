"""The codecs, through their ops, in each instruction set and with several threads."""

import math

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from gradwire import cc_ops
from gradwire.compression import Allgather, NoneMemory, TopKCompressor
from tests import oracles
from tests.graph_helpers import gradient

INSTRUCTION_SETS = ("portable", "avx2", "avx512")
KINDS = (
    *("heavy tails", "many ties", "all equal", "mostly zero", "zero", "ascending"),
    *("one hot stretch", "every binade"),
)


class Kernel:
    """One codec in one instruction set, on vectors of any size."""

    def __init__(self, name, simd="avx512"):
        with tf.Graph().as_default(), pytest.MonkeyPatch.context() as patch:
            self.values = tf.placeholder(tf.float32, [None])
            self.params = tf.placeholder(tf.float64, [None])
            self.bytes = tf.placeholder(tf.uint8, [None])
            ops = cc_ops.load()
            self.payload = ops.gradwire_encode(
                [self.values], self.params, [], 1.0, codec=name, wire=tf.uint8
            )
            (self.result,), self.finite = ops.gradwire_decode(
                [self.values], self.params, [], self.bytes, 1.0, codec=name
            )
            self.session = tf.Session()
            # A kernel chooses its instruction set when it first runs.
            patch.setenv("GRADWIRE_SIMD", simd)
            self.decode(self.encode(np.ones(1), 1.0), 1, 1.0)

    def encode(self, values, *params):
        return self.session.run(self.payload, {self.values: values, self.params: params})

    def decode(self, payload, size, *params):
        feed = {self.values: np.zeros(size), self.params: params, self.bytes: payload}
        return self.session.run([self.result, self.finite], feed)


@pytest.fixture(scope="module")
def topk_kernels():
    return [Kernel("topk", simd) for simd in INSTRUCTION_SETS]


def awkward(kind, size, seed):
    values = gradient(size, seed)
    random = np.random.RandomState(seed)
    return {
        "heavy tails": lambda: values,
        "many ties": lambda: np.round(values),
        "all equal": lambda: np.where(values > 0, 1, -1),
        "mostly zero": lambda: values * (random.rand(size) < 0.003),
        "zero": lambda: 0 * values,
        "ascending": lambda: np.sort(np.abs(values)),
        "one hot stretch": lambda: values * np.where(np.arange(size) % 4096 < 40, 1e6, 1),
        "every binade": lambda: np.ldexp(np.sign(values), random.randint(-120, 127, size)),
    }[kind]().astype(np.float32)


@settings(max_examples=250)
@given(
    kind=st.sampled_from(KINDS),
    size=st.one_of(st.integers(1, 70), st.integers(1000, 9000), st.sampled_from([65536, 70001])),
    ratio=st.sampled_from([1e-9, 0.001, 0.01, 0.1, 0.25, 0.3, 0.5, 0.9, 0.999, 1.0]),
    seed=st.integers(0, 1000),
)
def test_top_k_is_exact_and_the_same_bytes_in_every_instruction_set(
    topk_kernels, kind, size, ratio, seed
):
    values = awkward(kind, size, seed)
    payloads = [kernel.encode(values, ratio) for kernel in topk_kernels]
    assert len({payload.tobytes() for payload in payloads}) == 1
    for kernel in topk_kernels:
        result, finite = kernel.decode(payloads[0], size, ratio)
        assert finite
        np.testing.assert_array_equal(result, oracles.top_k(values, ratio))


def test_a_misleading_sample_costs_time_but_not_exactness(topk_kernels):
    # Large values fill whole runs, so the sample sees either far too many of them or none.
    for seed in range(40):
        values = gradient((256, 16), seed)
        values[np.random.RandomState(seed).rand(256) < 0.08] *= 1e4
        payload = topk_kernels[-1].encode(values.ravel(), 0.1)
        result, _ = topk_kernels[-1].decode(payload, values.size, 0.1)
        np.testing.assert_array_equal(result, oracles.top_k(values.ravel(), 0.1))


def test_the_payload_has_the_documented_layout(topk_kernels):
    values = np.zeros(100, np.float32)
    values[[3, 40, 41, 99]] = [1.5, -2, 3, 4]
    payload = topk_kernels[0].encode(values, 0.04).tobytes()
    # Four low bits an index: 3, 8, 9, 3. High parts 0, 2, 2, 6 set bits 0, 3, 4 and 9.
    indices = bytes([0x83, 0x39, 0b00011001, 0b00000010])
    body = bytes([4, 0, 0, 0]) + values[values != 0].tobytes() + indices
    assert payload[4:] == len(body).to_bytes(4, "little") + body


@pytest.mark.parametrize("ratio", [0.001, 0.01, 0.1, 0.3, 0.9])
def test_indices_cost_no_more_than_elias_fano_or_a_bitmap(topk_kernels, ratio):
    size = 100_000
    bits = 8 * topk_kernels[0].encode(gradient(size, 0), ratio).size
    k = ratio * size
    assert bits <= 32 * k + min(size, k * (2 + math.log2(1 / ratio))) + 8 * 17


@pytest.mark.parametrize("simd", INSTRUCTION_SETS)
def test_half_precision_rounds_as_ieee_754_does(simd):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    middles = (halves[1:] + halves[:-1]) / 2
    values = np.concatenate(
        [halves, middles, np.nextafter(middles, 0), np.nextafter(middles, 1e9), [65519.996, 1e-30]]
    ).astype(np.float32)
    values = np.concatenate([values, -values])
    kernel = Kernel("fp16", simd)
    payload = kernel.encode(values)
    assert payload[8:].tobytes() == values.astype(np.float16).tobytes()
    np.testing.assert_array_equal(kernel.decode(payload, values.size)[0], oracles.half(values))
    assert not kernel.decode(kernel.encode([1, 65520]), 2)[1]


@pytest.mark.parametrize("simd", INSTRUCTION_SETS)
@pytest.mark.parametrize("name", ["none", "fp16", "topk"])
def test_an_inf_or_nan_anywhere_is_flagged(name, simd):
    kernel = Kernel(name, simd)
    for size in (1, 33, 5003):
        for place in {0, size // 2, size - 1}:
            for poison in (np.inf, -np.inf, np.nan):
                values = gradient(size, 0)
                values[place] = poison
                result, finite = kernel.decode(kernel.encode(values, 0.01), size, 0.01)
                assert not finite and np.isnan(result).all()
    assert not kernel.decode(kernel.encode(np.full(5003, np.nan), 0.01), 5003, 0.01)[1]


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda payload: payload[:-1], "cut short"),
        (lambda payload: payload[:3], "cut short"),
        (lambda payload: payload + b"\0", "bytes follow"),
        (lambda payload: b"\0" + payload[1:], "another signature"),
        (lambda payload: payload[:8] + b"\x05" + payload[9:], "at most 4 fit"),
        (lambda payload: payload[:8] + b"\xff" * (len(payload) - 8), "at most 4 fit"),
        (lambda payload: payload[:30] + b"\x1b" + payload[31:], "5 indices for 4 values"),
        (lambda payload: payload[:29] + b"\x38" + payload[30:], "do not ascend"),
        (lambda payload: payload[:29] + b"\x49" + payload[30:], "index 100 is outside"),
    ],
)
def test_each_kind_of_damage_is_named(topk_kernels, damage, message):
    values = np.zeros(100, np.float32)
    values[[3, 40, 41, 99]] = 1
    payload = damage(topk_kernels[0].encode(values, 0.04).tobytes())
    with pytest.raises(tf.errors.DataLossError, match=message):
        topk_kernels[0].decode(np.frombuffer(payload, np.uint8), 100, 0.04)


def test_random_damage_is_an_error_or_a_valid_result(topk_kernels):
    random, refused = np.random.RandomState(0), 0
    for trial in range(600):
        kernel = topk_kernels[trial % 3]
        size, ratio = random.randint(1, 400), random.choice([0.02, 0.2, 0.6])
        payload = kernel.encode(gradient(size, trial), ratio).copy()
        payload[[random.randint(4, payload.size), -random.randint(1, 3)]] = random.randint(
            0, 256, 2
        )
        try:
            result, finite = kernel.decode(payload, size, ratio)
        except tf.errors.DataLossError:
            refused += 1
        else:
            assert not finite or np.count_nonzero(result) <= max(1, ratio * size)
    assert refused > 400


def test_the_instruction_set_can_be_limited_and_a_wrong_name_is_refused(monkeypatch):
    monkeypatch.setenv("GRADWIRE_SIMD", "portable")
    assert cc_ops.instruction_set() == "portable"
    monkeypatch.setenv("GRADWIRE_SIMD", "sse9")
    with pytest.raises(ValueError, match="'sse9'; use avx512, avx2 or portable"):
        cc_ops.instruction_set()


def test_a_large_result_is_not_reused_while_it_is_held_or_freed_with_its_session():
    size = 7_000_000
    with tf.Graph().as_default(), tf.Session() as session:
        fed = tf.placeholder(tf.float32, [size])
        result = Allgather(TopKCompressor(1e-6), NoneMemory()).step(fed, "w")
        inputs = [np.eye(1, size, place, np.float32)[0] for place in range(4)]
        session.run([result, fed], {fed: inputs[3]})
        held = [session.run([result, fed], {fed: values})[0] for values in inputs[:3]]
    assert [value.nonzero()[0].tolist() for value in held] == [[0], [1], [2]]
