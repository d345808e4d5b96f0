"""Every arrangement delivers the same stream, and ends on all ranks."""

import re
import time
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from mpi4py import MPI

import gradwire.tensorflow as hvd
from gradwire import compat
from gradwire.errors import DataError, GradwireWarning, TrainingError, UsageError
from gradwire.pipelines import Pipeline
from gradwire.pipelines.layout import ARRANGEMENTS
from gradwire.pipelines.source import BulkSource
from gradwire.pipelines.transport import distributor
from gradwire.pipelines.transport.parcels import Carrier
from tests.pipelines.jobs import Echo, end_job, expected_batches, job, read_all, rows_of

pytestmark = pytest.mark.unoptimized

SHARED = ARRANGEMENTS[1:]


def roles_to_try(ranks):
    """Each a number of preprocessors, and whether they also compute."""
    return {
        2: [(1, False), (1, True), (2, True)],
        3: [(1, False), (2, True), (2, False), (3, True)],
        4: [(2, False), (3, False)],
    }[ranks]


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize("arch", SHARED)
def test_the_stream_does_not_depend_on_the_arrangement(ranks, arch):
    for number, (count, also) in enumerate(roles_to_try(ranks)):
        source, compute_ranks = Echo(37), ranks if also else ranks - count
        delivery = "replicate" if number % 3 == 2 else "shard"
        arguments = {"arch": arch, "num_pre": count, "also_compute": also, "delivery": delivery}
        # Blocks of one row, of several, and of more than a batch.
        arguments.update(block_bytes=[1, 300, 10**6][number % 3], num_data_readers=1 + number % 2)
        with job(source, batch_size=3, seed=7, num_epochs=2, **arguments) as pipeline:
            assert (pipeline is None) == (MPI.COMM_WORLD.rank >= compute_ranks)
            if pipeline:
                assert (hvd.rank(), hvd.size()) == (MPI.COMM_WORLD.rank, compute_ranks)
                shards = 1 if delivery == "replicate" else compute_ranks
                expected = expected_batches(37, 3, shards, hvd.rank() % shards, 7, 2)
                assert read_all(pipeline) == expected
                hvd_barrier()
        loads = MPI.COMM_WORLD.allgather(len(source.loaded))
        stride = 3 * (1 if delivery == "replicate" else compute_ranks)
        assert sum(loads) == 2 * (37 // stride) * stride
        assert any(loads[ranks - count :])
        assert hvd.size() == ranks


class BulkEcho(BulkSource, Echo):
    def load_many(self, indices, seeds):
        return {"image": np.stack([seeds >> np.uint64(32), indices], 1), "label": indices}


@pytest.mark.ranks(3)
def test_a_bulk_source_gives_the_same_order_under_any_arrangement():
    streams = []
    for arch in ("local", "scatter"):
        arguments = {"arch": arch, "num_pre": 2, "also_compute": True, "num_epochs": 2}
        with job(BulkEcho(37), batch_size=3, **arguments) as pipeline:
            streams.append(sum(read_all(pipeline), []))
            hvd_barrier()
    expected = sum(expected_batches(37, 3, 3, hvd.rank(), 0, 2), [])
    assert streams[0] == streams[1] and [row[:2] for row in streams[0]] == [
        row[:2] for row in expected
    ]


def hvd_barrier():
    with tf.Graph().as_default(), tf.Session() as session:
        assert session.run(hvd.allreduce(tf.constant(1), op=hvd.Sum)) == hvd.size()


@pytest.mark.ranks(1, 3)
def test_a_local_pipeline_loads_only_its_own_share(ranks):
    source = Echo(37)
    with job(source, batch_size=3, seed=7, num_epochs=2, num_data_readers=3) as pipeline:
        expected = expected_batches(37, 3, ranks, hvd.rank(), 7, 2)
        assert read_all(pipeline) == expected
    assert sorted(source.loaded) == sorted(row[1] for row in sum(expected, []))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("arch", ["local", "scatter"])
def test_evaluation_gets_every_example_once_even_if_a_rank_gets_none(arch):
    for length in (2, 11):
        with job(Echo(length), batch_size=2, training=False, arch=arch, num_pre=1) as pipeline:
            mine = [row[1] for row in sum(read_all(pipeline), [])] if pipeline else []
            if pipeline:
                hvd_barrier()
        assert sorted(sum(MPI.COMM_WORLD.allgather(mine), [])) == list(range(length))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("arch", SHARED)
def test_trainers_leave_while_the_queues_are_full_and_come_back(arch):
    source = Echo(1000)
    with job(source, batch_size=2, arch=arch, num_pre=1) as pipeline:
        for _ in range(2 if pipeline else 0):
            with tf.Graph().as_default():
                eater = pipeline.get_preprocessing_eater()
                with tf.train.MonitoredTrainingSession() as session:
                    for _ in range(1 + hvd.rank()):
                        session.run(eater)
                    time.sleep(0.15)
            hvd_barrier()
        if pipeline:
            assert read_all(pipeline, 2) == expected_batches(1000, 2, 2, hvd.rank(), 0, 1)[:2]
            hvd_barrier()
    assert len(source.loaded) < 3 * 200  # The preprocessor paused.


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("arch", "count"), [("local", 0), ("scatter", 1), ("single_bcast", 2)])
def test_a_skipped_record_leaves_a_hole(arch, count):
    arguments = {"arch": arch, "num_pre": count, "on_bad_record": "skip", "num_epochs": 2}
    with pytest.warns(None) as caught, job(
        Echo(12, bad=(3, 4)), batch_size=2, **arguments
    ) as pipeline:
        if pipeline:
            whole = expected_batches(12, 2, hvd.size(), hvd.rank(), 0, 2)
            kept = [[row for row in batch if row[1] not in (3, 4)] for batch in whole]
            assert read_all(pipeline) == kept
            hvd_barrier()
    mine = [str(one.message) for one in caught if one.category is GradwireWarning]
    assert len(mine) == len(set(mine))
    assert set(sum(MPI.COMM_WORLD.allgather(mine), [])) == {
        f"skipped echo.data: record {index} is damaged." for index in (3, 4)
    }


