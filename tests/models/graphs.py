"""Runs small graphs for tests."""

import tensorflow.compat.v1 as tf


def quick_config():
    """Graph optimisation takes far longer than the tiny inputs do."""
    config = tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    return config


def started_session():
    session = tf.Session(config=quick_config())
    session.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
    return session


def evaluate(build, seed=1):
    """The values of what `build` returns in a new graph."""
    with tf.Graph().as_default():
        tf.set_random_seed(seed)
        fetches = build()
        with started_session() as session:
            return session.run(fetches)
