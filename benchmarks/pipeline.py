"""The CPU time that a photograph costs, from its file to a float32 batch, beside `tf.data`'s."""

from pathlib import Path
from typing import Callable, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from benchmarks.harness import print_table
from gradwire.pipelines import Pipeline
from gradwire.pipelines.classification.decoding import LUMA
from gradwire.pipelines.io.image_files import JPEG_SUFFIXES, list_files
from gradwire.runtime import threads_per_rank
from gradwire.runtime.thread_times import horovod_thread, working_seconds

# Eight pixels make a row of the product, since three columns would leave the vector units idle.
_ROW = 24
SIZE, BATCH_SIZE = 224, 32
_TURNS, _BATCHES, _WARM_UP_BATCHES = 7, 15, 4


def photo_batches(
    paths: Sequence[str], labels: Sequence[int], size: int, batch_size: int, threads: int
) -> tf.data.Dataset:
    """Inception's training batches from JPEG files, by a tuned `tf.data` pipeline, from -1 to 1.

    Only the crop is decoded, the map is fused with the batching, and each op stays on its thread.
    Saturation, brightness and scaling are one matrix product, which is faster than TensorFlow's
    colour ops, and is what gradwire computes. `size` is a multiple of 4.
    """
    to_grey = np.kron(np.eye(_ROW // 3), np.outer(LUMA, np.ones(3))).astype(np.float32)
    to_chroma = np.eye(_ROW, dtype=np.float32) - to_grey

    def load(path: tf.Tensor, label: tf.Tensor) -> Tuple[tf.Tensor, tf.Tensor]:
        content = tf.read_file(path)
        corner, extent, _ = tf.image.sample_distorted_bounding_box(
            tf.image.extract_jpeg_shape(content),
            tf.zeros([1, 0, 4]),
            min_object_covered=0.1,
            aspect_ratio_range=(3 / 4, 4 / 3),
            area_range=(0.1, 1.0),
            max_attempts=100,
            use_image_if_no_bounding_boxes=True,
        )
        crop = tf.image.decode_and_crop_jpeg(content, tf.concat([corner[:2], extent[:2]], 0), 3)
        image = tf.image.resize_bilinear(crop[None], [size, size], half_pixel_centers=True)[0]
        image = tf.image.random_flip_left_right(image)
        mix = (to_grey + tf.random.uniform([], 0.5, 1.5) * to_chroma) * (2 / 255)
        offset = tf.fill([_ROW], tf.random.uniform([], -0.25, 0.25) - 1)
        image = tf.nn.bias_add(tf.matmul(tf.reshape(image, [-1, _ROW]), mix), offset)
        return tf.reshape(tf.clip_by_value(image, -1.0, 1.0), [size, size, 3]), label

    options = tf.data.Options()
    options.experimental_deterministic = False
    options.experimental_optimization.map_and_batch_fusion = True
    options.experimental_threading.private_threadpool_size = threads
    options.experimental_threading.max_intra_op_parallelism = 1
    return (
        tf.data.Dataset.from_tensor_slices((list(map(str, paths)), np.asarray(labels, np.int64)))
        .shuffle(len(paths))
        .repeat()
        .map(load, num_parallel_calls=threads)
        .batch(batch_size, drop_remainder=True)
        .prefetch(2)
        .with_options(options)
    )


def _by_tf_data(folder: Path) -> tf.Tensor:
    training = folder / "train" if (folder / "train").is_dir() else folder
    paths = [str(one) for one in list_files(training).images if one.suffix.lower() in JPEG_SUFFIXES]
    batches = photo_batches(paths, [0] * len(paths), SIZE, BATCH_SIZE, threads_per_rank())
    return tf.data.make_one_shot_iterator(batches).get_next()[0]


def _by_gradwire(folder: Path) -> tf.Tensor:
    options = {"preprocessing_name": "inception", "image_size": SIZE, "batch_size": BATCH_SIZE}
    return Pipeline(dataset_dir=folder, **options).get_batch()[0]


def _milliseconds(load: Callable[[Path], tf.Tensor], folder: Path) -> float:
    """For one image, on all threads but Horovod's, which spins."""
    with tf.Graph().as_default():
        pixel = load(folder)[0, 0, 0, 0]  # So the whole batch is computed, and none copied out.
        with tf.train.SingularMonitoredSession() as session:
            take = session.raw_session().make_callable(pixel)
            for _ in range(_WARM_UP_BATCHES):
                take()
            started = working_seconds()
            for _ in range(_BATCHES):
                take()
            return 1000 * (working_seconds() - started) / (_BATCHES * BATCH_SIZE)


def main(data: str) -> None:
    hvd.init()
    horovod_thread()
    turns = [
        [_milliseconds(by, Path(data)) for by in (_by_tf_data, _by_gradwire)] for _ in range(_TURNS)
    ]
    theirs, ours = np.transpose(turns)
    # The ratio is taken within a turn, since the machine's speed drifts between turns.
    cells = [f"{np.median(figures):.2f}" for figures in (theirs, ours, ours / theirs)]
    print_table("CPU ms a photograph", ["tf.data", "local", "ratio"], [cells])