@pytest.mark.ranks(3)
@pytest.mark.parametrize("also_compute", [False, True])
@pytest.mark.parametrize("fault", ["DataError", "ZeroDivisionError"])
def test_a_fault_reaches_every_rank_and_is_not_the_end_of_the_data(also_compute, fault):
    error = {"DataError": DataError, "ZeroDivisionError": ZeroDivisionError}[fault]
    # In the last block, which the ranks that have none of it might take for the end.
    arguments = {"arch": "scatter", "num_pre": 1, "also_compute": also_compute, "training": False}
    source = Echo(40, [39], error)
    pipeline = Pipeline(dataset=source, batch_size=2, **arguments)
    if pipeline.take_role() == "compute":
        with pytest.raises(Exception, match="echo.data: record 39") as caught:
            read_all(pipeline)
        is_told = error is not DataError and 39 not in source.loaded
        assert caught.type is (TrainingError if is_told else error)
        assert (
            bool(re.match(r"Preprocessing failed on rank \d: Zero", str(caught.value))) == is_told
        )
        hvd_barrier()
    end_job(pipeline)


@pytest.mark.ranks(2)
def test_ranks_that_disagree_about_the_pipeline_are_refused():
    pipeline = Pipeline(dataset=Echo(40), seed=MPI.COMM_WORLD.rank, arch="scatter", batch_size=2)
    with pytest.raises(UsageError, match="seed is 0 on rank 0 and 1 on rank 1"):
        if pipeline.take_role() == "compute":
            read_all(pipeline)
    end_job(pipeline)


