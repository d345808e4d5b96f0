"""What is particular to stacked codecs, and ratios by name. The conformance suite has the rest."""

import math

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire import compression
from gradwire.compression import (
    Allgather,
    SignSGDCompressor,
    StackedCompressor,
    TopKCompressor,
    catalog,
    grace_from_params,
)
from gradwire.compression.engine.state import StateAccess
from gradwire.errors import UsageError
from tests import codec_oracles
from tests.graph_helpers import LinearLoss, gradient, started_session
from tests.oracles import top_k
from tests.user_parts import PlainTopK


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default():
        yield


@pytest.mark.parametrize("name", catalog.STACKED)
def test_every_pair_sends_the_coded_selection_and_keeps_the_rest(name):
    values = gradient(3001, 0)
    grc = grace_from_params({"compressor": name, **codec_oracles.PARAMS})
    result, state = grc.step(values, "w"), StateAccess()
    with tf.Session() as session:
        sent, kept = session.run(result), state.get(session)
    expected = codec_oracles.compressed(name, values, codec_oracles.PARAMS, sent)
    np.testing.assert_allclose(sent, expected, rtol=1e-5)
    assert 0 < np.count_nonzero(sent) < 700
    if not name.startswith("adapsparse"):
        np.testing.assert_allclose(sent + kept["w/residual"], values, atol=1e-6)


@pytest.mark.parametrize("ratio, most_bits", [(0.01, 9.6), (0.001, 13.1)])
def test_signs_take_one_bit_beside_an_index(ratio, most_bits):
    values = gradient(600_000, 0)
    (payload,), _ = StackedCompressor(TopKCompressor(ratio), SignSGDCompressor()).compress(values)
    bits = 8 * tf.Session().run(payload).size / (ratio * values.size)
    assert 1 + math.log2(math.e / ratio) < bits + 0.02 and bits < most_bits + 0.2


@pytest.mark.parametrize(
    "parts, message",
    [
        ((SignSGDCompressor(), TopKCompressor()), "The sparsifier .* TopKCompressor"),
        ((TopKCompressor(), TopKCompressor()), "The coder .* QSGDCompressor"),
        ((TopKCompressor(), compression.SignumCompressor()), "The coder"),
        ((PlainTopK(0.1), SignSGDCompressor()), "no method of your own"),
        ((TopKCompressor, SignSGDCompressor()), "is an instance of"),
    ],
)
def test_parts_that_do_not_stack_are_refused(parts, message):
    with pytest.raises(UsageError, match=message):
        StackedCompressor(*parts)


def test_a_misspelt_pair_gets_the_choices():
    with pytest.raises(UsageError, match=r"Did you mean topk\+sign.* then \+, and one of sign"):
        grace_from_params({"compressor": "topk+signs"})


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("name", ["topk", "topk+fp16"])
@pytest.mark.parametrize("is_fused", [True, False])
def test_ratios_by_name_reach_their_tensors(name, is_fused, ranks):
    model = LinearLoss([(200,)] * 3)
    params = {"compressor": name, "compress_ratio": 0.05, "ratio_by_name": "w1=0.5, w[12]:0=0.2"}
    grc = grace_from_params(params)
    if not is_fused:
        grc.send_receive = grc.send_receive
    optimizer = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(1), grace=grc)
    results = [result for result, _ in optimizer.compute_gradients(model.loss)]
    with started_session() as session:
        found = session.run(results, model.feed(0))
    by_tensor = zip(*(model.gradients(rank, 0) for rank in range(ranks)))
    for result, ratio, gradients in zip(found, [0.05, 0.5, 0.2], by_tensor):
        expected = np.mean([top_k(each, ratio) for each in gradients], 0)
        np.testing.assert_allclose(result, expected, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize(
    "given, message",
    [
        ("bias", "write it like"),
        ("0.5", "write it like"),
        ({"a": 2}, "is 2"),
        ("(=1", "no regular"),
    ],
)
def test_bad_ratios_by_name_are_refused(given, message):
    with pytest.raises(UsageError, match=message):
        Allgather(TopKCompressor(ratio_by_name=given))


def residual_norms(params, gradients, steps):
    """After each step, in units of a gradient's norm. The gradients come round in turn."""
    fed = tf.placeholder(tf.float32, gradients[0].shape)
    result, state = grace_from_params(params).step(fed, "w"), StateAccess()
    norms = []
    with tf.Session() as session:
        for step in range(steps):
            assert np.isfinite(session.run(result, {fed: gradients[step % len(gradients)]})).all()
            norms.append(np.linalg.norm(state.get(session)["w/residual"].astype(np.float64)))
    return np.array(norms) / np.linalg.norm(gradients[0].astype(np.float64))


@pytest.mark.parametrize("sparsifier", ["topk", "dgc", "randomk", "threshold"])
def test_a_coder_keeps_the_residual_near_the_sparsifiers_own(sparsifier):
    # So many values for 3 steps of QSGD are like 16 million for 127. All are of one sign, which
    # TernGrad's clipping would cut off, and add up to more than float16 holds.
    gradients = np.float32(3e4 * (1 + np.random.RandomState(0).rand(7, 40_000)))
    params = {"compress_ratio": 0.25, "threshold": 1e5, "quantum_num": 3}
    alone = residual_norms({"compressor": sparsifier, **params}, gradients, 20)
    for coder in catalog.CODERS:
        with tf.Graph().as_default():
            found = residual_norms({"compressor": f"{sparsifier}+{coder}", **params}, gradients, 60)
        assert found.max() < 3 * alone.max(), coder
        assert found[45:].max() < 1.1 * found[:45].max(), coder


def test_qsgd_leaves_less_than_it_was_given_of_16_million_elements():
    gradients = np.random.RandomState(0).rand(1, 1 << 24).astype(np.float32)
    assert residual_norms({"compressor": "topk+qsgd", "compress_ratio": 0.5}, gradients, 1) < 0.36


@pytest.mark.parametrize("name", ["topk+fp16", "adapsparse+fp16"])
def test_fp16_as_a_coder_has_the_range_of_float32(name):
    values = np.float32([3e37, -1e35, 7e33, 0])
    result = grace_from_params({"compressor": name, "compress_ratio": 1}).step(values, "w")
    np.testing.assert_allclose(tf.Session().run(result), values, rtol=2**-11)
