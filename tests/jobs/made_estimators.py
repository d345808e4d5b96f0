"""Whole Estimators, which `estimator_fn` returns. They read the table's input."""

import json
import os

import numpy as np
import tensorflow.compat.v1 as tf

from tests.jobs import estimator_table as table

PARAMS = {"steps": 6, "batch_size": 4, "case": "canned"}
serving_input_receiver_fn = table.serving_input_receiver_fn


def input_fn(mode, params, config):
    data = table.input_fn(mode, params, config)
    return data if params["case"] == "canned" else data.map(lambda x, y: ({"x": x["x"]}, y))


def estimator_fn(config, params):
    return {"canned": canned, "keras": keras}[params["case"]](config)


def canned(config):
    """Its layers draw their first weights, so they come from a checkpoint."""
    words = tf.feature_column.categorical_column_with_vocabulary_list("words", ["down", "up"])
    first = tf.constant_initializer([1, 2, -1, 0.5])
    start = os.path.join(os.path.dirname(config.model_dir), "start")
    names = {"dnn/hiddenlayer_0/kernel": "small", "dnn/logits/kernel": "narrow"}
    return tf.estimator.DNNLinearCombinedClassifier(
        linear_feature_columns=[words, tf.feature_column.numeric_column("x", [3])],
        dnn_feature_columns=[tf.feature_column.embedding_column(words, 2, initializer=first)],
        dnn_hidden_units=[2],
        config=config,
        warm_start_from=tf.estimator.WarmStartSettings(start, "dnn.*kernel", None, names),
    )


def keras(config):
    points = tf.keras.Input([3], name="x")
    logits = tf.keras.layers.Dense(2, name="logits")(tf.keras.layers.BatchNormalization()(points))
    model = tf.keras.Model(points, logits)
    model.layers[-1].set_weights([np.cos(np.arange(6)).reshape(3, 2), np.zeros(2)])
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(tf.keras.optimizers.Adam(0.05), loss)
    return tf.keras.estimator.model_to_estimator(model, config=config)


def note(config, **fields):
    with open(os.path.join(config.model_dir, "notes"), "a") as notes:
        print(json.dumps(fields), file=notes)


def on_evaluation(step, metrics, config):
    note(config, step=step, loss=metrics["loss"])


def training_hooks(config):
    class Ending(tf.train.SessionRunHook):
        def end(self, session):
            if config.is_chief:
                note(config, ended=int(session.run(tf.train.get_global_step())))

    return [Ending()]
