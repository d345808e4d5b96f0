"""Parts written in plain TensorFlow ops, the way that users write them for GRACE."""

import horovod.tensorflow as horovod
import tensorflow.compat.v1 as tf

from gradwire.compression import Communicator, Compressor, Memory


class PlainTopK(Compressor):
    def __init__(self, ratio):
        super().__init__()
        self.ratio = ratio

    def compress(self, tensor, name):
        flat = tf.reshape(tensor, [-1])
        indices = tf.math.top_k(tf.abs(flat), max(1, int(self.ratio * flat.shape[0].value))).indices
        return [tf.gather(flat, indices), indices], tensor.shape

    def decompress(self, tensors, ctx):
        values, indices = tensors
        return tf.reshape(tf.scatter_nd(indices[:, None], values, [ctx.num_elements()]), ctx)


class PlainThreshold(Compressor):
    """Its payloads differ in length, may be empty, and outnumber the ranks."""

    def __init__(self, threshold, tensors_size_are_same=False):
        super().__init__(tensors_size_are_same=tensors_size_are_same)
        self.threshold = threshold

    def compress(self, tensor, name):
        places = tf.where(tf.abs(tensor) > self.threshold)
        values = tf.gather_nd(tensor, places)
        return [tf.abs(values), values < 0, places, tf.constant(1.0)], tensor.shape

    def decompress(self, tensors, ctx):
        magnitudes, negative, places, one = tensors
        return one * tf.scatter_nd(places, tf.where(negative, -magnitudes, magnitudes), ctx)


class VariableMemory(Memory):
    """Makes a global variable for each trainable one, so it must be built after the model."""

    def __init__(self):
        self.residuals = {
            variable.name: tf.Variable(tf.zeros(variable.shape), trainable=False, name="residual")
            for variable in tf.trainable_variables()
        }

    def compensate(self, tensor, name):
        return self.residuals[name] + tensor

    def update(self, tensor, name, compressor, tensor_compressed, ctx):
        return [self.residuals[name].assign(tensor - compressor.decompress(tensor_compressed, ctx))]


class LazyMemory(Memory):
    """Makes resource variables on first use, and changes them already in `compensate`."""

    def __init__(self):
        self.sums = {}

    def compensate(self, tensor, name):
        self.sums[name] = tf.Variable(tf.zeros_like(tensor), name="sum", use_resource=True)
        return tf.identity(self.sums[name].assign_add(tensor))

    def update(self, tensor, name, compressor, tensor_compressed, ctx):
        return [self.sums[name].assign_sub(compressor.decompress(tensor_compressed, ctx))]


class DecodeThenAverage(Communicator):
    """Calls Horovod by itself."""

    def send_receive(self, tensors, ctx):
        return horovod.allreduce(self.compressor.decompress(tensors, ctx))
