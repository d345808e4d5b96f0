"""mnist_monitored_session.py with a rank that preprocesses for the others. Compare the two.

    python run.py launch --np 3 examples/mnist_preprocessing_ranks.py --data path/to/mnist

`--data` is a folder with MNIST's four idx files, gzipped or not. Kill the job at any moment and
run the command again: it ends on the same weights.
"""

import argparse
import gzip
import hashlib
import zlib
from pathlib import Path
from typing import Tuple

import numpy as np
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.compression import Allgather, ResidualMemory, TopKCompressor
from gradwire.pipelines import Pipeline
from gradwire.runtime import gpu_for_rank


def read_idx(folder: Path, name: str) -> np.ndarray:
    paths = [path for path in sorted(folder.glob(f"{name}[-.]idx*")) if path.is_file()]
    if not paths:
        raise SystemExit(f"{folder} has no file {name}-idx*-ubyte or {name}-idx*-ubyte.gz.")
    try:
        data = paths[0].read_bytes()
        data = gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data
        shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
        return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (OSError, EOFError, IndexError, ValueError, zlib.error) as error:
        raise SystemExit(f"{paths[0]} is not a whole idx file: {error}") from None


def read_split(folder: Path, split: str) -> Tuple[np.ndarray, np.ndarray]:
    return read_idx(folder, f"{split}-images"), read_idx(folder, f"{split}-labels")


def shift(image: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    return tf.roll(image[..., 0], tf.random.stateless_uniform([2], seed, -2, 3, tf.int32), [0, 1])


def network(images: tf.Tensor) -> tf.Tensor:
    hidden = tf.cast(images, tf.float32)[..., None] / 255
    for filters in (16, 32):
        hidden = tf.layers.conv2d(hidden, filters, 5, activation=tf.nn.relu)
        hidden = tf.layers.max_pooling2d(hidden, 2, 2)
    return tf.layers.dense(tf.layers.dense(tf.layers.flatten(hidden), 128, tf.nn.relu), 10)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small convolutional network on MNIST.")
    parser.add_argument("--data", type=Path, required=True, help="the folder of the idx files")
    parser.add_argument("--model-dir", "--model_dir", default="runs/mnist-ranks-example")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--checkpoint-every", "--checkpoint_every", type=int, default=100)
    args = parser.parse_args()

    hvd.init()
    pipeline = Pipeline(dataset_dir=args.data, preprocessing_fn=shift, batch_size=64, num_pre=1)
    if pipeline.take_role() == "preprocessor":
        return
    test_images, test_labels = read_split(args.data, "t10k")

    tf.set_random_seed(0)
    batch = pipeline.get_batch()
    images = tf.placeholder_with_default(batch[0], [None, 28, 28])
    labels = tf.placeholder_with_default(batch[1], [None])
    logits = network(images)
    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
    step = tf.train.get_or_create_global_step()

    grc = Allgather(TopKCompressor(0.01), ResidualMemory(), hvd.size())
    optimizer = tf.train.AdamOptimizer(tf.train.exponential_decay(0.002, step, 500, 0.5))
    train = hvd.DistributedOptimizer(optimizer, grace=grc).minimize(loss, step)

    test_batch = {images: test_images, labels: test_labels}
    accuracy = tf.reduce_mean(tf.cast(tf.equal(tf.argmax(logits, 1), labels), tf.float32))
    final = tf.train.FinalOpsHook([step, accuracy, tf.trainable_variables()], test_batch)
    hooks = [
        hvd.RankCheckpointHook(args.model_dir, args.checkpoint_every, last_step=args.steps),
        hvd.BroadcastGlobalVariablesHook(0),
        final,
    ]
    config = tf.ConfigProto()
    config.gpu_options.visible_device_list = gpu_for_rank() or ""
    with tf.train.MonitoredTrainingSession(hooks=hooks, config=config) as session:
        while not session.should_stop():
            number = session.run(step)
            _, loss_value = session.run([train, loss])
            if hvd.rank() == 0 and number % 100 == 0:
                print(f"step {number}  loss {loss_value:.4f}")

    last_step, test_accuracy, weights = final.final_ops_values
    digest = hashlib.sha256(b"".join(value.tobytes() for value in weights)).hexdigest()
    print(
        f"rank {hvd.rank()}  step {last_step}  test accuracy {test_accuracy:.4f}  weights {digest}"
    )


if __name__ == "__main__":
    main()
