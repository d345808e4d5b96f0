"""`--init-from` with another head or other ids, and a recommender in service."""

import contextlib
import csv
import io
import shutil
import warnings

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group
from gradwire.errors import DataError, GradwireWarning, UsageError
from tests.graph_helpers import from_all_ranks
from tests.jobs.commands import run
from tests.jobs.plain_models import write_model
from tests.jobs.served import served

pytestmark = pytest.mark.unoptimized

NCF = (
    "--model",
    "ncf",
    "--batch-size",
    16,
    "--set",
    "min_ratings=2",
    "eval_negatives=5",
    "top_k=4",
)
USERS = ["ann", "=1+1", "Zoë", "007", "7", "all but two"]


def on_first(function):
    return from_all_ranks(function() if Group().rank == 0 else None)[0]


def copy_without_checkpoint(step, source, target):
    """Every rank calls it. The copy is that of a job that was killed before it saved `step`."""
    left_out = shutil.ignore_patterns(f"model.ckpt-{step}.*", "checkpoint", "result.json")
    on_first(lambda: shutil.copytree(source, target, ignore=left_out))


def saved_in(folder):
    reader = tf.train.load_checkpoint(str(folder))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def write_ratings(path, users, items=12):
    """Returns each user's items."""
    rated = {
        user: [f"sku {item}" for item in np.random.RandomState(len(user)).permutation(items)]
        [: items - 2 if " " in user else 5]
        for user in users
    }  # fmt: skip
    if Group().rank == 0:
        with path.open("w", encoding="utf-8", newline="") as file:
            rows = [(user, item) for user in rated for item in rated[user]]
            csv.writer(file).writerows([("user", "item"), *rows])
    from_all_ranks(None)
    return rated


def predicted(folder):
    with (folder / "predictions" / "predictions.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    users = dict.fromkeys(row["user"] for row in rows)
    return {user.lstrip("'"): [row for row in rows if row["user"] == user] for user in users}


@pytest.mark.ranks(1)
def test_the_export_recommends_by_id_what_predict_does_without_the_ratings(shared_dir):
    ratings, job = shared_dir / "ratings.csv", shared_dir / "job"
    rated = write_ratings(ratings, USERS)
    run(*NCF, "--data", ratings, "--steps", 5, "--model-dir", job)
    on_first(ratings.unlink)
    with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()) as warned:
        warnings.simplefilter("always", GradwireWarning)
        said = run("predict", "--model-dir", job, "--user", *USERS, "stranger")
    assert "stranger,1,sku" in said
    assert "'stranger' is unknown" in "".join(from_all_ranks(warned.getvalue()))
    for _ in range(2):
        run("export", "--model-dir", job, "--serving")
    assert sorted(path.name for path in (job / "serving").iterdir()) == ["1", "2"]
    users = np.array([user.encode() for user in [*USERS, "stranger"]])
    found = on_first(lambda: served(job / "serving/2", "recommend", users=users))
    expected = predicted(job)
    assert found["known"].tolist() == [True] * len(USERS) + [False]
    for (user, rows), items, scores in zip(expected.items(), found["items"], found["scores"]):
        assert [item.decode() for item in items if item] == [row["item"] for row in rows]
        assert scores[: len(rows)] == pytest.approx(
            [float(row["score"] or 0) for row in rows], abs=1e-5
        )
        assert not {row["item"] for row in rows} & set(rated.get(user, ()))
    raters = [sum(row["item"] in each for each in rated.values()) for row in expected["stranger"]]
    everyone = [sum(f"sku {item}" in each for each in rated.values()) for item in range(12)]
    assert raters == sorted(everyone, reverse=True)[:4]
    scored = on_first(lambda: served(job / "serving/2", pairs=np.zeros((3, 2), np.int32)))
    assert scored["logits"].shape == (3,)


