"""A data set gives the batches that TensorFlow would, whoever makes them, and makes each once."""

import contextlib
import random

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from mpi4py import MPI

import gradwire.tensorflow as hvd
from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value
from gradwire.errors import DataError, GradwireWarning, UsageError
from gradwire.pipelines import Pipeline, next_batch
from gradwire.pipelines.datasets import stages
from gradwire.pipelines.datasets.input import DatasetInput, Hints
from gradwire.pipelines.layout import Split
from gradwire.pipelines.transport import distributor
from gradwire.pipelines.transport.stream import Route
from tests.pipelines.jobs import end_job
from tests.shortcuts import whole_stacks

pytestmark = [pytest.mark.unoptimized, pytest.mark.filterwarnings("ignore:Seed . from outer")]

Dataset, tools = tf.data.Dataset, tf.data.experimental
plain = tf.autograph.experimental.do_not_convert
MADE = []


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(stages, "_CHUNK", 5)
    MADE.clear()


@plain
def made(number, stateful=False):
    def note(value):
        MADE.append(int(value))
        return value

    return tf.reshape(tf.py_func(note, [number], tf.int64, stateful), [])


@plain
def words(number):
    return tf.range(number % 7 + 1) + number


@plain
def of_all_kinds(number):
    text = tf.strings.reduce_join(tf.as_string(words(number)), separator=" ")
    sparse = tf.SparseTensor(tf.range(number % 3)[:, None], tf.range(number % 3), [3])
    return {"text": text + "\0", "sparse": sparse, "half": tf.cast(number, tf.half)}, number > 9


@plain
def failing(number):
    with tf.control_dependencies([tf.assert_none_equal(number % 10, np.int64(7))]):
        return tf.identity(number)


def bucketed(data):
    return data.apply(tools.bucket_by_sequence_length(plain(lambda x: tf.size(x)), [3, 5], [3] * 3))


def looked_up(data):
    keys = np.arange(40)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, -keys), -1)
    return data.map(plain(lambda number: table.lookup(number)))


def parsed():
    def record(number):
        feature = tf.train.Feature(int64_list=tf.train.Int64List(value=range(number % 4)))
        features = tf.train.Features(feature={"ids": feature})
        return tf.train.Example(features=features).SerializeToString()

    records = Dataset.from_tensor_slices(list(map(record, range(40)))).batch(3)
    return records.apply(tools.parse_example_dataset({"ids": tf.VarLenFeature(tf.int64)}))


def numbers():
    return Dataset.range(40)


def is_odd(number):
    return tf.equal(number % 2, 1)


def generated():
    left = iter(range(40))  # It cannot start over.
    return Dataset.from_generator(lambda: left, tf.int64, [])


def counted():
    left = iter(np.arange(40))
    return numbers().map(plain(lambda _: made(tf.py_func(lambda: next(left), [], tf.int64))))


def with_own_generator():
    own = np.random.RandomState(0)
    return (
        numbers()
        .map(plain(lambda x: tf.py_func(lambda _: own.rand(), [x], tf.float64)), 1)
        .batch(3)
    )


def table():
    columns = {f"column {number}": np.arange(40) * number for number in range(1, 9)}
    return Dataset.from_tensor_slices({**columns, "name": list(map(str, range(40)))})


