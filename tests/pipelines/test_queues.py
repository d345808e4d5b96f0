import time

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from tensorflow.python.debug import DumpingDebugWrapperSession

import gradwire.tensorflow as hvd
from gradwire.errors import DataError, TrainingError, UsageError
from gradwire.pipelines import Pipeline, create_qr
from gradwire.pipelines.examples import ExampleInput
from gradwire.pipelines.io.events import EventFile
from gradwire.pipelines.layout import Split
from gradwire.pipelines.order import Order
from gradwire.pipelines.transport import runners
from gradwire.pipelines.transport.feed import Feed
from tests.pipelines.jobs import Echo, read_all
from tests.processes import wait_until


def counting(limit=10**6):
    return tf.data.make_one_shot_iterator(tf.data.Dataset.range(limit)).get_next()


def test_stages_chain_keep_their_order_and_end_with_their_input():
    with tf.Graph().as_default():
        number = counting(7)
        pairs = create_qr("a", 5, [number, -number], [[], []], [tf.int64] * 2, 1, False, True, 2)
        one, other = create_qr("b", 9, pairs, [[], []], [tf.int64] * 2, 1, True, False)
        summaries, seen = tf.summary.merge_all(), []
        with tf.train.MonitoredTrainingSession() as session:
            tags = [value.tag for value in tf.Summary.FromString(session.run(summaries)).value]
            while True:
                seen.append(session.run([one, other]))
    assert seen == [[number, -number] for number in range(6)]
    assert tags == ["a_fraction_of_5_full", "b_fraction_of_9_full"]


def test_dequeue_many_needs_an_amount():
    with tf.Graph().as_default(), pytest.raises(ValueError, match="dequeue_amount"):
        create_qr("a", 5, [counting()], [[]], [tf.int64], 1, False, True)


@pytest.mark.parametrize("stage", ["to_compute", "own"])
def test_runners_that_were_never_started_are_named(stage, monkeypatch):
    monkeypatch.setattr(runners, "START_SECONDS", 0.05)
    with tf.Graph().as_default(), tf.Session() as session:
        if stage == "own":
            taken = create_qr("own", 5, [counting()], [[]], [tf.int64], 1, False, False)
        else:
            taken = Pipeline(dataset=Echo(9), batch_size=2).get_batch()
        with pytest.raises(tf.errors.OpError, match=f"{stage}. Call tf.train.start_queue_runners"):
            session.run(taken)


def test_a_runner_that_ends_while_its_reader_looks_is_not_taken_for_missing(monkeypatch):
    """The reader finds the queue empty, and only then do the threads fill it and end."""
    monkeypatch.setattr(runners, "START_SECONDS", 0.05)
    with tf.Graph().as_default() as graph:
        _, labels = Pipeline(dataset=Echo(2), batch_size=2, training=False).get_batch()
        (is_ready,) = [op for op in graph.get_operations() if op.type == "LogicalOr"]
        (runner,) = tf.get_collection(tf.GraphKeys.QUEUE_RUNNERS)
        with tf.Session() as session:
            runner.is_wanted.set()
            for thread in tf.train.start_queue_runners(session):
                thread.join(30)
            assert session.run(labels, dict.fromkeys(is_ready.inputs, False)).size == 2
        with tf.Session() as session, pytest.raises(tf.errors.OpError, match="Nothing fills"):
            session.run(labels)


def test_a_stage_works_in_a_debuggers_session(tmp_path):
    with tf.Graph().as_default(), tf.Session() as plain:
        slow = tf.py_func(lambda: time.sleep(0.2) or 1.0, [], tf.float64)
        taken = create_qr("slow", 2, [slow], None, [tf.float64], 1, False, False)
        session = DumpingDebugWrapperSession(plain, str(tmp_path), log_usage=False)
        coordinator = tf.train.Coordinator()
        tf.train.start_queue_runners(session, coordinator)
        assert session.run(taken) == 1
        coordinator.request_stop()
        coordinator.join(stop_grace_period_secs=30)


def test_a_bad_record_is_an_error_without_a_coordinator_too():
    with tf.Graph().as_default(), tf.Session() as session:
        _, labels = Pipeline(dataset=Echo(9, [4]), batch_size=2, training=False).get_batch()
        threads = tf.train.start_queue_runners(session)
        assert [session.run(labels).tolist() for _ in range(2)] == [[0, 1], [2, 3]]
        for _ in range(2):
            with pytest.raises(tf.errors.InvalidArgumentError, match="echo.data: record 4"):
                session.run(labels)
    for thread in threads:
        thread.join(20)
        assert not thread.is_alive()


