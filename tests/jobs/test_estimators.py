"""A job does with an Estimator what `tf.estimator.Estimator` does, also after a resume."""

import csv
import json
import os

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.cli.jobs import result_in
from tests.jobs import estimator_table as table
from tests.jobs import made_estimators as made
from tests.jobs.commands import run
from tests.jobs.test_fine_tuning import copy_without_checkpoint, on_first, saved_in

# Outside of training, these build the graph of the case `plain`.
SERVED_AS_PLAIN = ("own_optimizer", "own_count", "counted_in_branches", "two_optimizers")


def write_start(folder):
    with tf.Graph().as_default(), tf.Session() as session:
        shapes = {"body/kernel": (3, 4), "head/kernel": (4, 2), "small": (2, 2), "narrow": (2, 1)}
        for name, shape in shapes.items():
            tf.Variable(np.random.RandomState(3).randn(*shape).astype(np.float32), name=name)
        session.run(tf.global_variables_initializer())
        return tf.train.Saver().save(session, str(folder / "start"), write_meta_graph=False)


def flags_of(case, folder):
    start = on_first(lambda: write_start(folder))
    settings = ("--set", f"case={case}", f"start={start}")
    return ("--model", table.__file__, "--model-dir", folder / "job", *settings)


def signatures_in(export):
    """For each, its method, its inputs, and what it returns for the table's points."""
    texts = [tf.train.Example() for _ in table.POINTS]
    for text, point in zip(texts, table.POINTS):
        text.features.feature["x"].float_list.value.extend(point)
    given = {tf.string: [text.SerializeToString() for text in texts], tf.float32: table.POINTS}
    found = {}
    with tf.Graph().as_default(), tf.Session() as session:
        loaded = tf.saved_model.load(session, ["serve"], os.fsdecode(export))
        for name, signature in loaded.signature_def.items():
            feeds = {one.name: given[tf.as_dtype(one.dtype)] for one in signature.inputs.values()}
            outputs = session.run({key: one.name for key, one in signature.outputs.items()}, feeds)
            heading = f"{name} {signature.method_name} {sorted(signature.inputs)}"
            found.update({f"{heading} {key}": value for key, value in outputs.items()})
    return found


def assert_agree(found, expected):
    assert set(found) == set(expected)
    for name, value in expected.items():
        if np.asarray(value).dtype == object:
            np.testing.assert_equal(found[name], value, name)
        else:
            np.testing.assert_allclose(found[name], value, 1e-5, 1e-6, err_msg=name)


def notes_in(folder):
    return (folder / "notes").read_text() if (folder / "notes").exists() else None


@pytest.mark.ranks(1)
@pytest.mark.parametrize("case", table.CASES)
@pytest.mark.unoptimized
def test_variables_metrics_predictions_and_signatures_agree(case, shared_dir):
    flags, job, stock = flags_of(case, shared_dir), shared_dir / "job", shared_dir / "stock"
    params = {**table.PARAMS, "case": case, "start": str(shared_dir / "start"), "stock": True}
    config = tf.estimator.RunConfig(str(stock), save_summary_steps=0, log_step_count_steps=None)
    estimator = tf.estimator.Estimator(table.model_fn, config=config, params=params)
    for steps in (3, 6):
        last = 100 if case == "hooks" else steps
        run(*flags, "--steps", last)
        estimator.train(table.input_fn, max_steps=last)
        ours = {name: each for name, each in saved_in(job).items() if "gradwire" not in name}
        assert_agree(ours, saved_in(stock))
        assert result_in(job)["steps"] == steps
        if steps == 6 or notes_in(job):
            metrics = estimator.evaluate(table.input_fn)
            assert metrics.pop("global_step") == steps
            assert_agree(result_in(job)["metrics"], metrics)

    if case in SERVED_AS_PLAIN:
        return
    run("predict", *flags), run("export", *flags)
    with (job / "predictions/predictions.csv").open() as file:
        logits = [json.loads(row["logits"]) for row in csv.DictReader(file)]
    expected = [row["logits"] for row in estimator.predict(table.input_fn)]
    np.testing.assert_allclose(logits, expected, 1e-5, 1e-6)
    export = estimator.export_saved_model(str(stock / "export"), table.serving_input_receiver_fn)
    assert_agree(signatures_in(job / "export"), signatures_in(export))
    assert notes_in(job) == notes_in(stock)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "case, exchange",
    [
        ("warm_start", "--sync updates --compressor topk+sign --ratio 0.5"),
        pytest.param("warm_start", "--sync averaging", marks=pytest.mark.unoptimized),
        pytest.param("swapping_saver", "--sync updates", marks=pytest.mark.unoptimized),
        ("own_count", "--sync adaptive --set sync_change_step=2 --loss-scale 4"),
    ],
)
def test_two_ranks_resume_exactly_and_count_each_step_once(case, exchange, shared_dir):
    check_exact_resume(case, exchange, shared_dir)