# Each has how often `made` is called in the whole job.
DATA = {
    "maps last": (80, lambda: numbers().shuffle(9, 1).repeat(2).map(made).batch(3).prefetch(1)),
    "maps first": (80, lambda: numbers().map(made, 2).shuffle(9, 1).batch(3).repeat(2)),
    "a map between": (80, lambda: numbers().shuffle(9, 1).map(made).repeat(2).batch(3)),
    "fused": (39, lambda: numbers().apply(tools.map_and_batch(made, 3, drop_remainder=True))),
    "all kinds": (40, lambda: numbers().map(made).map(of_all_kinds).batch(3)),
    "all kinds, filtered": (
        40,
        lambda: numbers().map(made).map(of_all_kinds).filter(plain(lambda _, y: y)).batch(3),
    ),
    "ragged": (
        0,
        lambda: numbers().batch(3).map(plain(lambda some: tf.ragged.range(some % 4))),
    ),
    "padded": (40, lambda: numbers().map(made).map(words).padded_batch(3, [None])),
    "buckets": (20, lambda: bucketed(numbers().filter(plain(is_odd)).map(made).map(words))),
    "buckets, repeated": (
        120,
        lambda: bucketed(numbers().shuffle(9, 1).map(made).map(words).prefetch(1)).repeat(3),
    ),
    "repeated twice": (
        160,
        lambda: (
            numbers().shuffle(40, 1).map(made).filter(plain(is_odd)).repeat(2).batch(3).repeat(2)
        ),
    ),
    "shuffled twice": (
        120,
        lambda: (
            numbers()
            .shuffle(40, 1)
            .map(made)
            .filter(plain(is_odd))
            .shuffle(5, 1)
            .batch(3)
            .repeat(3)
        ),
    ),
    "a fault past the end": (
        0,
        lambda: numbers().map(failing).filter(plain(is_odd)).take(3).batch(1),
    ),
    "a state of its own": (0, with_own_generator),
    "cached": (
        40,
        lambda: (
            numbers().map(made).cache().shuffle(9, 1).repeat(3).map(words).padded_batch(3, [None])
        ),
    ),
    "errors ignored": (
        40,
        lambda: numbers().map(made).map(failing).apply(tools.ignore_errors()).batch(3),
    ),
    "zipped": (
        40,
        lambda: (
            Dataset.zip((numbers().map(made), numbers().map(words)))
            .shuffle(9, 1)
            .padded_batch(3, ([], [None]))
        ),
    ),
    "nested maps": (
        40,
        lambda: (
            Dataset.range(4).interleave(plain(lambda x: Dataset.range(10).map(made)), 2).batch(3)
        ),
    ),
    "windows": (
        0,
        lambda: numbers().window(3).map(plain(lambda x: x.batch(3))).flat_map(plain(lambda x: x)),
    ),
    "a generator": (40, lambda: generated().map(made).batch(3)),
    "a generator, bucketed": (40, lambda: bucketed(generated().map(made).map(words))),
    "Python with a state": (40, lambda: counted().batch(3)),
    "a lookup": (0, lambda: looked_up(numbers()).batch(3)),
    "parsed": (0, parsed),
    "a table": (0, lambda: table().shuffle(9, 1).batch(3)),
    "nothing": (40, lambda: numbers().map(made).filter(plain(lambda x: x < 0)).batch(3)),
}
SPLITS = [
    {"arch": "local"},
    {"arch": "scatter", "num_pre": 1},
    {"arch": "all_shared"},
    {"arch": "multi_bcast", "num_pre": 1, "delivery": "replicate"},
    {"arch": "single_bcast", "num_pre": 2},
]


def drained(element, steps=None):
    found, parts = [], tf.nest.flatten(element, expand_composites=True)
    with tf.train.SingularMonitoredSession() as session:
        while len(found) != steps:
            found.append([np.asarray(each).tolist() for each in session.run(parts)])
    return found


def by_tensorflow(build, steps=None):
    with tf.Graph().as_default():
        iterator = tf.data.make_initializable_iterator(build())
        tf.add_to_collection(tf.GraphKeys.TABLE_INITIALIZERS, iterator.initializer)
        return drained(iterator.get_next(), steps)


@contextlib.contextmanager
def shared(build, **arguments):
    """Yields the next batch and this rank's slice of all batches; on a preprocessor, None."""
    with tf.Graph().as_default():
        pipeline = Pipeline(dataset=build(), **arguments)
        try:
            if pipeline.take_role() == "preprocessor":
                yield None, None
                return
            shards = pipeline._feed.split.shards
            yield pipeline.get_batch(), slice(hvd.rank() % shards, None, shards)
            allgather_value(Group.of_compute_ranks(), None)
        finally:
            end_job(pipeline)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", DATA)