@pytest.mark.ranks(3)
def test_one_preprocessor_serves_two_pipelines():
    training = Pipeline(dataset=Echo(30), batch_size=2, num_pre=1)
    held_out = Pipeline(dataset=Echo(5), batch_size=2, num_pre=1, training=False)
    with pytest.raises(UsageError, match="must agree"):
        Pipeline(dataset=Echo(30), batch_size=2, num_pre=2)
    if training.take_role() == "compute":
        assert read_all(training, 3) == expected_batches(30, 2, 2, hvd.rank(), 0, 1)[:3]
        indices = [[row[1] for row in batch] for batch in read_all(held_out)]
        assert indices == [[[0, 1], [4]], [[2, 3]]][hvd.rank()]
        hvd_barrier()
    else:
        with pytest.raises(UsageError, match="take_role"):
            training.get_batch()
    end_job(training, held_out)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("arch", SHARED)
def test_a_large_block_travels_in_transfers_of_the_given_size(arch):
    class Wide(Echo):
        def load(self, index, seed):
            return {"image": np.full(5000, index, np.float64), "label": np.int32(index)}

    source, sizes, transfer = Wide(12), [], Carrier._transfer
    source.signature["image"] = np.dtype(np.float64), (5000,)

    def noting(self, labels, sent):
        sizes.append(sum(labels.values()))
        return transfer(self, labels, sent)

    arguments = {"arch": arch, "num_pre": 1, "block_bytes": 30_000, "num_epochs": 1}
    with mock.patch.object(Carrier, "_transfer", noting), job(
        source, batch_size=2, **arguments
    ) as pipeline:
        if pipeline:
            batches = [each.arrays for each in pipeline._feed.batches()]
            assert len(batches) == 3
            assert all((images == labels[:, None]).all() for images, labels in batches)
            hvd_barrier()
    assert 20_000 < max(sizes) <= 30_010


@pytest.mark.ranks(2)
@pytest.mark.parametrize("slow_rank", [0, 1])
def test_the_faster_rank_loads_more(slow_rank):
    class Uneven(Echo):
        def load(self, index, seed):
            time.sleep(0.05 * (MPI.COMM_WORLD.rank == slow_rank))
            return super().load(index, seed)

    source = Uneven(60)
    with job(source, batch_size=1, num_pre=1, num_epochs=1, num_data_readers=1) as pipeline:
        if pipeline:
            assert read_all(pipeline) == expected_batches(60, 1, 1, 0, 0, 1)
    loads = MPI.COMM_WORLD.allgather(len(source.loaded))
    assert sum(loads) == 60 and loads[slow_rank] < loads[1 - slow_rank]


@pytest.mark.ranks(3)
def test_members_of_an_ensemble_need_not_read_at_the_same_time():
    """As on a resume where one member has no steps left, and waits for the others' results."""
    hurried = mock.patch.multiple(distributor, _FIRST_PAUSE_SECONDS=0.01, _PAUSE_SECONDS=0.01)
    world = MPI.COMM_WORLD
    expected = expected_batches(23, 2, 1, 0, 0, 3)
    arguments = {"batch_size": 2, "num_pre": 1, "delivery": "replicate", "num_epochs": 3}
    with hurried, job(Echo(23), batch_queue_size=1, **arguments) as pipeline:
        if pipeline and world.rank == 0:
            with tf.Graph().as_default():
                examples, seen = pipeline.get_examples(), []
                with tf.train.MonitoredTrainingSession() as session:
                    while True:
                        seen.append(rows_of(session.run(examples)))
                        if len(seen) == 4:
                            world.send(None, 1)
                        time.sleep(0.01)  # So that blocks are waiting when the stream starts again.
            assert seen == expected
        elif pipeline:
            world.recv(source=0)
            assert read_all(pipeline) == expected


@pytest.mark.ranks(2)
def test_shutdown_ends_the_pipeline_before_horovod():
    with job(Echo(23), batch_size=2, num_pre=1) as pipeline:
        if pipeline:
            read_all(pipeline, 1)
            has_ended, seen = pipeline._feed._distributor.has_ended, []
            stock = compat.stock_horovod().tensorflow
            note = mock.patch.object(stock, "shutdown", lambda: seen.append(has_ended.is_set()))
            # Horovod stays up for later tests, so its process sets must still be removed.
            with note, mock.patch("gradwire.collectives.roles.forget"):
                hvd.shutdown()
            assert seen == [True]
