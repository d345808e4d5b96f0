"""The private names of the stack do what gradwire takes them to."""

import tensorflow.compat.v1 as tf

from gradwire import compat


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
