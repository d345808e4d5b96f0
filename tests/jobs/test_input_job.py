"""What the ranks of `pipeline` read."""

from unittest import mock

import pytest

from gradwire.jobs import pipeline as input_job
from gradwire.pipelines.examples import ExampleInput
from gradwire.pipelines.layout import Split
from gradwire.pipelines.order import Order
from gradwire.pipelines.transport.feed import Feed
from tests.pipelines.jobs import Echo


@pytest.mark.parametrize(
    ("length", "steps", "delivered"),
    [(3, 2, [6, 0]), (11, 3, [11, 8]), (11, 4, [14, 8]), (11, None, [7, 4])],
)
def test_steps_count_those_in_which_a_rank_gets_nothing(length, steps, delivered):
    order = Order(0, 4, 1, keep_remainder=True)
    order, steps, end = input_job.plan_reading(length, order, 2, steps)
    for rank, expected in enumerate(delivered):
        feed = Feed(ExampleInput(Echo(length), order), Split(2))
        feed._rank = rank
        assert input_job._consume(feed, steps, end, mock.Mock())["delivered"] == expected
