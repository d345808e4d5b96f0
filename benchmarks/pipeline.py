"""The CPU time that a photograph costs, from its file to a float32 batch, beside `tf.data`'s."""

import functools
import shutil
import tempfile
from pathlib import Path
from typing import Callable, Dict, List, Sequence, Tuple

import numpy as np
import psutil
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from benchmarks.harness import print_table
from gradwire.pipelines import Pipeline
from gradwire.pipelines.classification.decoding import LUMA
from gradwire.pipelines.classification.preprocessing import ImageSource
from gradwire.pipelines.factory import open_source
from gradwire.pipelines.io.image_files import JPEG_SUFFIXES, list_files
from gradwire.runtime import threads_per_rank
from gradwire.runtime.environment import release_freed_memory
from gradwire.runtime.thread_times import horovod_thread, working_seconds

# Eight pixels make a row of the product, since three columns would leave the vector units idle.
_ROW = 24
SIZE, BATCH_SIZE = 224, 32
_TURNS, _BATCHES, _QUEUED_BATCHES = 5, 25, 4


def photo_batches(
    paths: Sequence[str], size: int, batch_size: int, threads: int, is_cached: bool = False
) -> tf.data.Dataset:
    """Inception's training batches from JPEG files, by a tuned `tf.data` pipeline, from -1 to 1.

    Only the crop is decoded, unless the pixels are cached. The map is fused with the batching,
    and each op stays on its thread.
    Saturation, brightness and scaling are one matrix product, which is faster than TensorFlow's
    colour ops, and is what gradwire computes. `size` is a multiple of 4.
    """
    to_grey = np.kron(np.eye(_ROW // 3), np.outer(LUMA, np.ones(3))).astype(np.float32)
    to_chroma = np.eye(_ROW, dtype=np.float32) - to_grey

    def load(source: tf.Tensor) -> tf.Tensor:
        content = source if is_cached else tf.read_file(source)
        corner, extent, _ = tf.image.sample_distorted_bounding_box(
            tf.shape(content) if is_cached else tf.image.extract_jpeg_shape(content),
            tf.zeros([1, 0, 4]),
            min_object_covered=0.1,
            aspect_ratio_range=(3 / 4, 4 / 3),
            area_range=(0.1, 1.0),
            max_attempts=100,
            use_image_if_no_bounding_boxes=True,
        )
        if is_cached:
            crop = tf.slice(content, corner, extent)
        else:
            crop = tf.image.decode_and_crop_jpeg(content, tf.concat([corner[:2], extent[:2]], 0), 3)
        image = tf.image.resize_bilinear(crop[None], [size, size], half_pixel_centers=True)[0]
        image = tf.image.random_flip_left_right(image)
        mix = (to_grey + tf.random.uniform([], 0.5, 1.5) * to_chroma) * (2 / 255)
        offset = tf.fill([_ROW], tf.random.uniform([], -0.25, 0.25) - 1)
        image = tf.nn.bias_add(tf.matmul(tf.reshape(image, [-1, _ROW]), mix), offset)
        return tf.reshape(tf.clip_by_value(image, -1.0, 1.0), [size, size, 3])

    options = tf.data.Options()
    options.experimental_deterministic = False
    options.experimental_optimization.map_and_batch_fusion = True
    options.experimental_threading.private_threadpool_size = threads
    options.experimental_threading.max_intra_op_parallelism = 1
    sources = tf.data.Dataset.from_tensor_slices(list(map(str, paths)))
    if is_cached:
        sources = sources.map(lambda path: tf.io.decode_jpeg(tf.read_file(path), 3)).cache()
    return (
        sources.shuffle(len(paths))
        .repeat()
        .map(load, num_parallel_calls=threads)
        .batch(batch_size, drop_remainder=True)
        .prefetch(2)
        .with_options(options)
    )


def _photographs(folder: Path) -> List[Path]:
    training = folder / "train" if (folder / "train").is_dir() else folder
    return [one for one in list_files(training).images if one.suffix.lower() in JPEG_SUFFIXES]


def _by_tf_data(folder: Path, is_cached: bool) -> tf.Tensor:
    paths = list(map(str, _photographs(folder)))
    batches = photo_batches(paths, SIZE, BATCH_SIZE, threads_per_rank(), is_cached)
    return tf.data.make_one_shot_iterator(batches).get_next()


class _Uncached(ImageSource):
    def load(self, index: int, seed: int) -> Dict[str, np.ndarray]:
        return {
            "image": self.preprocessing.apply(self.images.read(index), seed),
            "label": np.int64(0),
        }


def _by_gradwire(folder: Path, is_cached: bool) -> tf.Tensor:
    source = open_source(folder, preprocessing="inception", image_size=SIZE).source
    assert isinstance(source, ImageSource)
    source = source if is_cached else _Uncached(source.images, source.preprocessing)
    return Pipeline(dataset=source, batch_size=BATCH_SIZE).get_batch()[0]


def _measure(load: Callable[[Path], tf.Tensor], folder: Path) -> Tuple[float, float]:
    """From the second epoch: an image's CPU ms, without Horovod's thread, and the process's MB."""
    release_freed_memory()
    with tf.Graph().as_default():
        pixel = load(folder)[0, 0, 0, 0]  # So the whole batch is computed, and none copied out.
        with tf.train.SingularMonitoredSession() as session:
            take = session.raw_session().make_callable(pixel)
            for _ in range(len(_photographs(folder)) // BATCH_SIZE + _QUEUED_BATCHES):
                take()
            started = working_seconds()
            for _ in range(_BATCHES):
                take()
            milliseconds = 1000 * (working_seconds() - started) / (_BATCHES * BATCH_SIZE)
            return milliseconds, psutil.Process().memory_info().rss / 1e6


def _tenfold(folder: Path, into: Path) -> Path:
    for copy in range(10):
        (into / str(copy)).mkdir()
        for path in _photographs(folder):
            shutil.copy(path, into / str(copy))
    return into


def main(data: str) -> None:
    hvd.init()
    horovod_thread()
    contenders = {
        name + ", cached" * is_cached: functools.partial(by, is_cached=is_cached)
        for name, by in (("tf.data", _by_tf_data), ("gradwire", _by_gradwire))
        for is_cached in (False, True)
    }
    with tempfile.TemporaryDirectory() as scratch:
        for folder in (Path(data), _tenfold(Path(data), Path(scratch))):
            turns = np.array(
                [[_measure(by, folder) for by in contenders.values()] for _ in range(_TURNS)]
            )
            # A ratio is taken within a turn, since the machine's speed drifts between turns.
            columns = np.median([turns[..., 0], turns[..., 0] / turns[:, :1, 0], turns[..., 1]], 1)
            rows = [
                [name, f"{ms:.2f}", f"{ratio:.2f}x", f"{mb:.0f}"]
                for name, ms, ratio, mb in zip(contenders, *columns)
            ]
            print_table(
                f"{len(_photographs(folder))} photographs", ["", "CPU ms", "Ratio", "MB"], rows
            )