def check_exact_resume(case, exchange, shared_dir):
    flags = (*flags_of(case, shared_dir), *exchange.split(), "--checkpoint-every", 3)
    run(*flags, "--model-dir", shared_dir / "whole/job")
    copy_without_checkpoint(6, shared_dir / "whole/job", shared_dir / "job")
    output = run(*flags)
    assert "Resuming" in output
    resumed, whole = result_in(shared_dir / "job"), result_in(shared_dir / "whole/job")
    assert resumed["weights_sha256"] == whole["weights_sha256"]
    assert saved_in(shared_dir / "job")["global_step"] == 6
    if case in ("own_count", "canned"):
        assert len(set(resumed["weights_sha256"])) == 1
    return output


@pytest.mark.ranks(3)
@pytest.mark.unoptimized
def test_hooks_see_all_held_out_examples_once_and_one_rank_is_the_chief(shared_dir):
    flags = flags_of("hooks", shared_dir)
    run(*flags), run("predict", *flags)
    assert notes_in(shared_dir / "job").splitlines() == ["train 0 12", "eval 3 11", "infer 3 11"]


@pytest.mark.ranks(1)
@pytest.mark.parametrize("case", ["canned", "keras"])
@pytest.mark.unoptimized
def test_an_estimator_fn_gives_what_its_estimator_does_and_a_script_can_follow(case, shared_dir):
    job, stock, params = shared_dir / "job", shared_dir / "stock", {**made.PARAMS, "case": case}
    write_start(shared_dir)
    flags = ("--model", made.__file__, "--model-dir", job, "--set", f"case={case}")
    assert "Compression: none" in run(*flags, "--evaluations", 2)
    config = tf.estimator.RunConfig(str(stock), save_summary_steps=0, log_step_count_steps=None)
    estimator = made.estimator_fn(config, params)

    def input_fn(mode, config):
        return made.input_fn(mode, params, config)

    metrics = estimator.train(input_fn, max_steps=6).evaluate(input_fn)
    ours = {name: each for name, each in saved_in(job).items() if "gradwire" not in name}
    assert_agree(ours, saved_in(stock))
    assert metrics.pop("global_step") == 6 and not (job / "keras").exists()
    assert_agree(result_in(job)["metrics"], metrics)
    early, ended, late = map(json.loads, notes_in(job).splitlines())
    assert (early["step"], ended, late["step"]) == (3, {"ended": 6}, 6)
    assert late["loss"] == result_in(job)["metrics"]["loss"] != early["loss"]


@pytest.mark.ranks(2)
@pytest.mark.unoptimized
def test_a_job_says_that_it_uses_the_models_grace_and_resumes_accumulated_steps(shared_dir):
    described = "Allgather(TopKCompressor(0.25), ResidualMemory)"
    output = check_exact_resume("own_grace", "--accumulate 2 --loss-scale 4", shared_dir)
    result = result_in(shared_dir / "job")
    assert f"the model's own {described}" in output and result["compressor"] == described
    assert saved_in(shared_dir / "job")["gradwire_input_place"][0] == 6 * 2 * 2
