import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradwire.errors import UsageError
from gradwire.pipelines.batches import ExampleSource, steps_per_epoch, training_batches


class Echo(ExampleSource):
    """Each example is its own index and seed."""

    def __init__(self, length):
        self.length = length
        self.signature = {"echo": (np.dtype(np.int64), (2,))}

    def __len__(self):
        return self.length

    def load(self, index, seed):
        return {"echo": np.array([index, seed])}


def run_job(length, batch_size, size, steps, position=0, seed=3):
    """The examples of all ranks in order, the final position, and how many were dropped."""
    streams = [
        training_batches(
            Echo(length), seed=seed, batch_size=batch_size, rank=rank, size=size, position=position
        )
        for rank in range(size)
    ]
    examples, dropped = [], 0
    for batches in itertools.islice(zip(*streams), steps):
        ((position, newly_dropped),) = {(one.next_position, one.dropped) for one in batches}
        dropped += newly_dropped
        examples += [tuple(row) for one in batches for row in one.arrays["echo"].tolist()]
    return examples, position, dropped


@settings(deadline=None, max_examples=40)
@given(st.integers(12, 40), st.integers(1, 4), st.integers(1, 3))
def test_an_epoch_is_one_permutation_whatever_the_rank_count(length, batch_size, size):
    whole, _, _ = run_job(length, 1, 1, length)
    assert sorted(index for index, _ in whole) == list(range(length))
    steps = steps_per_epoch(Echo(length), batch_size, size)
    examples, position, dropped = run_job(length, batch_size, size, steps)
    assert (position, dropped) == (length, length % (batch_size * size))
    assert examples == whole[: length - dropped]


@pytest.mark.parametrize("stop", range(1, 8))
def test_a_resumed_stream_is_the_unbroken_one(stop):
    first, position, dropped = run_job(14, 2, 2, stop)
    rest, end, dropped_later = run_job(14, 2, 2, 8 - stop, position)
    assert (first + rest, end, dropped + dropped_later) == run_job(14, 2, 2, 8)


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
def test_a_source_smaller_than_a_global_batch_is_refused_before_iterating(length, remedy):
    with pytest.raises(UsageError, match=remedy):
        training_batches(Echo(length), seed=0, batch_size=4, rank=0, size=3, position=0)
