"""Each result is checked against the whole data on one rank, so it is the same at any size."""

import math

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from sklearn import metrics, neighbors

import gradwire.tensorflow as hvd
from gradwire import gathering
from gradwire.collectives import host
from gradwire.errors import UsageError
from gradwire.gathering.members import most_frequent
from tests.pipelines.jobs import Echo, job

# No rank count above 1 divides 101, and with 2 examples the third rank has none.
SIZES = [2, 101]


def scored(count):
    random = np.random.RandomState(count)
    labels = np.arange(count) % 2
    return np.round(random.beta(2 + labels, 3), 2), labels  # Rounding makes ties.


def batches_of(*arrays, size=7):
    return [tuple(one[at : at + size] for one in arrays) for at in range(0, len(arrays[0]), size)]


@pytest.mark.ranks(1, 2, 3)
def test_values_of_unequal_length_come_in_rank_order_without_growing_the_graph(ranks):
    tf.get_default_graph().finalize()
    rank = hvd.rank()
    objects = [{"rank": one, "text": "é" * 1000 * one} for one in range(ranks)]
    assert gathering.allgather_object(objects[rank]) == objects
    large = [bytes(100_000 * one) for one in range(ranks)]
    assert gathering.allgather_object(large[rank]) == large
    strings = [["", "a\0b"], [], [b"\xff", "猫"]][:ranks]
    assert gathering.allgather_strings(strings[rank]) == sum(strings, [])
    assert gathering.allgather_strings("one") == ["one"] * ranks
    arrays = [np.full((2, one + 1), one, np.int16) for one in range(ranks)]
    joined = gathering.allgather_array([] if rank == 1 else arrays[rank], axis=1)
    assert joined.dtype == np.int16 and joined.tolist() == np.hstack(arrays[::2]).tolist()
    assert gathering.allgather_array(np.zeros((0, 3))).shape == (0, 3)


@pytest.mark.ranks(2)
def test_a_fault_on_one_rank_is_an_error_on_all():
    odd = hvd.rank() == 1
    faults = {
        "Rank 1's value cannot be pickled": lambda: gathering.allgather_object(odd and (lambda: 0)),
        r"\(1, 2\), \(1, 3\)": lambda: gathering.allgather_array(np.ones((1, 2 + odd))),
        r"\[0, 1\] results": lambda: gathering.unshard([0] * odd),
        "rank 1, a score is Inf": lambda: gathering.wilcoxon_auc([math.nan if odd else 0], [1]),
        "rank 1, labels must be 0 or 1": lambda: gathering.wilcoxon_auc([0], [-odd]),
        "from_logits=True": lambda: gathering.evaluate_thresholded(abs, [(2 * odd, 1)]),
        "the same shape": lambda: gathering.majority_vote([1] * (1 + odd)),
    }
    for message, call in faults.items():
        with pytest.raises(UsageError, match=message):
            call()


