"""A user's job with a pipeline, which is stopped or resized. It logs what each step did."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.checkpoints.resizing import get_init_checkpoint, resize_cluster
from gradwire.compression import Allgather, TopKCompressor
from gradwire.pipelines import Pipeline
from tests.pipelines.jobs import Echo

WEIGHTS = 12


def gradient_of(position):
    return np.random.RandomState(position).randint(1, 9, WEIGHTS).astype(np.float32)


def main(folder, last_step, sizes, sigterm_at):
    hvd.init()
    pipeline = Pipeline(dataset=Echo(1000), batch_size=1)
    position = pipeline.get_examples()["position"][0]
    gradient = tf.reshape(tf.py_func(gradient_of, [position], tf.float32), [WEIGHTS])
    weights = tf.get_variable("weights", initializer=np.zeros(WEIGHTS, np.float32))
    grc = Allgather(TopKCompressor(0.25))
    optimizer = hvd.DistributedOptimizer(tf.train.MomentumOptimizer(1, 0.5), grace=grc)
    step = tf.train.get_or_create_global_step()
    train = optimizer.minimize(tf.reduce_sum(weights * gradient), step)
    text, size = tf.placeholder(tf.string, []), tf.placeholder(tf.int32, [])
    resize = resize_cluster(text, size)
    hooks = [hvd.RankCheckpointHook(folder / "job", save_steps=100, last_step=last_step)]
    with tf.train.MonitoredTrainingSession(hooks=hooks) as session:
        number = session.run(step) if not session.should_stop() else last_step
        while not session.should_stop():
            if [number, hvd.rank()] == sigterm_at:
                os.kill(os.getpid(), signal.SIGTERM)
            taken = int(session.run([train, position])[1])
            with (folder / f"rank-{hvd.rank()}").open("a") as log:
                print(json.dumps([int(number), hvd.size(), taken, get_init_checkpoint()]), file=log)
            number += 1
            if not session.should_stop():
                wanted = sizes.get(str(number), hvd.size())
                if not session.run(resize, {text: f"after {number}", size: wanted}):
                    return
    (folder / "went on").touch()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(json.loads, sys.argv[2:]))
