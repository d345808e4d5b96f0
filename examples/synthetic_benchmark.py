"""Times the training of a Keras network on generated 224x224 batches, with a compressor.

    python run.py launch --np 2 examples/synthetic_benchmark.py --model ResNet50 --compressor topk

It runs in eager mode, with `DistributedGradientTape`, and each step is one `tf.function`.
"""

import argparse
import hashlib
import time

import numpy as np
import tensorflow.compat.v1 as tf

import gradwire.keras
import gradwire.tensorflow as hvd
from gradwire.compression import grace_from_params

IMAGE, CLASSES = (224, 224, 3), 1000


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def parse_flags():
    networks = ["small", *(name for name in dir(tf.keras.applications) if name[0].isupper())]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="ResNet50", choices=networks)
    parser.add_argument("--compressor", default="topk")
    parser.add_argument("--ratio", type=float, default=0.01)
    parser.add_argument("--batch-size", type=positive, default=32, help="for each rank")
    parser.add_argument("--warmup-batches", type=positive, default=3, help="which are not timed")
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--batches-per-round", type=positive, default=5)
    parser.add_argument("--eager", action="store_true", help="do without tf.function")
    return parser.parse_args()


def network(name):
    if name != "small":
        return getattr(tf.keras.applications, name)(weights=None, input_shape=IMAGE)
    layers = tf.keras.layers
    return tf.keras.Sequential(
        [
            layers.Conv2D(16, 7, strides=4, activation="relu", input_shape=IMAGE),
            layers.Conv2D(32, 3, strides=2, activation="relu"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(CLASSES, activation="softmax"),
        ]
    )


def report(line):
    if hvd.rank() == 0:
        print(line, flush=True)


def main():
    flags = parse_flags()
    hvd.init()
    config = tf.ConfigProto()
    if tf.test.is_built_with_cuda():
        config.gpu_options.visible_device_list = str(hvd.local_rank())
    tf.enable_eager_execution(config)

    grc = grace_from_params({"compressor": flags.compressor, "compress_ratio": flags.ratio})
    model, optimizer = network(flags.model), tf.keras.optimizers.SGD(0.01)
    model.set_weights([gradwire.keras.broadcast(value, 0) for value in model.get_weights()])
    random = np.random.RandomState(hvd.rank())
    images = tf.constant(random.rand(flags.batch_size, *IMAGE), tf.float32)
    labels = tf.constant(random.randint(CLASSES, size=flags.batch_size))

    def step():
        with tf.GradientTape() as tape:
            predicted = model(images, training=True)
            loss = tf.reduce_mean(
                tf.keras.losses.sparse_categorical_crossentropy(labels, predicted)
            )
        tape = hvd.DistributedGradientTape(tape, grace=grc)
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))
        return loss

    run = step if flags.eager else tf.function(step, autograph=False)

    def images_per_second(batches):
        start = time.perf_counter()
        for _ in range(batches):
            run().numpy()
        return batches * flags.batch_size * hvd.size() / (time.perf_counter() - start)

    report(f"{flags.model}, {model.count_params():,} parameters, {flags.compressor}")
    images_per_second(flags.warmup_batches)
    rates = []
    for number in range(flags.rounds):
        rates.append(images_per_second(flags.batches_per_round))
        report(f"round {number + 1}: {rates[-1]:.1f} images/s")
    report(f"median: {np.median(rates):.1f} images/s on {hvd.size()} rank(s)")

    weights = b"".join(variable.numpy().tobytes() for variable in model.trainable_variables)
    digests = gradwire.keras.allgather([list(hashlib.sha256(weights).digest())])
    report("replicas agree" if (digests == digests[0]).all() else "replicas differ")


if __name__ == "__main__":
    main()
