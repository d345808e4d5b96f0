"""The CPU time that a photograph costs, from its file to a float32 batch, beside `tf.data`'s."""

import sys
from pathlib import Path
from typing import Callable

import numpy as np
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from benchmarks.harness import print_table
from benchmarks.tf_data_baseline import photo_batches
from gradwire.pipelines import Pipeline
from gradwire.pipelines.io.image_files import JPEG_SUFFIXES, list_files
from gradwire.runtime import threads_per_rank
from gradwire.runtime.thread_times import horovod_thread, working_seconds

SIZE, BATCH_SIZE = 224, 32
_TURNS, _BATCHES, _WARM_UP_BATCHES = 7, 15, 4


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


def main(folder: Path) -> None:
    hvd.init()
    horovod_thread()
    turns = [
        [_milliseconds(by, folder) for by in (_by_tf_data, _by_gradwire)] for _ in range(_TURNS)
    ]
    theirs, ours = np.transpose(turns)
    # The ratio is taken within a turn, since the machine's speed drifts between turns.
    cells = [f"{np.median(figures):.2f}" for figures in (theirs, ours, ours / theirs)]
    print_table("CPU ms a photograph", ["tf.data", "local", "ratio"], [cells])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
