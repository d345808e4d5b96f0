"""The configuration of the sessions that the loop makes."""

import tensorflow.compat.v1 as tf

from gradwire.runtime import gpu_for_rank, threads_per_rank


def session_config() -> tf.ConfigProto:
    """This rank's share of the cores, and its own GPU if the host has any."""
    config = tf.ConfigProto(intra_op_parallelism_threads=threads_per_rank())
    config.allow_soft_placement = True
    gpu = gpu_for_rank()
    if gpu is not None:
        config.gpu_options.visible_device_list = gpu
        config.gpu_options.allow_growth = True
    return config
