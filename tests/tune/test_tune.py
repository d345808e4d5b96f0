"""The cost model on made-up hosts whose answer is known, and the search on real ranks."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from mpi4py import MPI

import gradwire.tensorflow as hvd
from gradwire.compression.planning.costs import Link
from gradwire.errors import UsageError
from gradwire.pipelines import ExampleSource, Pipeline
from gradwire.pipelines.layout import Split
from gradwire.pipelines.transport.stream import Route
from gradwire.tune import Tuning, tune
from gradwire.tune.advice import input_advice
from gradwire.tune.costs import (
    ComputeTimings,
    Measurements,
    RankTimings,
    all_splits,
    cores_to_load,
    planned_for,
    predict,
)
from gradwire.tune.outcome import Candidate
from tests.pipelines.jobs import Echo

BATCH, ROW = 10, 100_000


def costs_of(loading, step_seconds, step_cpu, bytes_per_second=1e12, threads=(1, 1, 1, 1)):
    """Four hosts with one rank each."""
    ranks = [RankTimings(host, count, 0, loading, loading) for host, count in enumerate(threads)]
    link, compute = Link(bytes_per_second, 0), ComputeTimings(step_seconds, step_cpu, 0, 0)
    return Measurements(ranks, threads, link, True, compute, BATCH, ROW, ROW)


def tuning_of(costs, delivery="shard"):
    splits = all_splits(len(costs.ranks), delivery)
    return Tuning([Candidate(one, *predict(costs, one)) for one in splits], costs, False, None)


def test_local_wins_where_the_same_cores_load_and_compute():
    costs = costs_of(0.01, {1: 0.1, 4: 0.1}, 0.1)
    assert predict(costs, Split(4)).examples_per_second == pytest.approx(40 / 0.2)
    # Three steps and three batches take 0.6 s of four cores, and the rounds 3% more.
    assert predict(costs, Split(4, "scatter", 1))[0] == pytest.approx(0.97 * 30 / 0.15)
    assert tuning_of(costs).arguments["arch"] == "local"


def test_a_step_that_leaves_its_core_free_shares_the_loading_with_a_helper():
    costs = costs_of(0.01, {1: 0.06}, 0, threads=(1, 1))
    assert predict(costs, Split(2))[0] == pytest.approx(20 / 0.1)
    assert predict(costs, Split(2, "scatter", 1)) == (pytest.approx(0.97 * 10 / 0.06), "compute")
    assert cores_to_load(costs) == pytest.approx(0.1 / 0.06)


def test_what_one_rank_must_read_limits_every_split():
    costs = costs_of(0.01, {1: 0.001}, 0)._replace(route=Route(Split(1), reader=0))
    costs = costs._replace(ranks=[rank._replace(reading=0.008) for rank in costs.ranks])
    rates = [predict(costs, split)[0] for split in all_splits(4, "shard")]
    assert 100 < max(rates) <= 1 / 0.008


def test_a_host_with_many_cores_and_no_gpu_is_made_a_preprocessor():
    costs = costs_of(0.05, {1: 0.1, 3: 0.1, 4: 2.0}, 0.01, 1e9, threads=(1, 1, 1, 32))
    assert tuning_of(costs).flags == ["--np", "4", "--pipeline", "scatter", "--preprocessors", "1"]


def test_an_ensemble_shares_its_loading_unless_the_link_is_too_slow():
    fast, slow = (costs_of(0.02, {1: 0.05}, 0.05, rate) for rate in (1e9, 1e6))
    assert tuning_of(fast, "replicate").arguments["also_compute"]
    assert tuning_of(slow, "replicate").arguments["arch"] == "local"
    # Each rank receives the three quarters of a batch that the others load.
    shared = predict(slow, Split(4, "all_shared", 4, True, "replicate"))
    assert shared == (pytest.approx(0.97 * 40 / (7.5 * ROW / 1e6)), "link")


@pytest.mark.parametrize(
    "predicted, runs, arch",
    [
        (130, (90, 110, 130), "scatter"),
        (130, (103,) * 3, "local"),
        (99, (90, 150, 150), "local"),
        (99, (110,) * 3, "local"),
        (99, (120,) * 3, "scatter"),
    ],
)
def test_a_lucky_run_does_not_displace_local(predicted, runs, arch):
    local = Candidate(Split(4), 100, "compute", (100, 100, 100))
    other = Candidate(Split(4, "scatter", 1), predicted, "compute", runs)
    assert Tuning([local, other], costs_of(0, {1: 1}, 1), False, None).arguments["arch"] == arch


def test_scatter_moves_less_than_the_others():
    costs = costs_of(0.001, {1: 0.01}, 0.01, 1e6)._replace(block_bytes=1)
    unable = costs.ranks[0]._replace(loading=1e3)
    costs = costs._replace(ranks=[unable, unable._replace(host=1), *costs.ranks[2:]])
    rates = {
        name: predict(costs, Split(4, name, 2)).examples_per_second
        for name in ("scatter", "all_shared", "multi_bcast", "single_bcast")
    }
    assert list(rates.values()) == pytest.approx(0.97 * 20 / np.array([1, 2, 2, 3]))


def test_a_plan_counts_the_gradients_on_the_planned_link():
    costs = costs_of(0, {1: 0.1, 4: 0.1}, 0.1)
    costs = costs._replace(compute=costs.compute._replace(gathered_bytes=1e4))
    rate = predict(planned_for(costs, 101, 1e7), Split(101)).examples_per_second
    assert rate == pytest.approx(101 * BATCH / (0.1 + 100 * 1e4 / 1e7))
    with pytest.raises(UsageError, match="1 to 1,024"):
        all_splits(5000, "shard")


@pytest.mark.parametrize(
    "share, split, advice",
    [
        (0.01, Split(2), None),
        (0.5, Split(4, "scatter", 2), "50% of its time. Try --preprocessors 6 --np 8"),
        (0.0, Split(4, "scatter", 2), "Try --preprocessors 1"),
        (0.3, Split(2), "--preprocessors 1 --np 3"),
        (0.3, Split(2, delivery="replicate"), "--pipeline all_shared"),
    ],
)
def test_advice(share, split, advice):
    given = input_advice(share, split)
    assert given is None if advice is None else advice in given


@pytest.mark.unoptimized
@pytest.mark.ranks(3)
def test_all_ranks_get_one_result_and_keep_no_roles(shared_dir):
    sizes = []

    def build_step(images, labels):
        sizes.append(hvd.size())
        loss = tf.reduce_sum(tf.get_variable("w", [500], tf.float64) * images[0, 1])
        return hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(0.1)).minimize(loss)

    tuning = tune(Pipeline(dataset=Echo(50), batch_size=2), build_step, seconds=0.002, confirm=2)
    findings = tuning.as_dict()
    assert MPI.COMM_WORLD.allgather(findings) == [findings] * 3
    assert hvd.size() == 3 and set(sizes) == set(range(hvd.rank() + 1, 4))
    measured = [one["split"] for one in findings["splits"] if one["measured"]]
    assert len(measured) == 3 and Split(3)._asdict() in measured and findings["best"] in measured
    assert tuning._costs.compute.summed_bytes == 500 * 8
    assert len(findings["splits"]) == 21 and "limited by" in tuning.table()


class Tokens(ExampleSource):
    def __init__(self):
        self.signature = {"tokens": (np.dtype(np.int32), (5,)), "label": (np.dtype(np.int32), ())}

    def __len__(self):
        return 50

    def load(self, index, seed):
        return {"tokens": np.full(5, index, np.int32), "label": np.int32(0)}


@pytest.mark.unoptimized
@pytest.mark.ranks(2)
def test_any_source_can_be_tuned():
    def by_name(label, tokens):
        assert (label.shape, tokens.shape) == ([2], [2, 5])
        loss = tf.reduce_sum(tf.get_variable("w", [5]) * tf.cast(tokens, tf.float32))
        return hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(0.1)).minimize(loss)

    def whole(batch):
        assert set(batch) == {"position", "tokens", "label"}
        return by_name(batch["label"], batch["tokens"])

    def tuned(build_step, **options):
        return tune(Pipeline(dataset=Tokens(), batch_size=2), build_step, seconds=0.002, **options)

    with pytest.raises(UsageError, match="'tokens'.*Name its parameters after them"):
        tuned(lambda images, labels: None)
    assert sum(bool(one["measured"]) for one in tuned(whole, confirm=1).as_dict()["splits"]) == 2
    assert hvd.size() == 2 and tuned(by_name, plan_for=2).arguments


@pytest.mark.unoptimized
@pytest.mark.ranks(2)
def test_a_dataset_can_be_tuned():
    def build_step(features, labels):
        loss = tf.reduce_sum(tf.get_variable("w", []) * features["x"])
        return hvd.DistributedOptimizer(tf.train.GradientDescentOptimizer(0.1)).minimize(loss)

    data = tf.data.Dataset.from_tensor_slices(({"x": np.ones(9, "f")}, np.ones(9))).batch(2)
    tuning = tune(Pipeline(dataset=data, batch_size=2), build_step, seconds=0.002, confirm=1)
    assert sum(bool(one["measured"]) for one in tuning.as_dict()["splits"]) == 2
