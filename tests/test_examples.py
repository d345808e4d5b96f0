"""The examples, and every Python block in the documentation."""

import gzip
import re
import struct

import numpy as np
import pytest

from tests.processes import wait_until
from tests.ranks import CHECKOUT, finish, launch, start_cli

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
BLOCKS = {
    f"{page.name}-{number}": block
    for page in PAGES
    for number, block in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}

# One launch runs them all, each in a graph, a namespace and a folder of its own.
RUN_BLOCKS = """
import os, runpy, sys
import tensorflow.compat.v1 as tf

for path in sys.argv[1:]:
    os.chdir(os.path.dirname(path))
    with tf.Graph().as_default():
        runpy.run_path(path, run_name="__main__")
    print("ran", path)
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_documentation_runs(ranks, tmp_path):
    paths = []
    for name, block in BLOCKS.items():
        if ("hvd.init()" in block) == (ranks == 2):
            (tmp_path / name).mkdir()
            paths.append(tmp_path / name / "example.py")
            paths[-1].write_text(block)
    (tmp_path / "run_blocks.py").write_text(RUN_BLOCKS)
    job = launch(tmp_path / "run_blocks.py", ranks, *paths)
    assert job.returncode == 0 and "Warning" not in job.stderr, job.stderr
    assert job.stdout.count("ran /") == ranks * len(paths) > 0


def write_generated_digits(folder):
    """Noise with a bright row whose height is the label, in MNIST's files."""
    random = np.random.RandomState(0)
    for split, count in (("train", 1280), ("t10k", 200)):
        labels = random.randint(0, 10, count).astype(np.uint8)
        images = random.randint(0, 100, (count, 28, 28)).astype(np.uint8)
        images[np.arange(count), 4 + 2 * labels] = 255
        for kind, array in (("images", images), ("labels", labels)):
            header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
            path = folder / f"{split}-{kind}-idx{array.ndim}-ubyte.gz"
            path.write_bytes(gzip.compress(header + array.tobytes(), 1))


def test_the_mnist_example_learns_and_resumes_exactly_after_a_kill(tmp_path):
    write_generated_digits(tmp_path)

    def start(folder):
        script = CHECKOUT / "examples" / "mnist_monitored_session.py"
        flags = ("--data", tmp_path, "--steps", 120, "--checkpoint-every", 10)
        return start_cli("launch", script, *flags, "--model-dir", tmp_path / folder)

    def outcomes(job):
        assert job.returncode == 0, job.stderr
        return re.findall(r"step 120  test accuracy (\S+)  weights (\w+)", job.stdout)

    calm = outcomes(finish(start("calm")))
    assert len(calm) == 2 and calm[0] == calm[1] and float(calm[0][0]) > 0.95

    victim = start("killed")
    wait_until(lambda: list((tmp_path / "killed").glob("model.ckpt-20.*")), 120)
    victim.kill()
    assert "test accuracy" not in finish(victim).stdout
    resumed = finish(start("killed"))
    assert outcomes(resumed) == calm and "step 0 " not in resumed.stdout
