"""A compressor in plain TensorFlow ops: a byte for each sign, and a scale for each block.

python run.py compare --compressors none,examples/block_sign.py:BlockSign --set block=128
"""

import tensorflow.compat.v1 as tf

from gradwire.compression import Compressor


class BlockSign(Compressor):
    usual_memory = "residual"

    def __init__(self, block=256):
        super().__init__()
        self.block = block

    def compress(self, tensor, name):
        flat = tf.reshape(tensor, [-1])
        blocks = tf.reshape(tf.pad(flat, [[0, -tf.size(flat) % self.block]]), [-1, self.block])
        scales = tf.reduce_mean(tf.abs(blocks), 1, keepdims=True)
        return [tf.cast(tf.sign(blocks), tf.int8), scales], tf.shape(tensor)

    def decompress(self, tensors, shape):
        signs, scales = tensors
        flat = tf.reshape(tf.cast(signs, scales.dtype) * scales, [-1])
        return tf.reshape(flat[: tf.reduce_prod(shape)], shape)
