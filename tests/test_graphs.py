import tensorflow.compat.v1 as tf

from gradwire.graphs import load_all


def test_variables_are_loaded_together_unless_they_share_their_initial_value():
    class Counting(tf.Session):
        runs = 0

        def run(self, *args):
            self.runs += 1
            return super().run(*args)

    with tf.Graph().as_default(), Counting() as session:
        shared = tf.zeros([])
        variables = [tf.Variable(shared), tf.Variable(shared, use_resource=True)]
        variables += [tf.Variable(0.0) for _ in range(5)]
        load_all(session, zip(variables, range(7)))
        assert session.runs == 2 and session.run(variables) == list(range(7))