@pytest.mark.ranks(1)
def test_grown_ratings_keep_each_ids_row(shared_dir):
    old, new = shared_dir / "old", shared_dir / "new"
    before = write_ratings(shared_dir / "old.csv", USERS)
    run(*NCF, "--data", shared_dir / "old.csv", "--steps", 5, "--model-dir", old)
    after = write_ratings(shared_dir / "new.csv", ["0", *USERS[1:], "bo"], 15)
    grown = (*NCF, "--data", shared_dir / "new.csv", "--steps", 0, "--seed", 1)
    with pytest.raises((UsageError, DataError), match="--init-from"):
        run(*grown[:-2], "--model-dir", old)
    assert "5 user(s) matched by id, 2 new" in run(*grown, "--init-from", old, "--model-dir", new)
    for role, ids_of in (("user", set), ("item", lambda rated: set(sum(rated.values(), [])))):
        rows = [
            dict(zip(sorted(ids_of(rated), key=lambda name: (len(name), name)), table))
            for rated, folder in ((before, old), (after, new))
            for table in [saved_in(folder)[f"neumf/{role}_embeddings/factors"]]
        ]
        for name, row in rows[1].items():
            same = [other for other in rows[0] if np.array_equal(rows[0][other], row)]
            assert same == [name] * (name in rows[0])

    (old / "ids.npz").unlink()
    shutil.rmtree(new)
    with pytest.raises(UsageError, match="no ids to match by"):
        run(*grown, "--init-from", old, "--model-dir", new)
    run("predict", "--model-dir", old, "--user", "ann")
    assert len(predicted(old)["ann"]) == 4
    run("--model-dir", old)
    assert (old / "ids.npz").exists()


LAYERED = """
def layers(values, params):
    frozen, head = params["name"] or (False, "head")
    shift = tf.get_variable("shift", initializer=0.0, trainable=False)
    body = tf.layers.dense(values[:, None] + shift, 3, name="body", trainable=not frozen)
    return tf.layers.dense(tf.layers.dense(body, 3, name="neck"), 1, name=head)

def averaged(train_op):
    with tf.control_dependencies([train_op]):
        return tf.train.ExponentialMovingAverage(0.5, name="average").apply()
"""
WITH_LAYERS = [
    ("-weight + 0 * tf.reduce_sum(labels)", "1e-3 * tf.reduce_mean(layers(labels, params))"),
    ('tf.get_variable("weight", initializer=0.0)', "tf.constant(0.0)"),
]


@pytest.mark.ranks(1)
def test_frozen_layers_are_taken_and_a_new_head_may_have_a_new_name(shared_dir):
    shifted = ("initializer=0.0, trainable", "initializer=7.0, trainable")
    first = write_model(shared_dir, *WITH_LAYERS, shifted, more=LAYERED, name="first.py")
    run(*first, "--seed", 5)
    averages = ("train_op=train_op", "train_op=averaged(train_op)")
    model = write_model(shared_dir, *WITH_LAYERS, averages, more=LAYERED)[:2]
    start = ("--init-from", shared_dir / "job", "--steps", 0, "--set")
    said = run(*model, *start, 'name=[true, "new_head"]', "--model-dir", shared_dir / "tuned")
    assert "Took 5 of 7 weights" in said and "starts anew: new_head/kernel (not there)" in said
    source, tuned = saved_in(shared_dir / "job"), saved_in(shared_dir / "tuned")
    for name in ("shift", "body/kernel", "body/bias", "neck/kernel"):
        np.testing.assert_array_equal(tuned[name], source[name])
    np.testing.assert_array_equal(tuned["neck/kernel/average"], source["neck/kernel"])

    # A new layer below those of the checkpoint is no head, and a frozen one would stay random.
    for name, frozen, layer in (("body", "false", "other"), ("head", "true", "fixed")):
        old = 'name="body"' if name == "body" else "name=head"
        new = f'name="{layer}"' + (", trainable=False" if name == "head" else "")
        model = write_model(shared_dir, *WITH_LAYERS, (old, new), more=LAYERED, name=f"{layer}.py")
        with pytest.raises(UsageError, match=f"it has no variable {layer}/kernel"):
            run(*model[:2], *start, f'name=[{frozen}, "head"]', "--model-dir", shared_dir / layer)


@pytest.mark.ranks(1)
def test_a_rate_starts_anew_and_so_does_a_head_that_has_its_outputs_first(shared_dir):
    head = """
    def head(outputs):
        kernel = tf.get_variable("head/kernel", [outputs, 5])
        return tf.reduce_sum(kernel) + tf.reduce_sum(tf.get_variable("head/bias", [outputs]))
    """
    rate = (
        'Optimizer(params["learning_rate"])',
        'Optimizer(tf.Variable(params["learning_rate"], False))',
    )
    loss = ("0 * tf.reduce_sum(labels)", 'head(params["count"] // 8)')
    flags = write_model(shared_dir, rate, loss, more=head)
    run(*flags)
    start = ("--init-from", shared_dir / "job", "--model-dir", shared_dir / "tuned")
    said = run(*flags[:2], *start, "--set", "learning_rate=0.25", "count=16")
    assert "starts anew: head/kernel (there (3, 5), here (2, 5))" in said
    assert saved_in(shared_dir / "tuned")["weight"] == 4 + 4 * 0.25
