"""A plain Estimator that predicts the next character of any text file.

    python run.py --model examples/next_character.py --compressor topk --data my_book.txt

Without --data, it reads the help topics that come with Python.
"""

import pydoc_data.topics

import tensorflow.compat.v1 as tf

PARAMS = {"steps": 600, "batch_size": 16, "learning_rate": 0.005, "length": 64, "width": 96}
METRICS = {"accuracy": "max", "loss": "min"}

Modes = tf.estimator.ModeKeys


def input_fn(mode, params):
    """Pieces of the file, of which every tenth is held out."""
    content = tf.io.read_file(params["data"] or pydoc_data.topics.__file__)
    text, size = tf.io.decode_raw(content, tf.uint8), params["length"] + 1
    pieces = tf.data.Dataset.from_tensor_slices(tf.signal.frame(text, size, size)).enumerate()
    is_training = mode == Modes.TRAIN
    pieces = pieces.filter(lambda number, _: tf.equal(number % 10 > 0, is_training))
    if is_training:
        pieces = pieces.shuffle(10_000).repeat()
    examples = pieces.map(lambda _, piece: ({"text": piece[:-1]}, tf.cast(piece[1:], tf.int32)))
    return examples.batch(params["batch_size"])


def model_fn(features, labels, mode, params):
    table = tf.get_variable("embeddings", [256, params["width"]])
    hidden = tf.nn.embedding_lookup(table, tf.cast(features["text"], tf.int32))
    for _ in range(2):
        # Padded on the left alone, so that no position sees what it is to predict.
        seen = tf.pad(hidden, [[0, 0], [3, 0], [0, 0]])
        hidden += tf.layers.conv1d(seen, params["width"], 4, activation=tf.nn.relu)
    hidden = tf.layers.dropout(hidden, 0.05, training=mode == Modes.TRAIN)
    logits = tf.layers.dense(hidden, 256)
    guesses = tf.argmax(logits, -1, output_type=tf.int32)
    if mode == Modes.PREDICT:
        probability = tf.reduce_max(tf.nn.softmax(logits[:, -1]), -1)
        predictions = {"next_byte": guesses[:, -1], "probability": probability}
        return tf.estimator.EstimatorSpec(mode, predictions)

    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
    if mode == Modes.EVAL:
        metrics = {"accuracy": tf.metrics.accuracy(labels, guesses)}
        return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)

    optimizer = tf.train.AdamOptimizer(params["learning_rate"])
    train_op = optimizer.minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)
