"""Every codec alone: its rule on awkward data, its size, and its bytes in each instruction set."""

import hashlib
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from gradwire.compression import grace_from_params
from gradwire.compression.engine.state import StateAccess
from gradwire.compression.registry import COMPRESSORS
from tests import codec_oracles
from tests.cc_ops.test_kernels import INSTRUCTION_SETS, KINDS, awkward
from tests.codec_oracles import PARAMS
from tests.graph_helpers import gradient
from tests.ranks import CHECKOUT

# PowerSGD has kernels of its own, and tests of them.
CODECS = [name for name in COMPRESSORS if name != "powersgd"]
VARIATIONS = [
    *[(name, {}) for name in CODECS],
    *[("qsgd", {"quantum_num": levels}) for levels in (1, 127, 128, 32767)],
    *[("sketch", {"quantiles": count}) for count in (2, 17, 64, 100, 256, 300)],
    *[("inceptionn", {"error_bound": 2.0**power}) for power in (-1, -10, -20)],
    *[("threshold", {"threshold": limit}) for limit in (0, 4, 1e9)],
    *[
        (name, {"compress_ratio": r})
        for name in ("adaq", "randomk", "adapsparse")
        for r in (0.01, 1)
    ],
]


def round_trip(name, params):
    """A function from a vector to its payload and what that decodes to, at the first step."""
    fed = tf.placeholder(tf.float32, [None])
    compressor = grace_from_params({"compressor": name, **params}).compressor
    payload, ctx = compressor.compress(fed, "w")
    result, state = compressor.decompress(payload, ctx), StateAccess()
    session = tf.Session()

    def run(values):
        state.set(session, {})
        return session.run([payload[0], result], {fed: values})

    return run


@pytest.mark.parametrize("name, changes", VARIATIONS)
def test_the_rule_holds_in_every_instruction_set_with_the_same_bytes(name, changes, monkeypatch):
    params, codecs = {**PARAMS, **changes}, []
    for simd in INSTRUCTION_SETS:
        monkeypatch.setenv("GRADWIRE_SIMD", simd)
        with tf.Graph().as_default():
            codecs.append(round_trip(name, params))
        codecs[-1](np.ones(1))  # A kernel chooses its instruction set when it first runs.
    cases = [(kind, size) for kind in KINDS if kind != "every binade" for size in (2, 47, 4111)]
    for seed, (kind, size) in enumerate([*cases, ("heavy tails", 1), ("heavy tails", 70_001)]):
        for scale in (1,) if name in ("fp16", "inceptionn") or size != 47 else (1, 1e-25, 1e25):
            values = awkward(kind, size, seed) * np.float32(scale)
            if name in ("fp16", "inceptionn"):
                values = np.clip(values / 8, -6e4, 6e4)
            outputs = [codec(values) for codec in codecs]
            assert len({payload.tobytes() + got.tobytes() for payload, got in outputs}) == 1
            got = outputs[0][1]
            expected = codec_oracles.compressed(name, values, params, got)
            atol = 1e-7 * np.abs(values).max() if name == "sketch" else 0
            np.testing.assert_allclose(got, expected, 1e-5, atol, err_msg=f"{kind} {size} {scale}")


@pytest.mark.parametrize("name, changes", VARIATIONS)
def test_the_payload_is_no_larger_than_fixed_width_packing(name, changes):
    params = {**PARAMS, **changes}
    values = gradient(100_000, 0) / (64 if name == "inceptionn" else 1)
    with tf.Graph().as_default():
        payload, got = round_trip(name, params)(values)
    bits = codec_oracles.packed_bits(name, values, params, got)
    if params["error_bound"] < 2.0**-15:
        bits = 34  # The fixed classes could not keep such a bound.
    assert payload.nbytes <= max(1.05 * bits * values.size / 8, 12)


def test_inceptionn_keeps_its_bound_and_reads_graces_default_as_grace_does():
    values = gradient(10_000, 0) / 50
    for bound, effective in ((2e-10, 2.0**-10), (1e-3, 1e-3), (1e-7, 1e-7)):
        with tf.Graph().as_default():
            _, got = round_trip("inceptionn", {"error_bound": bound})(values)
        assert effective / 4 < np.abs(got - values).max() <= effective


def digests_of_large_tensors():
    """Run in a process of its own, as the first session fixes the number of threads."""
    fed = tf.placeholder(tf.float32, [700_003])
    results = []
    for name in CODECS:
        memory = None if name in ("dgc", "efsignsgd") else "residual"
        params = {**PARAMS, "compress_ratio": 0.02, "compressor": name, "memory": memory}
        results.append(grace_from_params(params).step(fed, name))
    digests = {name: hashlib.sha256() for name in CODECS}
    with tf.Session() as session:
        for step in range(2):
            values = np.round(gradient(700_003, 0, step) * 1000) / 1000
            for name, result in zip(CODECS, session.run(results, {fed: values})):
                assert np.isfinite(result).all()
                digests[name].update(result.tobytes())
    print(json.dumps({name: digest.hexdigest() for name, digest in digests.items()}))


def test_the_number_of_threads_changes_no_bit_of_a_result_or_a_residual():
    code = f"import {__name__} as module; module.digests_of_large_tensors()"
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", code],
            cwd=CHECKOUT,
            env={**os.environ, "TF_NUM_INTRAOP_THREADS": threads, "GRADWIRE_SIMD": simd},
            stdout=subprocess.PIPE,
        )
        for threads, simd in (("1", "portable"), ("5", "avx512"))
    ]
    one, five = (json.loads(process.communicate(timeout=120)[0]) for process in processes)
    assert list(one) == CODECS and one == five
