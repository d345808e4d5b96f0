"""However the ranks' `input_fn`s come to differ, each example is used once."""

import csv

import pytest

from tests.cli.jobs import result_in
from tests.jobs.commands import run
from tests.jobs.plain_models import write_model
from tests.jobs.test_fine_tuning import saved_in

pytestmark = pytest.mark.unoptimized

HEAD = """
import os, time, types
import horovod.tensorflow as hvd
import numpy as np

Dataset, fresh = tf.data.Dataset, np.random.RandomState
interleave = tf.data.experimental.parallel_interleave

def slowly(number):
    def wait(number):
        time.sleep(os.urandom(1)[0] / 1e5)
        return number
    return tf.reshape(tf.py_func(wait, [number], tf.int64), [])

def files(each=lambda number: number):
    return lambda file: Dataset.range(6 * file, 6 * file + 6).map(each)

def pure_shard(number):
    own = lambda number: number * hvd.size() + hvd.rank()
    return tf.reshape(tf.py_func(own, [number], tf.int64, stateful=False), [])

def generated(numbers):
    return Dataset.from_generator(numbers, tf.int64, [])

def noisy(numbers):
    random = fresh(hvd.rank())
    noise = lambda: tf.reshape(tf.py_func(random.rand, [], tf.float64), [])
    return numbers.map(lambda number: tf.cast(number, tf.float64) + noise() / 2)

def racing(numbers):
    options = tf.data.Options()
    options.experimental_deterministic = False
    return numbers.map(slowly, 4).with_options(options)
"""
# Each gives the numbers from 0 to 23.
INPUTS = {
    "sloppy": ("Dataset.range(4).apply(interleave(files(slowly), 4, sloppy=True))"),
    "not_deterministic": "racing(Dataset.range(24))",
    "seeded_by_rank": "Dataset.range(24).shuffle(24, seed=hvd.rank())",
    "listed_in_any_order": (
        "Dataset.from_tensor_slices(np.roll(range(4), RANK)).flat_map(files())"
    ),
    "unseeded_generator": "generated(lambda: fresh().permutation(24))",
    "same_generator": "generated(lambda: np.random.permutation(24))",
    "shard": "Dataset.range(24).shard(hvd.size(), hvd.rank())",
    "shard_and_take": ("Dataset.range(99).shard(hvd.size(), hvd.rank()).take(24 // hvd.size())"),
    "shard_with_noise": "noisy(Dataset.range(24).shard(hvd.size(), hvd.rank()))",
    "permuted_by_rank": (
        "Dataset.from_tensor_slices(fresh(hvd.size() + hvd.rank()).permutation(24))"
    ),
    "slice": "Dataset.from_tensor_slices(np.arange(24)[RANK::2])",
    "filter": "Dataset.range(24).filter(lambda n: tf.equal(n % 2, RANK))",
    "mask": (
        "Dataset.from_tensor_slices((np.arange(24), np.arange(24) % hvd.size() == hvd.rank()))"
        ".filter(lambda n, is_mine: is_mine).map(lambda n, _: n)"
    ),
    "sharded_by_a_pure_function": "Dataset.range(24 // hvd.size()).map(pure_shard)",
    "sharded_generator": "generated(lambda: range(hvd.rank(), 24, hvd.size()))",
    "generator_with_constants": "generated(lambda: range(MY_RANK, 24, 2))",
    "generator_with_flags": "generated(lambda: range(MY_FLAGS.rank, 24, 2))",
}
# Prediction reads its batches as evaluation does, so one input of each kind is enough.
PREDICTED = ("sloppy", "unseeded_generator", "shard", "slice", "sharded_generator")
# The gradient counts how often training has met each number, and so does the metric.
COUNTING = [
    ("initializer=0.0", "initializer=[0.0] * 24"),
    ('weight * features["x"]', 'features["x"]'),
    ("-weight + 0 * tf.reduce_sum(labels)", "-2 * tf.reduce_sum(weight * counts(labels))"),
    ("tf.metrics.mean(-abs(weight - 3))", "tf.metrics.mean(0.0)"),
    ("tf.metrics.mean(labels)", "totals(counts(labels))"),
]
TAIL = """
RANK = np.int64(os.environ.get("OMPI_COMM_WORLD_RANK", 0))

def counts(numbers):
    return tf.reduce_sum(tf.one_hot(tf.cast(numbers, tf.int32), 24), 0)

def totals(values):
    total = tf.Variable(tf.zeros([24]), False, [tf.GraphKeys.LOCAL_VARIABLES])
    return total.value(), total.assign_add(values)
"""


