"""A Task that tells generated waves apart, with examples that preprocessing ranks can load.

python run.py --model examples/waves.py:Waves --np 3 --preprocessors 1
"""

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.estimators import Evaluation, Picture, Setting, Task, TaskData, minimize
from gradwire.pipelines import ExampleSource

LENGTH, KINDS = 32, 3


class WaveSource(ExampleSource):
    signature = {"wave": (np.dtype("float32"), (LENGTH,)), "label": (np.dtype("int32"), ())}

    def __init__(self, numbers, noise):
        self.numbers, self.noise = numbers, noise

    def __len__(self):
        return len(self.numbers)

    def load(self, index, seed):
        """The label says how many periods the wave has. The noise is new in each epoch."""
        number = self.numbers[index]
        wave = np.sin(number + np.linspace(0, 2 * np.pi, LENGTH) * (1 + number % KINDS))
        wave += np.random.RandomState([seed, number]).normal(0, self.noise, LENGTH)
        return {"wave": wave.astype(np.float32), "label": np.int32(number % KINDS)}


class Waves(Task):
    PARAMS = {"steps": 200, "batch_size": 16, "learning_rate": 0.01, "noise": Setting(0.5, above=0)}
    METRICS = {"accuracy": "max"}

    def open_data(self, path, skip_bad_records):
        parts = range(1000), range(1000, 1200)
        training, held_out = (WaveSource(part, self.params["noise"]) for part in parts)
        return TaskData(training, held_out, "1,000 generated waves, and 200 held out")

    def model_fn(self, features, labels, mode, params):
        logits = tf.layers.dense(tf.layers.dense(features["wave"], 32, tf.nn.relu), KINDS)
        kinds = tf.argmax(logits, 1)
        if mode == tf.estimator.ModeKeys.PREDICT:
            return tf.estimator.EstimatorSpec(mode, {"kind": kinds})
        loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
        if mode == tf.estimator.ModeKeys.EVAL:
            metrics = {"accuracy": tf.metrics.accuracy(labels, kinds)}
            return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)
        train_op = minimize(tf.train.AdamOptimizer(params["learning_rate"]), loss, params)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    def evaluate(self, model):
        """The metrics of model_fn, and for the report a picture of three waves."""
        panels = {}
        for index in range(KINDS):
            wave = model.open_data().held_out.load(index, 0)["wave"]
            bars = np.linspace(2, -2, LENGTH)[:, None] < wave
            title = f"Wave {index}, taken for kind {model(wave[None])['kind'][0]}"
            panels[title] = (255 * bars).astype(np.uint8)
        return Evaluation(model.eval_metrics(), [Picture("Held-out waves", panels)])
