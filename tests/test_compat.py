"""The private names of the stack do what gradwire takes them to."""

import gc
import sys

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.graphs import private_session


def test_an_op_in_a_branch_or_a_loop_can_be_replaced_by_one_beside_it():
    inner = []

    def noted(tensor):
        with tf.device("/cpu:0"):
            inner.append(tensor + 1)
        return inner[-1] * 1

    with tf.Graph().as_default(), tf.Session() as session:
        is_taken = tf.placeholder(tf.bool, [])
        branch = tf.cond(is_taken, lambda: noted(tf.constant(1)), lambda: -1)
        loop = tf.while_loop(lambda count: count < 5, noted, [0])
        assert [compat.is_in_loop(each.op) for each in inner] == [False, True]
        for old in inner:
            with compat.beside(old.op):
                new = old * 3
            assert new.device == old.device
            compat.replace_uses(old, new)
        outside = tf.constant(7) + 1
        assert session.run([branch, loop, outside], {is_taken: True}) == [6, 12, 8]
        assert session.run([branch, outside], {is_taken: False}) == [-1, 8]


def test_the_op_types_of_a_graph_include_those_in_its_functions():
    with tf.Graph().as_default() as graph:
        tf.data.Dataset.range(3).map(tf.square)
    assert "Square" in set(compat.op_types(graph)) - {op.type for op in graph.get_operations()}


def test_a_function_that_outlives_tensorflows_modules_goes_quietly(monkeypatch, capsys):
    with tf.Graph().as_default() as graph:
        number = tf.placeholder(tf.int64, [])
        double = compat.as_function(private_session(graph), [number], [2 * number])
    assert double(np.array(4, np.int64)) == [8]
    session = double._session
    with monkeypatch.context() as exiting:
        exiting.setattr(sys.modules[tf.Session.__module__], "tf_session", None)
        del double
        gc.collect()
    session.close()
    assert "Exception ignored" not in capsys.readouterr().err
