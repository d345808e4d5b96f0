"""The quality benchmark's inputs, network and verdicts."""

import gzip
import runpy

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from gradwire.benchmarks import mnist_quality
from gradwire.errors import DataError
from gradwire.pipelines.io.mnist import Digits, read_digits
from tests.graph_helpers import assert_same_on_all_ranks
from tests.ranks import CHECKOUT, run_cli

LABELS = np.arange(20, dtype=np.uint8) % 10
# Digit d is a bright bar on row 2d + 4.
IMAGES = np.repeat(255 * np.eye(28, dtype=np.uint8)[2 * LABELS + 4, :, None], 28, axis=2)


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def write_split(folder, images, labels):
    (folder / "train-images-idx3-ubyte.gz").write_bytes(images)
    (folder / "train-labels.idx1-ubyte").write_bytes(labels)


def test_files_are_read_gzipped_or_not(tmp_path):
    write_split(tmp_path, gzip.compress(idx(IMAGES)), idx(LABELS))
    np.testing.assert_equal(tuple(read_digits(tmp_path, "train")), (IMAGES, LABELS))
    with pytest.raises(DataError, match="has no file t10k-images"):
        read_digits(tmp_path, "t10k")


@pytest.mark.parametrize(
    "images, labels, complaint",
    [
        (idx(IMAGES)[:-1], idx(LABELS), "images.* not a whole idx file"),
        (gzip.compress(idx(IMAGES))[:-9], idx(LABELS), "images.* not a whole idx file"),
        (idx(IMAGES), b"<html>", "labels.* not a whole idx file"),
        (idx(IMAGES[:, 1:]), idx(LABELS), "not some 28x28 images"),
        (idx(IMAGES), idx(LABELS[1:]), "one digit for each"),
        (idx(IMAGES), idx(LABELS + 1), "one digit for each"),
    ],
    ids=["short", "short gzip", "no idx", "size", "count", "label"],
)
def test_a_bad_file_is_named(tmp_path, images, labels, complaint):
    write_split(tmp_path, images, labels)
    with pytest.raises(DataError, match=complaint):
        read_digits(tmp_path, "train")


@pytest.mark.parametrize("arguments", [["quality"], ["codec", "--data", "digits"]])
def test_data_goes_with_quality(arguments):
    job = run_cli("bench", *arguments)
    assert job.returncode == 2 and "--data DIR" in job.stderr and "Traceback" not in job.stderr


def test_the_network_is_the_examples():
    example = runpy.run_path(str(CHECKOUT / "examples" / "mnist_monitored_session.py"))
    logits = []
    for network in (example["network"], mnist_quality.network):
        with tf.Graph().as_default(), tf.Session() as session:
            output, random = network(tf.constant(IMAGES)), np.random.RandomState(0)
            for variable in tf.global_variables():
                variable.load(random.normal(size=variable.shape), session)
            logits.append(session.run(output))
    np.testing.assert_array_equal(*logits)


@pytest.mark.ranks(2)
def test_training_learns_and_counts_its_bytes():
    digits = Digits(IMAGES, LABELS)
    outcome = mnist_quality.train("fp16", digits, digits, steps=40)
    assert outcome.accuracy > 80 and outcome.payload_bytes == 2 * 80_202
    assert_same_on_all_ranks([outcome.accuracy])


def test_a_gap_beyond_the_limit_is_reported(capsys):
    accuracies = {"none": 98.62, "near": 97.12, "far": 97.11}
    outcomes = {name: mnist_quality.Outcome(each, 1, 1, 1, 1) for name, each in accuracies.items()}
    mnist_quality.report(outcomes, ranks=2)
    *rows, verdict = [line.split() for line in capsys.readouterr().out.splitlines() if line][2:]
    assert [row[-1] for row in rows] == ["met", "met", "MISSED"] and verdict[0] == "MISSED"