def test_the_batches_are_tensorflows_and_each_example_is_made_once(name):
    count, build = DATA[name]
    place, world = list(DATA).index(name), MPI.COMM_WORLD
    expected = world.bcast(by_tensorflow(build) if world.rank == 0 else None)
    for split in [SPLITS[0]] * (place % 3 == 0) + [SPLITS[1 + place % 4]]:
        MADE.clear()
        with shared(build, **split) as (element, mine):
            if mine:
                assert drained(element) == expected[mine]
        assert sum(world.allgather(len(MADE))) == count


STEPS = [
    lambda data: data.shuffle(5, 1),
    lambda data: data.shuffle(7, 2, reshuffle_each_iteration=False),
    lambda data: data.repeat(2),
    lambda data: data.apply(tools.shuffle_and_repeat(4, 2, 3)),
    lambda data: data.take(17),
    lambda data: data.skip(2),
    lambda data: data.shard(2, 1),
    lambda data: data.prefetch(2),
    lambda data: data.cache(),
    lambda data: data.filter(plain(lambda x: x % 3 > 0)),
    lambda data: data.map(failing).apply(tools.ignore_errors()),
    lambda data: data.batch(2).map(plain(lambda x: x[::-1])).apply(tools.unbatch()),
    *[lambda data: data.map(plain(lambda x: 3 * x + 1))] * 2,
    lambda data: data.map(plain(lambda x: x + 2), 2),
]


@pytest.mark.parametrize("seed", range(12))
def test_any_chain_of_ops_keeps_its_batches(seed):
    steps = random.Random(seed).choices(STEPS, k=7)

    def build():
        data = Dataset.range(23)
        for step in steps:
            data = step(data)
        return data.batch(2)

    expected = by_tensorflow(build)
    with tf.Graph().as_default():
        input = DatasetInput(build(), Split(1), 0, Hints())
    input._plan(may_gather=True, is_shared=True)
    batches = input.batches(1, Route(Split(1)), 0, lambda: False)
    assert [[each.arrays[0].tolist()] for each in batches] == expected[1:]


@plain
def augmented(number):
    def draw():
        return tf.random.uniform([], 0, 10**9, tf.int64)

    corner = tf.image.sample_distorted_bounding_box([9999, 9999, 3], [[[0, 0, 1, 1]]])[0]
    in_loop = tf.map_fn(lambda _: draw(), tf.zeros([2], tf.int64))
    in_branch = tf.cond(number > 5, draw, draw)
    in_python = tf.py_func(lambda _: np.random.randint(10**9), [number], tf.int64)
    spot = tf.cast(corner[0] * 10**4 + corner[1], tf.int64)
    return tf.stack([draw(), in_loop[0], in_loop[1], in_branch, tf.reshape(in_python, []), spot])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_filtered", [False, True])
def test_augmentation_differs_between_examples_and_not_between_runs(is_filtered):
    def build():
        data = Dataset.range(12).map(augmented, 4).repeat(2)
        return (data.filter(plain(lambda x: x[0] >= 0)) if is_filtered else data).batch(2)

    def alone(seed, position=0):
        with tf.Graph().as_default():
            input = DatasetInput(build(), Split(1), seed, Hints(), threads=3)
        batches = input.batches(position, Route(Split(1)), 0, lambda: False)
        return [[each.arrays[0].tolist()] for each in batches]

    expected = alone(0)
    assert len(np.unique(expected)) == 24 * 6 and not np.intersect1d(expected, alone(1)).size
    assert alone(0, position=5) == expected[5:]
    with shared(build, num_pre=1) as (element, mine):
        assert mine is None or drained(element) == expected


@pytest.mark.parametrize("then", ["nothing", "a filter", "Python with a state"])
def test_ops_with_one_seed_draw_alike(then):
    def flipped(number):
        image = tf.reshape([number, -1], [1, 2, 1])
        return tf.image.random_flip_left_right(image, seed=1)[0, 0, 0]

    images, masks = (numbers().map(plain(flipped), 4) for _ in range(2))
    if then == "a filter":
        images = images.filter(plain(lambda x: x < 99))
    elif then != "nothing":
        images = images.map(plain(lambda x: made(x, stateful=True)))
    ((images, masks),) = drained(next_batch(Dataset.zip((images, masks)).batch(40)))
    assert images == masks and 5 < images.count(-1) < 35


