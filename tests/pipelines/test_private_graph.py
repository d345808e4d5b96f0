import gc
import sys

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.pipelines.private_graph import as_function, private_session


def test_a_function_that_outlives_tensorflows_modules_goes_quietly(monkeypatch, capsys):
    with tf.Graph().as_default() as graph:
        number = tf.placeholder(tf.int64, [])
        double = as_function(private_session(graph), [number], [2 * number])
    assert double(np.array(4, np.int64)) == [8]
    session = double._session
    with monkeypatch.context() as exiting:
        exiting.setattr(sys.modules[tf.Session.__module__], "tf_session", None)
        del double
        gc.collect()
    session.close()
    assert "Exception ignored" not in capsys.readouterr().err
