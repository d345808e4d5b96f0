"""Inception's training preprocessing as a tuned `tf.data` pipeline, to measure ours against."""

from typing import Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.pipelines.classification.decoding import LUMA

# Eight pixels make a row of the product, since three columns would leave the vector units idle.
_ROW = 24


def photo_batches(
    paths: Sequence[str], labels: Sequence[int], size: int, batch_size: int, threads: int
) -> tf.data.Dataset:
    """Endless (images, labels) batches from JPEG files. The images are float32 from -1 to 1.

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