def test_python_in_the_data_and_the_program_around_it_draw_apart():
    def late(number):
        return np.random.rand() + random.random() if number > 20 else 0.0

    def run(draws):
        np.random.seed(0), random.seed(0)
        with tf.Graph().as_default():
            data = Dataset.from_generator(lambda: np.random.permutation(40), tf.int64, [])
            data = data.map(plain(lambda x: tf.py_func(late, [x], tf.float64)), 2).batch(1)
            batch = next_batch(data, num_data_readers=2)
            with tf.train.SingularMonitoredSession() as session:
                pairs = [(session.run(batch)[0], np.random.rand(draws)) for _ in range(40)]
        return [pair[0] for pair in pairs], np.concatenate([pair[1] for pair in pairs])

    (data, _), (again, own) = run(0), run(5)
    assert data == again and len(set(data)) == 20
    assert (
        np.not_equal(data, 0).tolist() != (np.random.RandomState(0).permutation(40) > 20).tolist()
    )
    assert own.tolist() == np.random.RandomState(0).rand(200).tolist()


def test_a_stop_in_a_map_that_one_rank_reads_is_no_end_either():
    data = numbers().map(plain(lambda x: tf.py_func(stop, [x], tf.int64))).batch(3)
    with pytest.raises(DataError, match="StopIteration"):
        drained(next_batch(data))


def test_a_resumed_stream_makes_nothing_that_it_skips():
    with tf.Graph().as_default():
        input = DatasetInput(DATA["maps first"][1](), Split(1), 0, Hints())
    batches = [each.arrays[0].tolist() for each in input.batches(25, Route(Split(1)), 0, bool)]
    assert len(batches) == 3 and sorted(MADE) == sorted(sum(batches, []))


def stop(number):
    if number == 17:
        raise StopIteration
    return number


@pytest.mark.ranks(2)
@pytest.mark.parametrize("then", ["batch", "buckets"])
@whole_stacks
def test_a_failure_names_its_place_on_all_ranks_and_is_not_the_end(then):
    def build():
        data = numbers().map(plain(lambda x: tf.py_func(stop, [x], tf.int64, False)))
        data = data.map(plain(lambda x: tf.reshape(x, [1])))
        return data.batch(3) if then == "batch" else bucketed(data)

    place = f"test_datasets.py:{build.__code__.co_firstlineno + 1}, on the element 17: "
    with shared(build, arch="all_shared") as (element, _), pytest.raises(DataError, match=place):
        drained(element)


@pytest.mark.ranks(3)
def test_a_preprocessor_leaves_the_script_and_a_shard_of_its_own_is_refused():
    with pytest.raises(UsageError, match="differs from rank to rank"):
        next_batch(numbers().shard(3, hvd.rank()).batch(2), num_pre=1)
    seen, is_preprocessor = [], MPI.COMM_WORLD.rank == 2
    with pytest.raises(SystemExit) if is_preprocessor else contextlib.nullcontext():
        seen = drained(next_batch(numbers().shuffle(40).batch(2), num_pre=1))
    distributor.close_all()
    end_job()
    everything = np.ravel(sum(MPI.COMM_WORLD.allgather(seen), [])).tolist()
    assert sorted(everything) == list(range(40)) != everything


@whole_stacks
def test_an_order_that_is_left_to_timing_is_named():
    def racing(number):
        return numbers().map(plain(lambda x: tf.random.uniform([])), 2)

    with pytest.warns(GradwireWarning, match=r"Timing decides .*test_datasets.py:\d+"):
        Pipeline(dataset=numbers().flat_map(plain(racing)).batch(2))


def test_a_long_loop_in_a_map_fits_the_stack():
    def long(number):
        return tf.while_loop(
            lambda i, _: i < 20_000, lambda i, x: (i + 1, tf.sort(x)), (0, number[None])
        )[0]

    assert drained(next_batch(Dataset.range(1).map(plain(long)).batch(1))) == [[[20_000]]]