@pytest.mark.filterwarnings("ignore:skipped")
def test_skipping_ends_when_nothing_can_be_read():
    with pytest.raises(DataError, match="records in a row cannot be read"):
        read_all(Pipeline(dataset=Echo(9, range(9)), batch_size=2, on_bad_record="skip"))


def test_only_a_read_from_an_empty_queue_counts_as_waiting():
    with tf.Graph().as_default():
        waited = Pipeline(dataset=Echo(9), batch_size=2)._feed.dequeue().waited_seconds
        queued = tf.get_collection(tf.GraphKeys.QUEUE_RUNNERS)[0].queue.size()
        with tf.train.MonitoredTrainingSession() as session:
            assert session.run(waited) > 0  # Loading starts at the first read.
            wait_until(lambda: session.run(queued) > 0)
            assert session.run(waited) == 0


def test_a_source_cannot_end_the_data_by_raising():
    with pytest.raises(TrainingError, match="example 4 raised StopIteration"):
        read_all(Pipeline(dataset=Echo(9, [4], StopIteration), batch_size=1))


def test_an_example_that_is_not_as_declared_is_refused():
    source = Echo(9)
    source.signature["image"] = (np.dtype(np.float64), (3, 2))
    with pytest.raises(UsageError, match=r"declares 'image' as float64 \(3, 2\).* float64 \(2,\)"):
        read_all(Pipeline(dataset=source, batch_size=2))


@pytest.mark.ranks(2)
def test_several_threads_may_not_drive_a_collective():
    gathered = hvd.allgather(counting()[None])
    with pytest.raises(UsageError, match="num_threads=1, not 10"):
        create_qr("a", 5, [gathered], [[]], [tf.int64], 10, True, False)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("ending", ["leaving", "uneven data"])
def test_a_stage_of_collectives_keeps_pairs_and_stops_on_all_ranks(ending):
    number = counting(5 + hvd.rank() if ending == "uneven data" else 10**6) * 3 + hvd.rank()
    own = create_qr("own", 8, [number, -number], [[], []], [tf.int64] * 2, 1, False, True, 1)
    gathered = [hvd.allgather(part, name) for part, name in zip(own, ["images", "labels"])]
    pair = create_qr("all", 8, gathered, [[], []], [tf.int64] * 2, 1, True, False)
    seen, wanted = [], 15 if ending == "uneven data" else 4 + hvd.rank()
    with tf.train.MonitoredTrainingSession() as session:
        while ending == "uneven data" or len(seen) < wanted:
            seen.append(session.run(pair))
        time.sleep(0.1)
    assert seen == [[number, -number] for number in range(wanted)]


@pytest.mark.filterwarnings("ignore:skipped")
def test_at_most_half_of_the_examples_are_skipped():
    def read(bad):
        source = Echo(600, [index for index in range(600) if index % 3 < bad])
        return read_all(Pipeline(dataset=source, batch_size=10, num_epochs=1, on_bad_record="skip"))

    assert sum(map(len, read(1))) == 400
    with pytest.raises(DataError, match="cannot be read, and at most half may be skipped"):
        read(2)


def test_examples_from_one_bad_record_count_as_that_record():
    class Crops(Echo):
        def load(self, index, seed):
            return super().load(index // 4, seed)

    told = []
    examples = ExampleInput(Crops(20, [3]), Order(0, 20, 1), told.append)
    with tf.Graph().as_default():
        holes = Feed(examples, Split(1)).dequeue().holes
        with tf.train.MonitoredSession() as session:
            holes = session.run(holes).tolist()
    assert (len(holes), len(set(holes)), len(told)) == (4, 1, 1)


def test_event_files_that_start_together_are_apart(tmp_path):
    for events in [EventFile(tmp_path), EventFile(tmp_path)]:
        events.add(1, session_log=tf.SessionLog())
        events.close()
    steps = [
        [each.step for each in tf.train.summary_iterator(str(path))] for path in tmp_path.iterdir()
    ]
    assert steps == [[0, 1], [0, 1]]
