"""The hook beside awkward names, I/O errors, shared event files and inputs that it cannot save."""

import errno
import fcntl
import signal
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.checkpoints.weights import restore_weights
from gradwire.files import StorageError
from gradwire.pipelines import Pipeline
from gradwire.runtime.failure import failure_from
from tests.awkward_names import awkward_names
from tests.checkpoints.test_hook import SGD, Killed, job, on_first, warnings_of
from tests.checkpoints.test_survival import own_folder
from tests.graph_helpers import from_all_ranks, started_session, topk
from tests.pipelines.jobs import Echo

pytestmark = [pytest.mark.ranks(2), pytest.mark.unoptimized]


def train_estimator(folder, input_fn, last_step, **options):
    def model_fn(features, mode):
        weight = tf.get_variable("w", initializer=0.0)
        loss = tf.reduce_sum((weight - tf.cast(features, tf.float32)) ** 2)
        optimizer = hvd.DistributedOptimizer(SGD(0.1), grace=topk())
        tf.summary.scalar("mean_loss", hvd.allreduce(loss))
        train = optimizer.minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)

    config = tf.estimator.RunConfig(save_summary_steps=1)
    estimator = tf.estimator.Estimator(model_fn, str(folder), config)
    return estimator.train(input_fn, [hvd.RankCheckpointHook(folder, 50, last_step)], **options)


def test_any_name_saves_and_resumes(shared_dir):
    _, expected = job(shared_dir / "plain", 4)
    for name in awkward_names(2):
        job(shared_dir / name, 2)
        taken, values = job(shared_dir / name, 4)
        assert taken == [2, 3]
        np.testing.assert_equal(values, expected)


def test_a_plain_checkpoint_is_found_under_a_name_like_a_pattern(shared_dir):
    folder, weight = shared_dir / "run[lr=0.1]", tf.get_variable("w", initializer=7.0)
    on_first(lambda: tf.train.Saver().save(started_session(), str(folder / "w[1]"), 5))
    with tf.Session() as session:
        assert restore_weights(session, folder, [weight]).endswith("-5")
        assert session.run(weight) == 7


def test_an_estimator_is_told_of_a_name_that_tensorflow_misreads(shared_dir):
    for _ in range(2):
        _, (warned,) = warnings_of(
            lambda: train_estimator(shared_dir / "a[1]", lambda: tf.ones([]), None, max_steps=2)
        )
        assert "the Estimator's own evaluate, predict and export find no checkpoint" in warned
    assert [path.name for path in shared_dir.glob("*/*.json")] == ["model.ckpt-2.ranks.json"]


def test_each_rank_of_an_estimator_has_its_own_events(shared_dir):
    estimator = train_estimator(shared_dir, lambda: tf.fill([], hvd.rank()), 20)
    from_all_ranks(None)
    estimator.evaluate(lambda: tf.ones([]), steps=1)
    tf.summary.FileWriterCache.clear()
    from_all_ranks(None)
    losses = {
        str(path.parent.relative_to(shared_dir)): [
            value.simple_value
            for event in tf.train.summary_iterator(str(path))
            for value in event.summary.value
            if value.tag == "loss"
        ]
        for path in shared_dir.rglob("events.*")
    }
    counts = {name: len(values) for name, values in losses.items()}
    assert counts == {".": 20, "rank_1": 20, "eval": 1, "eval/rank_1": 1}
    assert (losses["."][0], losses["rank_1"][0]) == (0, 1)


def saveable(dataset):
    iterator = tf.data.make_one_shot_iterator(dataset)
    saved = tf.data.experimental.make_saveable_from_iterator(iterator)
    tf.add_to_collection(tf.GraphKeys.SAVEABLE_OBJECTS, saved)
    return iterator.get_next()


@pytest.mark.ranks(1)
def test_a_resume_on_other_data_is_named(shared_dir):
    table = shared_dir / "rows.csv"
    on_first(lambda: table.write_text("".join(f"{number}\n" for number in range(20))))

    def numbers():
        return tf.data.Dataset.range(20)

    def rows():
        return saveable(tf.data.experimental.CsvDataset(str(table), [tf.int32], header=True))[0]

    def lines():
        texts = tf.data.TextLineDataset(str(table)).skip(1)
        return saveable(texts.map(lambda line: tf.io.decode_csv(line, [0])[0]))

    def queued():
        return tf.train.range_input_producer(9, name="numbers").dequeue()

    def piped():
        tf.data.make_one_shot_iterator(numbers())  # As one for validation would be.
        return Pipeline(dataset=Echo(9), batch_size=1).get_batch()[1]

    for first, second, message in [
        (numbers, numbers, "position of the iterator 'IteratorV2'"),
        (numbers, lambda: saveable(numbers()), "no position of the iterator 'OneShotIterator'"),
        (queued, queued, "position of the queue 'numbers'"),
        (rows, rows, "restores a CsvDataset wrongly"),
        (lines, lines, None),
        (piped, piped, None),
    ]:
        folder = shared_dir / f"{first.__name__}-{second.__name__}"
        train_estimator(folder, first, 2)
        _, warned = warnings_of(lambda: train_estimator(folder, second, 4))  # noqa: B023
        assert [message in each for each in warned] == [True] * bool(message)
    calm = train_estimator(shared_dir / "calm", lines, 4).get_variable_value("w")
    assert tf.train.load_variable(str(shared_dir / "lines-lines"), "w") == calm


def assert_restartable(action):
    with pytest.raises(StorageError, match="Input/output error") as caught:
        action()
    assert not failure_from(caught.value).would_repeat


def test_an_io_error_in_restoring_is_no_damage(shared_dir):
    folder, kept = shared_dir / "job", shared_dir / "kept"
    job(folder, 6)
    for suffix in ("rank-1.npz", "ranks.json", "data-00000-of-00001"):
        path = folder / f"model.ckpt-6.{suffix}"
        on_first(partial(path.rename, kept))
        on_first(partial(path.symlink_to, "/proc/self/mem"))  # Reading its start gives EIO.
        assert_restartable(lambda: job(folder, 7))
        on_first(partial(kept.replace, path))
    assert job(folder, 7)[0] == [6] and not (folder / "damaged").exists()


def test_an_io_error_in_carrying_or_saving_may_pass(shared_dir):
    folder, failure, original = (
        own_folder(shared_dir),
        OSError(errno.EIO, "Input/output error"),
        Path.open,
    )

    def fail_for_rank_1(path, *arguments, **keywords):
        if path.match("host-0/*7.rank-1.npz*"):
            raise failure
        return original(path, *arguments, **keywords)

    job(folder, 6)
    with mock.patch.object(Path, "open", fail_for_rank_1):
        assert_restartable(lambda: job(folder, 7))
    with mock.patch("os.fsync", side_effect=failure):
        assert_restartable(lambda: job(shared_dir / "host-0", 7))
    assert job(folder, 7)[0] == [6]


def test_a_failed_session_gives_back_sigterm_and_the_directory(shared_dir):
    handler = signal.getsignal(signal.SIGTERM)
    tf.train.get_or_create_global_step()
    hook = hvd.RankCheckpointHook(shared_dir)
    with pytest.raises(Killed), tf.train.MonitoredTrainingSession(hooks=[hook]):
        assert signal.getsignal(signal.SIGTERM) != handler
        raise Killed
    assert signal.getsignal(signal.SIGTERM) == handler
    on_first(lambda: fcntl.flock((shared_dir / "lock").open(), fcntl.LOCK_EX | fcntl.LOCK_NB))
