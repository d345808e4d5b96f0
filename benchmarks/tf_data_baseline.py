"""Inception's training preprocessing as a tuned `tf.data` pipeline, to measure ours against."""

from typing import Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf


def photo_batches(
    paths: Sequence[str], labels: Sequence[int], size: int, batch_size: int, threads: int
) -> tf.data.Dataset:
    """Endless (images, labels) batches from JPEG files. The images are float32 from -1 to 1.

    Only the crop is decoded, the map is fused with the batching, each op stays on its thread, and
    the last steps work on a whole batch.
    """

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
        # The pixels stay between 0 and 255 until the end, which saves a pass over them.
        image = tf.image.random_saturation(image + tf.random.uniform([], -32.0, 32.0), 0.5, 1.5)
        return image, label

    def normalize(images: tf.Tensor, labels: tf.Tensor) -> Tuple[tf.Tensor, tf.Tensor]:
        return tf.clip_by_value(images * (2 / 255) - 1, -1.0, 1.0), labels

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
        .map(normalize)
        .prefetch(2)
        .with_options(options)
    )
