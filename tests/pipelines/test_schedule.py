import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradwire.errors import UsageError
from gradwire.pipelines.layout import Split, choose_split
from gradwire.pipelines.order import Order, Places, Schedule
from tests.pipelines.jobs import expected_batches


def places_of(schedule, steps, shards):
    rows = np.arange(schedule.order.batch_size)
    parts = [schedule.places(step, shard, rows) for step in range(steps) for shard in shards]
    return Places(*map(np.concatenate, zip(*parts)))


def tickets_of(schedule, steps, shards):
    pairs = zip(*(values.tolist() for values in places_of(schedule, steps, shards)))
    return [(*pair, schedule.seed(*pair)) for pair in pairs]


def run_job(length, batch_size, shards, steps, position=0, seed=3):
    """The examples of all shards in order, the final position, and how many were dropped."""
    schedule = Schedule(length, Order(seed, batch_size), shards, position)
    tickets = sorted(tickets_of(schedule, steps, range(shards)))
    dropped = sum(schedule.step(number).dropped for number in range(steps))
    examples = [ticket[1:] for ticket in tickets]
    return examples, schedule.step(steps - 1).next_position, dropped


@settings(max_examples=60)
@given(st.integers(12, 40), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_each_shard_gets_its_slice_of_every_step(length, batch_size, shards, keep_remainder):
    schedule = Schedule(length, Order(5, batch_size, 2, keep_remainder), shards)
    for shard in range(shards):
        tickets = tickets_of(schedule, schedule.steps, [shard])
        expected = expected_batches(length, batch_size, shards, shard, 5, 2, keep_remainder)
        assert tickets == sum(expected, [])


def test_the_order_is_the_one_that_saved_positions_refer_to():
    assert run_job(14, 2, 1, 1)[0] == [(0, 457190280), (1, 2328658835)]


@pytest.mark.parametrize("stop", range(1, 8))
def test_a_resumed_stream_is_the_unbroken_one(stop):
    first, position, dropped = run_job(14, 2, 2, stop)
    rest, end, dropped_later = run_job(14, 2, 2, 8 - stop, position)
    assert (first + rest, end, dropped + dropped_later) == run_job(14, 2, 2, 8)


def test_bulk_seeds_follow_the_epoch_and_the_example_and_are_uniform():
    def seeds(shards, seed=0):
        schedule = Schedule(6000, Order(seed, 100), shards)
        batches = [
            schedule.places(step, shard, np.arange(100))
            for step in range(120 // shards)
            for shard in range(shards)
        ]
        return np.concatenate(list(map(schedule.bulk_seeds, batches)))

    assert np.array_equal(seeds(1), seeds(3))
    assert len({*seeds(1).tolist(), *seeds(1, seed=1).tolist()}) == 24000
    assert np.abs(np.bincount((seeds(1) % np.uint64(6)).astype(int)) - 2000).max() < 150


def test_resuming_with_another_rank_count():
    whole, _, _ = run_job(14, 1, 1, 28)
    assert run_job(14, 2, 3, 1, position=4) == (whole[4:10], 14, 4)
    assert run_job(14, 2, 3, 1, position=10) == (whole[14:20], 20, 4)


def test_order_and_augmentation_change_with_the_epoch_and_the_seed():
    runs = [run_job(30, 30, 1, 1, *start)[0] for start in [(0, 3), (30, 3), (0, 4), (0, -1)]]
    assert len({tuple(index for index, _ in run) for run in runs}) == 4
    assert len({seed for run in runs for _, seed in run}) == 120


@pytest.mark.parametrize(
    ("length", "remedy"), [(7, "--batch-size 2,"), (2, "--batch-size 1 --np 2"), (0, "no training")]
)
def test_data_smaller_than_a_step_is_refused(length, remedy):
    with pytest.raises(UsageError, match=remedy):
        Schedule(length, Order(0, 4), 3)


@pytest.mark.parametrize(
    ("asked", "split"),
    [
        ({}, ("local", 0, False)),
        ({"preprocessors": 0}, ("local", 0, False)),
        ({"preprocessors": 2}, ("scatter", 2, False)),
        ({"arrangement": "single_bcast"}, ("single_bcast", 1, False)),
        ({"arrangement": "all_shared"}, ("all_shared", 4, True)),
        ({"arrangement": "all_shared", "preprocessors": 1}, ("all_shared", 1, False)),
        ({"delivery": "replicate"}, ("all_shared", 4, True, "replicate")),
        ({"delivery": "replicate", "preprocessors": 1}, ("multi_bcast", 1, False, "replicate")),
    ],
)
def test_a_split_is_completed(asked, split):
    assert choose_split(4, **asked) == Split(4, *split)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"arrangement": "ring"}, "one of local, all_shared"),
        ({"preprocessors": 4}, "--np 5, or --also-compute"),
        ({"preprocessors": 6}, "--np 7"),
        ({"arrangement": "local", "preprocessors": 1}, "--pipeline scatter"),
        ({"arrangement": "scatter", "preprocessors": 0}, "--pipeline local"),
        ({"delivery": "both"}, "one of shard, replicate"),
    ],
)
def test_a_split_that_cannot_work_is_refused_with_one_that_can(asked, message):
    with pytest.raises(ValueError, match=message):
        choose_split(4, **asked)
