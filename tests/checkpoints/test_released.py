"""Checkpoints that earlier releases wrote still resume. `released/` is never written again."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from mpi4py import MPI

import gradwire.tensorflow as hvd
from gradwire.compression import Allgather, ResidualMemory, TopKCompressor
from tests.pipelines.jobs import Echo, job


@pytest.mark.ranks(2)
def test_format_1_keeps_its_weights_residuals_and_data_position(shared_dir):
    """It holds three steps of this job, and the position 12."""
    if hvd.rank() == 0:
        shutil.copytree(Path(__file__).with_name("released") / "format-1", shared_dir / "job")
    MPI.COMM_WORLD.barrier()
    with job(Echo(40), batch_size=1) as pipeline:
        positions = pipeline.get_examples()["position"]
        weights = tf.get_variable("weights", initializer=np.zeros(4, np.float32))
        loss = tf.reduce_sum(weights * np.float32([1, 2, 3, 10]) * (1 + hvd.rank()))
        grc = Allgather(TopKCompressor(0.25), ResidualMemory(), 2)
        optimizer = hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(1), grace=grc)
        step = optimizer.minimize(loss, tf.train.get_or_create_global_step())
        hooks = [hvd.RankCheckpointHook(shared_dir / "job")]
        with tf.train.MonitoredTrainingSession(hooks=hooks) as session:
            assert session.run([step, positions])[1].tolist() == [12 + hvd.rank()]
            # Only with the saved residual of 9 does the third element outgrow the fourth.
            assert session.run(weights).tolist() == [0, 0, -1.5 * 12, -1.5 * 30]
