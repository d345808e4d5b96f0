"""NeuMF, its metrics, and `--model ncf` from training to recommendations."""

import csv
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from gradwire.errors import DataError, UsageError
from gradwire.estimators import ncf_model_fn, ncf_model_ops
from gradwire.estimators.ncf.catalogue import Catalogue
from gradwire.estimators.ncf.evaluation import positive_ranks
from gradwire.estimators.ncf.recommending import recommend_in_graph
from gradwire.graphs import per_graph
from gradwire.models.ncf import duplicate_mask, hits_and_gains
from gradwire.training import trained
from gradwire.training.minimization import Minimizations
from tests.cli.jobs import result_in
from tests.estimators.models import answering, model_of, task_of
from tests.jobs.commands import run, spec_of

SMALL = {"num_users": 200, "num_items": 300, "num_factors": 4, "layer_sizes": [8, 6, 3]}
USERS, ITEMS, LABELS = [0, 0, 0, 1, 1, 1], [5, 5, 2, 7, 5, 3], [0, 0, 1, 0, 0, 1]


def start(session):
    session.run([tf.global_variables_initializer(), tf.local_variables_initializer()])


def test_ties_lose_repeats_count_once_and_nan_misses():
    random = np.random.RandomState(0)
    items = random.randint(8, size=(300, 7))
    by_item = random.choice([-np.inf, 0, 1, 2, np.nan], (300, 8), p=[0.1, 0.3, 0.3, 0.27, 0.03])
    scores = np.take_along_axis(by_item, items, 1).astype(np.float32)
    ranks = [
        None if np.isnan(of[row]).any() else sum(of[i] >= of[row[-1]] for i in set(row) - {row[-1]})
        for row, of in zip(items, by_item)
    ]
    assert positive_ranks(scores, items) == ranks
    with tf.Graph().as_default(), tf.Session() as session:
        hits, gains = session.run(hits_and_gains(tf.constant(scores), duplicate_mask(items), 3))
    wanted = np.array([1 / np.log2(rank + 2) if rank in (0, 1, 2) else 0 for rank in ranks])
    np.testing.assert_array_equal(hits, wanted > 0)
    np.testing.assert_allclose(gains, wanted, rtol=1e-6)


def test_inference_matches_numpy():
    with tf.Graph().as_default(), tf.Session() as session:
        logits = ncf_model_ops(USERS, ITEMS, None, None, SMALL, "INFERENCE")
        start(session)
        got, (users, items, *layers) = session.run([logits, tf.trainable_variables()])
    users, items = users[USERS], items[ITEMS]
    hidden = np.hstack([users[:, 4:], items[:, 4:]])
    for kernel, bias in (layers[:2], layers[2:4]):
        hidden = np.maximum(hidden @ kernel + bias, 0)
    wanted = np.hstack([users[:, :4] * items[:, :4], hidden]) @ layers[4] + layers[5]
    np.testing.assert_allclose(got, wanted[:, 0], atol=1e-7)


@pytest.mark.ranks(2)
@pytest.mark.unoptimized
def test_the_ops_learn_on_several_ranks():
    test_the_ops_learn_and_compress_the_embeddings({"fp16": True})


@pytest.mark.ranks(1)
@pytest.mark.parametrize("more", [{}, {"fp16": True, "loss_scale": None}])
@pytest.mark.unoptimized
def test_the_ops_learn_and_compress_the_embeddings(more):
    grace = {"compressor": "topk", "compress_ratio": 0.02}
    params = {**SMALL, **more, "val_batch_size": 3, "top_k": 1, "dropout": 0.1, "grace": grace}
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(0)
        mask = [1, 0, 0, 0, 0, 0]
        hit_rate, ndcg, evaluate, train = ncf_model_ops(USERS, ITEMS, LABELS, mask, params)
        assert {one.dtype.base_dtype for one in tf.trainable_variables()} == {tf.float32}
        start(session)
        for _ in range(80):
            _, traffic = session.run([train, per_graph(Minimizations).all[0].step.traffic])
        assert traffic.sent < traffic.dense < 4 * 500 * 8 / 10
        session.run(evaluate)
        assert session.run([hit_rate, ndcg]) == pytest.approx([1, 1])


@pytest.mark.ranks(2)
@pytest.mark.unoptimized
def test_the_model_function_works_in_an_estimator(shared_dir):
    import horovod.tensorflow as hvd

    def inputs():
        return tf.data.Dataset.from_tensors(({"user": USERS, "item": ITEMS}, LABELS))

    params = {**SMALL, "val_batch_size": 3, "top_k": 1, "dropout": 0.0}
    config = tf.estimator.RunConfig(str(shared_dir / str(hvd.rank())), tf_random_seed=0)
    estimator = tf.estimator.Estimator(ncf_model_fn, config=config, params=params)
    estimator.train(lambda: inputs().repeat(60))
    assert estimator.evaluate(inputs)["hit_rate"] == 1
    assert [int(one["logits"] > 0) for one in estimator.predict(inputs)] == LABELS


@pytest.mark.parametrize("change", [{"layer_sizes": [7]}, {"dropout": 1}, {"num_users": 0}])
def test_impossible_parameters_are_named(change):
    with pytest.raises(UsageError, match=next(iter(change))):
        ncf_model_ops(USERS, ITEMS, LABELS, None, {**SMALL, **change})