def write_input(folder, name, *changes):
    source = ('tf.data.Dataset.range(params["count"])', INPUTS[name])
    constants = ["MY_RANK = int(RANK)", "MY_FLAGS = types.SimpleNamespace(rank=int(RANK))"]
    constant = "".join(line for line in constants if line.split()[0] in source[1])
    return write_model(folder, source, *COUNTING, *changes, more=HEAD + TAIL + constant)


def evaluated(folder):
    return [result_in(folder)["metrics"][f"x[{number}]"] for number in range(24)]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", INPUTS)
def test_training_evaluation_and_prediction_use_each_example_once(name, shared_dir):
    flags, job = write_input(shared_dir, name), shared_dir / "job"
    said = run(*flags, "--steps", 100)
    assert "data ended at step 6 " in said
    assert saved_in(job)["weight"] == pytest.approx([1] * 24)
    assert evaluated(job) == [1] * 24
    if name not in PREDICTED:
        return
    run("predict", *flags)
    with (job / "predictions/predictions.csv").open() as table:
        numbers = [int(float(row["y"])) for row in csv.DictReader(table)]
    assert (numbers if name == "shard" else sorted(numbers)) == list(range(24))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["same_generator", "sharded_generator"])
def test_a_resumed_job_goes_on_in_the_data_and_one_rank_can_score_all_of_it(name, shared_dir):
    no_sum = ("total.assign_add(values)", "total.assign(total + values)")
    stop = "training_chief_hooks=[tf.train.StopAtStepHook(num_steps=3)]"
    flags = write_input(shared_dir, name, no_sum, ("=train_op)", f"=train_op, {stop})"))
    assert "stopped the job at step 3" in run(*flags, "--steps", 100)
    run(*flags)
    assert saved_in(shared_dir / "job")["weight"] == pytest.approx([1] * 24)
    assert evaluated(shared_dir / "job") == [1] * 24


TENSORS = {
    "an iterator's": """
    numbers = Dataset.range(24).batch(2).make_one_shot_iterator().get_next()
    table = tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer(np.arange(24), np.arange(24, dtype="f")), -1
    )
    sparse = tf.strings.split(tf.as_string(numbers))
    return {"x": table.lookup(numbers), "words": sparse}, table.lookup(numbers)
""",
    "a queue's": """
    numbers = np.arange(24, dtype="f")
    return tf.estimator.inputs.numpy_input_fn({"x": numbers}, numbers, 2, shuffle=True)()
""",
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", TENSORS)
def test_an_input_fn_may_return_tensors(name, shared_dir):
    own = f"def input_fn(mode, params):{TENSORS[name]}\ndef unused(mode, params):"
    flags = write_input(shared_dir, "shard", ("def input_fn(mode, params):", own))
    said = run(*flags, "--steps", 100)
    assert "data ended at step 6 " in said and ("is not exact" in said) == (name == "a queue's")
    assert saved_in(shared_dir / "job")["weight"] == pytest.approx([1] * 24)
    assert evaluated(shared_dir / "job") == [1] * 24


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "name", ["shard", "sharded_by_a_pure_function", "sharded_generator", "generator_with_constants"]
)
def test_a_preprocessor_takes_no_shard_of_its_own(name, shared_dir):
    run(*write_input(shared_dir, name), "--steps", 100, "--preprocessors", 1)
    assert saved_in(shared_dir / "job")["weight"] == pytest.approx([1] * 24)
    assert evaluated(shared_dir / "job") == [1] * 24


@pytest.mark.ranks(1)
def test_a_job_says_when_its_resume_is_not_exact(shared_dir):
    flags = write_input(shared_dir, "unseeded_generator")
    assert "not exact" not in run(*flags, "--steps", 1)
    assert "starts with other data than in the job's last run" in run(*flags, "--steps", 2)
