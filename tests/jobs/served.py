"""Runs an export in a process that has imported nothing but TensorFlow."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

SERVE = """
import sys
import numpy as np
import tensorflow.compat.v1 as tf

folder, name, file = sys.argv[1:]
with tf.Session() as session:
    signature = tf.saved_model.load(session, ["serve"], folder).signature_def[name]
    given = dict(np.load(file))
    feeds = {tensor.name: given.pop(key) for key, tensor in signature.inputs.items()}
    found = session.run({key: tensor.name for key, tensor in signature.outputs.items()}, feeds)
assert not given and not any("gradwire" in module or "horovod" in module for module in sys.modules)
np.savez(file, **{key: np.array(value.tolist()) for key, value in found.items()})
"""


def served(folder, signature="serving_default", **inputs):
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "arrays.npz"
        np.savez(file, **inputs)
        command = [sys.executable, "-I", "-c", SERVE, str(folder), signature, str(file)]
        job = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert job.returncode == 0, job.stderr
        return dict(np.load(file))