def write_ratings(path):
    """Each of 41 users likes the items that leave the same remainder by 8."""
    random = np.random.RandomState(0)
    rated = {
        f"00{user}": [f"é {8 * item + user % 8}" for item in random.permutation(12)[:10]]
        for user in range(41)
    }
    lines = [f"{user};{item}\n" for user, items in rated.items() for item in items]
    path.write_text("".join(["User;Item\n", *lines]), encoding="utf-8")
    return rated


def best_unseen(predictor, split, user):
    unseen = sorted(set(range(len(split.item_ids))) - set(Catalogue.of(split).rated_by(user)))
    logits = predictor([(user, item) for item in unseen])["logits"].tolist()
    best = sorted(zip(unseen, logits), key=lambda pair: -pair[1])[:10]
    return [
        (split.user_ids[user], place, split.item_ids[item], round(logit, 6))
        for place, (item, logit) in enumerate(best, 1)
    ]


@pytest.mark.ranks(3)
def test_metrics_and_recommendations_are_those_of_one_rank(shared_dir):
    import horovod.tensorflow as hvd

    own = shared_dir / str(hvd.rank())
    own.mkdir()
    rated = write_ratings(own / "ratings.csv")
    task = task_of("ncf", min_ratings=2, eval_negatives=2000)
    data = task.open_data(own / "ratings.csv", False)
    task.params.update(data.derived_params)
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(0)
        features, inputs, _ = task.serving_input_receiver_fn()
        outputs = task.model_fn(features, None, "infer", task.params).predictions
        step = tf.train.get_or_create_global_step()
        start(session)
        tf.train.Saver().save(session, str(own / "model.ckpt"), step)

        def predictor(values):
            return session.run(outputs, {inputs["pairs"]: values})

        with mock.patch.multiple(trained, shard=list, unshard=list):
            alone = task.evaluate(answering(predictor, task, data)).metrics
        rows = [row for user in range(41) for row in best_unseen(predictor, data.held_out, user)]
    with model_of(task, own, data) as model:
        assert task.evaluate(model).metrics == alone
        task.predict(model, None, own)
    if hvd.rank() == 0:
        with (own / "predictions.csv").open(encoding="utf-8") as handle:
            assert list(csv.reader(handle))[1:] == [list(map(str, row)) for row in rows]
    assert [row[:2] for row in rows] == [(user, rank) for user in rated for rank in range(1, 11)]
    assert not any(item in rated[user] for user, _, item, _ in rows)

    (own / "other.csv").write_bytes((own / "ratings.csv").read_bytes().replace(b"007", b"7"))
    with pytest.raises(DataError, match="trained on other data"):
        task.open_data(own / "other.csv", False)


@pytest.mark.ranks(1)
def test_a_job_learns_tastes_that_popularity_misses(shared_dir):
    write_ratings(shared_dir / "ratings.csv")
    flags = ("--steps", 150, "--batch-size", 256, "--set", "min_ratings=5", "learning_rate=0.01")
    run("--model", "ncf", "--data", shared_dir, "--model-dir", shared_dir / "job", *flags)
    metrics = result_in(shared_dir / "job")["metrics"]
    assert metrics["hit_rate"] > 0.7 > 0.3 > metrics["popularity_hit_rate"]
    assert 0 < metrics["ndcg"] <= metrics["hit_rate"]


@pytest.mark.ranks(1)
@pytest.mark.parametrize("sync, factor", [("sgd", 0.01**-0.3), ("averaging", 1)])
def test_the_rate_grows_only_where_adam_gets_sparse_gradients(sync, factor):
    job = spec_of(model="ncf", compressor="topk", sync=sync)
    task, pairs = job.task(), {"user": tf.constant(USERS), "item": tf.constant(ITEMS)}
    tf.train.get_or_create_global_step()
    spec = task.model_fn(pairs, tf.constant(LABELS), "train", {**task.params, **SMALL})
    with tf.Session() as session:
        start(session)
        bias = tf.trainable_variables()[-1]
        before = session.run(bias).copy()
        session.run(spec.train_op)
        # Adam's first step is as long as its learning rate.
        moved = abs(session.run(bias) - before)
    assert moved == pytest.approx(factor * job.params["learning_rate"], rel=0.01)


def test_the_export_knows_an_id_however_its_accents_and_spaces_are_stored():
    ids = ["Jos\xe9", "Vi\u1ec7t", "\ud55c", "\xc5 b"]
    spellings = ["Jose\u0301", "Vi\xea\u0323t", "\u1112\u1161\u11ab", " \u212b\xa0b\u3000"]
    # User n has rated all but item n.
    rated = np.nonzero(1 - np.eye(4))[1].astype(np.int32)
    catalogue = Catalogue(ids, list("0123"), np.arange(0, 13, 3), rated)
    with tf.Graph().as_default(), tf.Session() as session:
        texts = [*ids, *spellings, "Jose", "Jos\xe9!", ""]
        names = tf.constant([*map(str.encode, texts), b"\xff"])
        found = recommend_in_graph(lambda users, items: tf.zeros([4]), catalogue, names, 1)
        session.run(tf.tables_initializer())
        found = session.run(found)
    assert found["known"].tolist() == [True] * 8 + [False] * 4
    assert b"".join(found["items"][:8, 0]) == b"01230123"
