"""Plain Estimators with tiny networks, whose `input_fn` is the cost. `--set kind=` picks one."""

import os
import time
from pathlib import Path
from typing import Any, Dict, Tuple

import tensorflow.compat.v1 as tf

PARAMS = {"kind": "photographs", "sleep": 0.0, "count_in": ""}
COLUMNS, _BUCKETS = 200, 4096

Params = Dict[str, Any]


def _counted(value: tf.Tensor, params: Params) -> tf.Tensor:
    """Adds a line to a file, whenever an example is made."""

    def count(value: bytes) -> bytes:
        with Path(params["count_in"], str(os.getpid())).open("ab") as tally:
            tally.write(b"\n")
        return value

    if not params["count_in"]:
        return value
    return tf.reshape(tf.py_func(count, [value], tf.string, stateful=False), [])


def _photographs(params: Params) -> tf.data.Dataset:
    def load(path: tf.Tensor) -> Tuple[tf.Tensor, tf.Tensor]:
        pixels = tf.io.decode_jpeg(tf.io.read_file(_counted(path, params)), channels=3)
        image = tf.image.random_flip_left_right(tf.image.resize(pixels, [224, 224]) / 255)
        return tf.image.random_saturation(image, 0.5, 1.5), tf.strings.length(path) % 2

    paths = tf.data.Dataset.list_files(os.path.join(params["data"], "train", "*", "*"))
    return paths.repeat().map(load).batch(params["batch_size"]).prefetch(1)


def _text(params: Params) -> tf.data.Dataset:
    def tokenize(line: tf.Tensor) -> Tuple[tf.Tensor, tf.Tensor]:
        cleaned = tf.strings.regex_replace(tf.strings.lower(_counted(line, params)), r"\d+", "0")
        letters = tf.strings.unicode_split(cleaned, "UTF-8")
        pieces = tf.strings.ngrams(letters, [3, 4, 5], separator="")
        return tf.strings.to_hash_bucket_fast(pieces, _BUCKETS)[::8], tf.strings.length(line) % 2

    lines = tf.data.TextLineDataset(params["data"]).shuffle(1000).repeat()
    examples = lines.filter(lambda line: tf.strings.length(line) > 300).map(tokenize)
    bucketing = tf.data.experimental.bucket_by_sequence_length(
        lambda ids, _: tf.size(ids), [300, 600], [params["batch_size"]] * 3
    )
    return examples.apply(bucketing).prefetch(1)


def _table(params: Params) -> tf.data.Dataset:
    def parse(line: tf.Tensor) -> Tuple[Dict[str, tf.Tensor], tf.Tensor]:
        cells = tf.io.decode_csv(_counted(line, params), [0.0] * COLUMNS)
        features = {f"column_{number}": cell for number, cell in enumerate(cells)}
        return features, tf.cast(cells[0] > 0, tf.int32)

    lines = tf.data.TextLineDataset(params["data"]).shuffle(1000).repeat()
    return lines.map(parse).batch(params["batch_size"]).prefetch(1)


def input_fn(mode: str, params: Params) -> tf.data.Dataset:
    build = {"photographs": _photographs, "text": _text, "table": _table}[params["kind"]]
    return build(params) if mode == "train" else build({**params, "count_in": ""}).take(1)


def model_fn(features: Any, labels: Any, mode: str, params: Params) -> tf.estimator.EstimatorSpec:
    if params["kind"] == "photographs":
        inputs = tf.reshape(features[:, ::28, ::28], [-1, 192])
    elif params["kind"] == "text":
        inputs = tf.math.reduce_mean(tf.cast(features % 7, tf.float32), 1, keepdims=True)
    else:
        inputs = tf.stack(list(features.values()), 1)
    if params["sleep"]:  # As a GPU's step does, it leaves the core free.
        nap = tf.py_func(lambda _: time.sleep(params["sleep"]), [labels], [])
        with tf.control_dependencies([nap]):
            inputs = tf.identity(inputs)
    loss = tf.losses.sparse_softmax_cross_entropy(labels, tf.layers.dense(inputs, 2))
    step = tf.train.GradientDescentOptimizer(1e-3).minimize(loss) if mode == "train" else None
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)
