"""A script as users wrote them for GRACE. Its argument says which package comes first."""

import importlib
import os
import sys

if sys.argv[1] == "grace_dl":
    importlib.import_module("grace_dl.tensorflow")
else:
    del os.environ["HOROVOD_FUSION_THRESHOLD"]  # As under plain mpirun.
    importlib.import_module("horovod.tensorflow").init()

import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras
import numpy as np
import tensorflow as tf
from horovod.tensorflow import DistributedOptimizer

from grace_dl.tensorflow.communicator.allgather import Allgather
from grace_dl.tensorflow.compressor.topk import TopKCompressor
from grace_dl.tensorflow.helper import grace_from_params
from grace_dl.tensorflow.memory.residual import ResidualMemory
from gradwire.graphs import upstream
from tests import oracles
from tests.graph_helpers import LinearLoss

SHAPES = [(40,), (40,), (5, 6)]


def new_grc():
    return Allgather(TopKCompressor(0.1), ResidualMemory(), hvd.size())


def check(model, results, session, average=True):
    expected = [oracles.Exchange(oracles.compressor_named("topk"), average=average) for _ in SHAPES]
    for step in range(3):
        sent = zip(*(model.gradients(rank, step) for rank in range(hvd.size())))
        for found, oracle, each in zip(session.run(results, model.feed(step)), expected, sent):
            np.testing.assert_allclose(found, oracle.step(each), rtol=1e-6)


def a_fresh_grc_for_each_gradient():
    model = LinearLoss(SHAPES)
    params = {"compressor": "topk", "memory": "residual", "communicator": "allgather"}
    fp16, results = hvd.Compression.fp16, []
    for gradient in tf.gradients(model.loss, model.variables):
        grc = grace_from_params({**params, "compress_ratio": 0.1, "world_size": hvd.size()})
        results.append(hvd.allreduce(gradient, grace=grc, average=False, compression=fp16))
    plain = hvd.allreduce(tf.constant(2.0 * hvd.rank()), None, "", "", None, fp16)
    start, broadcast = tf.global_variables_initializer(), hvd.broadcast_global_variables(0)
    tf.get_default_graph().finalize()
    with tf.Session() as session:
        session.run(start)
        session.run(broadcast)
        check(model, results, session, average=False)
        assert session.run(plain) == hvd.size() - 1


def an_optimizer_and_the_hook():
    model, sgd = LinearLoss(SHAPES), tf.train.GradientDescentOptimizer(1.0)
    assert isinstance(DistributedOptimizer(sgd, grace=None), hvd._DistributedOptimizer)
    pairs = DistributedOptimizer(sgd, new_grc()).compute_gradients(model.loss)
    hooks = [hvd.BroadcastGlobalVariablesHook(0)]
    with tf.train.MonitoredTrainingSession(hooks=hooks) as session:
        check(model, [gradient for gradient, _ in pairs], session)
        while hvd.rank() > 0:  # Only gradwire's hook gets these ranks out.
            session.run(pairs, model.feed(0))


def a_tape():
    model = LinearLoss(SHAPES, use_resource=True)
    with tf.GradientTape() as tape:
        loss = sum(tf.reduce_sum(w * x) for w, x in zip(model.variables, model.inputs))
    results = hvd.DistributedGradientTape(tape, grace=new_grc()).gradient(loss, model.variables)
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        check(model, results, session)


def a_keras_optimizer():
    model = LinearLoss(SHAPES, use_resource=True)
    sgd, none = tf.keras.optimizers.SGD(), hvd.Compression.none
    optimizer = hvd_keras.DistributedOptimizer(sgd, None, "", "", new_grc(), none, True)
    results = optimizer.get_gradients(model.loss, model.variables)
    session = tf.keras.backend.get_session()
    session.run(tf.global_variables_initializer())
    check(model, results, session)


def sums_that_keep_their_order():
    tensors = [tf.zeros([2**20]), tf.zeros([2**20])]
    hvd.grouped_allreduce(tensors, grace=grace_from_params({"compressor": "none"}))
    ops = tf.get_default_graph().get_operations()
    first, second = [op for op in ops if op.type == "HorovodAllreduce"]
    assert first in upstream([second])


hvd.init()
if hvd.size() > 2:
    sums_that_keep_their_order()
assert hvd.init.__module__.startswith("gradwire") and hvd_keras.init is hvd.init
importlib.import_module("gradwire.runtime").check_stack()
for part in (a_fresh_grc_for_each_gradient, an_optimizer_and_the_hook, a_tape, a_keras_optimizer):
    with tf.Graph().as_default():
        part()

registry = importlib.import_module("gradwire.compression.registry")
for kind, table in (
    ("compressor", registry.COMPRESSORS),
    ("memory", registry.MEMORIES),
    ("communicator", registry.COMMUNICATORS),
):
    for key, built_in in table.items():
        if key not in ("alltoall", "hierarchical"):  # GRACE has no such modules.
            module = importlib.import_module(f"grace_dl.tensorflow.{kind}.{key}")
            assert getattr(module, built_in.__name__) is built_in
        assert issubclass(built_in, getattr(sys.modules["grace_dl.tensorflow"], kind.title()))
importlib.import_module("tests.test_porting").check_graces_names()
print("all is well")