def test_too_much_is_refused(monkeypatch):
    monkeypatch.setattr(host, "MAX_BYTES", 100)
    with pytest.raises(UsageError, match="in parts"):
        gathering.allgather_object(bytes(200))


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("count", SIZES)
def test_each_example_is_evaluated_once_in_the_same_batch(count):
    seen = []

    def with_its_batch(batch):
        seen.extend(batch)
        return [(item, batch[0]) for item in batch]

    results = gathering.map_sharded(with_its_batch, list(range(count)), batch_size=4)
    assert results == [(item, item // 4 * 4) for item in range(count)]
    assert sorted(gathering.allgather_array(seen)) == list(range(count))
    assert gathering.unshard(gathering.shard(range(count))) == list(range(count))


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("count", SIZES)
def test_exact_auc_is_scikit_learns(count):
    scores, labels = scored(count)
    mine = gathering.shard(scores), gathering.shard(labels)
    auc = gathering.evaluate_wilcoxon(lambda batch: batch[:, None], batches_of(*mine))
    assert auc == pytest.approx(metrics.roc_auc_score(labels, scores), abs=1e-15)
    assert math.isnan(gathering.wilcoxon_auc(mine[0], np.ones_like(mine[1])))


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("count", SIZES)
def test_thresholded_auc_is_tensorflows_and_its_loss_scikit_learns(count):
    scores, labels = scored(count)
    mine = batches_of(gathering.shard(scores), gathering.shard(labels))
    auc, loss, latencies = gathering.evaluate_thresholded(lambda batch: batch, mine, 11)
    reference = tf.keras.metrics.AUC(11)
    with tf.Session() as session:
        session.run([variable.initializer for variable in reference.variables])
        session.run(reference.update_state(labels, np.float32(scores)))
        assert auc == pytest.approx(session.run(reference.result()), abs=1e-6)
    assert loss == pytest.approx(metrics.log_loss(labels, scores), abs=1e-9)
    assert len(latencies) == len(mine)

    logits = [({"x": np.log(one / (1 - one))}, two) for one, two in batches_of(scores, labels)]
    options = {"from_logits": True, "split": True, "max_steps": 3}
    auc, loss, _ = gathering.evaluate_thresholded(lambda batch: batch["x"], logits, **options)
    assert auc == pytest.approx(metrics.roc_auc_score(labels[:21], scores[:21]))
    assert loss == pytest.approx(metrics.log_loss(labels[:21], scores[:21]), abs=1e-9)


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_all_gather_joins_along_any_axis_and_has_a_gradient(ranks, axis):
    def part(rank):
        shape = [2, 3, 4]
        shape[axis] = [2, 0, 3][rank]
        return np.float32(np.random.RandomState(rank).rand(*shape))

    mine = tf.constant(part(hvd.rank()))
    gathered = gathering.all_gather({"floats": 2 * mine, "flags": mine > 0.5}, axis)
    (gradient,) = tf.gradients(gathered["floats"] ** 2, mine)
    with tf.Session() as session:
        gathered, gradient = session.run([gathered, gradient])
    whole = np.concatenate([part(rank) for rank in range(ranks)], axis)
    np.testing.assert_equal(gathered, {"floats": 2 * whole, "flags": whole > 0.5})
    np.testing.assert_allclose(gradient, 8 * ranks * part(hvd.rank()), rtol=1e-6)
    with pytest.raises(UsageError, match="no axis 3"):
        gathering.all_gather(mine, 3)


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("count", SIZES)
def test_nearest_neighbours_are_scikit_learns(count):
    random, k = np.random.RandomState(0), min(count, 5)
    features, queries = random.randn(count, 16), random.randn(9, 16)
    bank = gathering.FeatureBank(count + 1, 16)
    indices = gathering.shard(np.arange(count))
    stale = np.ones((len(indices), 16))
    update = bank.update(np.tile(indices, 2), np.vstack([stale, features[indices]]))
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        session.run(update)
        similarities, found = session.run(bank.nearest(queries, count + 1))
    oracle = neighbors.NearestNeighbors(n_neighbors=k, metric="cosine").fit(features)
    distances, expected = oracle.kneighbors(queries)
    assert found[:, :k].tolist() == expected.tolist() and set(found[:, -1]) == {-1}
    np.testing.assert_allclose(similarities[:, :k], 1 - distances, atol=1e-6)
    assert not tf.trainable_variables()


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("as_tensors", [False, True])
def test_each_ranks_parameters_gradients_and_scores_make_a_row(ranks, as_tensors):
    convert = tf.constant if as_tensors else np.array
    own = float(hvd.rank())
    weights, gradients = [convert([[own, 1.0]]), convert(2.0)], [convert([[-own, 3.0]]), None]
    *matrices, shapes = gathering.hvd_gather_parameters_gradients(weights, gradients)
    matrices.append(gathering.hvd_gather_scores([convert(own), convert(7.0)]))
    if as_tensors:
        with tf.Session() as session:
            matrices = session.run(matrices)
    assert shapes == [(1, 2), ()]
    rows = [[[rank, 1, 2], [-rank, 3, 0], [rank, 7]] for rank in range(ranks)]
    assert [matrix.tolist() for matrix in matrices] == [list(part) for part in zip(*rows)]


@pytest.mark.ranks(3)
def test_the_vote():
    predictions = [["cat", "cat", "dog"], ["dog", "bee", "cat"], ["dog", "ant", "dog"]]
    assert gathering.majority_vote(predictions[hvd.rank()]).tolist() == ["dog", "ant", "dog"]
    preference = np.array([[9, 0, 0], [0, 2, 9], [0, 1, 0]])
    assert most_frequent(np.array(predictions), preference).tolist() == ["dog", "bee", "dog"]


@pytest.mark.ranks(3)
def test_preprocessors_take_no_part():
    with job(Echo(9), batch_size=1, num_pre=1, delivery="replicate") as pipeline:
        if pipeline:
            assert gathering.allgather_object(hvd.rank()) == [0, 1]
    assert gathering.allgather_object(hvd.rank()) == [0, 1, 2]
