"""Every model's graph places in a device's scope, with soft placement off.

A second CPU device stands in for the GPU. It can run every op, so the test also looks at what it
was given: nothing may be there that has no kernel for a GPU.
"""

import contextlib
from unittest import mock

import pytest
import tensorflow.compat.v1 as tf
from tensorflow.python.client.session import BaseSession
from tensorflow.python.framework import kernels

from gradwire.training import datasets
from tests.jobs.commands import run
from tests.jobs.test_conformance import flags_for
from tests.shortcuts import small_unet

pytestmark = pytest.mark.unoptimized

STAND_IN = "/device:CPU:1"


def is_host_only(op):
    """tensorflow-gpu knows, even without a GPU. For a CPU build, these are the usual kinds."""
    if tf.test.is_built_with_cuda():
        devices = {each.device_type for each in kernels.get_registered_kernels_for_op(op).kernel}
        return "CPU" in devices and devices.isdisjoint(["GPU", "DEFAULT"])
    return op.startswith(("Gradwire", "Horovod", "PyFunc", "String")) or op.endswith("Summary")


@contextlib.contextmanager
def placing_strictly():
    """Gives the ops that the sessions have had on the stand-in."""
    make_session, graphs, placed = BaseSession.__init__, set(), []

    def strictly(session, target="", graph=None, config=None):
        config = tf.ConfigProto.FromString(config.SerializeToString() if config else b"")
        config.allow_soft_placement, config.device_count["CPU"] = False, 2
        make_session(session, target, graph, config)
        graphs.add(session.graph)

    with mock.patch.object(BaseSession, "__init__", strictly):
        yield placed
    placed += [op for graph in graphs for op in graph.get_operations() if STAND_IN in op.device]


def assert_fit_for_a_gpu(placed):
    unfit = {kind for kind in {op.type for op in placed} if is_host_only(kind)}
    names = {op.type: op.name for op in placed if op.type in unfit}
    assert len(placed) > 100
    assert not names, f"only the host can run {names}"


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "name, flags",
    [
        ("ncf", "--compressor topk"),
        ("classifier", "--compressor auto --loss-scale dynamic"),
        ("classifier", "--compressor topk+sign --sync updates"),
        ("classifier", "--compressor powersgd --preprocessors 1 --also-compute"),
    ],
)
@small_unet
def test_a_model_trains_and_evaluates_in_the_scope(name, flags, shared_dir):
    call_with = datasets.call_with

    def in_the_scope(function, **arguments):
        with tf.device(STAND_IN if "features" in arguments else None):
            return call_with(function, **arguments)

    words = [*flags_for(name, shared_dir), *flags.split(), "--kernels", "stock", "--steps", 2]
    with placing_strictly() as placed, mock.patch.object(datasets, "call_with", in_the_scope):
        run(*words, "--model-dir", shared_dir / "job")
    assert_fit_for_a_gpu(placed)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", ["flow", "unet"])
def test_the_larger_models_do_too(name, shared_dir):
    """Their exchange is that of the others."""
    test_a_model_trains_and_evaluates_in_the_scope(name, "--compressor topk", shared_dir)
