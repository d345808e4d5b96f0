"""A user's plain Estimator: its input, its metrics, its export, and what it gets wrong."""

import csv
import json
import shutil
import warnings
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from gradwire.errors import GradwireWarning, UsageError
from gradwire.pipelines.datasets import running
from gradwire.training import held_out
from tests.cli.jobs import result_in
from tests.jobs.commands import run
from tests.jobs.plain_models import PLAIN, RECORDING, write_model
from tests.jobs.test_fine_tuning import copy_without_checkpoint, saved_in
from tests.ranks import run_cli

pytestmark = pytest.mark.unoptimized

SHARDS_ITSELF = [
    ("def input_fn(mode, params):", "def input_fn(mode, params, input_context):"),
    (
        'range(params["count"])',
        'range(params["count"]).shard(input_context.num_input_pipelines, '
        "input_context.input_pipeline_id)",
    ),
]
SHUFFLED = ('range(params["count"])', 'range(params["count"]).shuffle(24).repeat(9)')


def weight_in(folder):
    return float(tf.train.load_variable(str(folder), "weight"))


def warnings_of(*words):
    with mock.patch("gradwire.jobs.console.Console.warn") as warn, warnings.catch_warnings():
        warnings.simplefilter("always", GradwireWarning)
        run(*words)
    return " ".join(call[0][0] for call in warn.call_args_list)


def after(means):
    """The weight under RECORDING."""
    weight = 0.0
    for mean in means:
        weight += weight + mean
    return weight


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("shards_itself", [False, True])
def test_each_example_goes_to_one_rank_and_the_job_ends_with_its_data(
    shared_dir, ranks, shards_itself
):
    flags = write_model(shared_dir, RECORDING, *SHARDS_ITSELF * shards_itself)
    run(*flags, "--steps", 1)
    output = run(*flags, "--steps", 100)
    steps = 12 // ranks
    assert f"data ended at step {steps} of 100" in output
    means = np.arange(24).reshape(steps, -1).mean(1)
    assert weight_in(shared_dir / "job") == pytest.approx(after(means))
    assert result_in(shared_dir / "job")["metrics"]["x"] == 11.5


@pytest.mark.ranks(2)
def test_ranks_with_unequal_shares_end_together_and_epochs_repeat(shared_dir):
    flags = write_model(shared_dir)
    run(*flags, "--epochs", 3, "--set", "count=6")
    assert result_in(shared_dir / "job")["steps"] == weight_in(shared_dir / "job") == 4


@pytest.mark.ranks(2)
def test_a_shuffled_input_and_dropout_resume_exactly(shared_dir):
    dropout = ("reduce_mean(labels)", "reduce_mean(tf.nn.dropout(labels, rate=0.5))")
    model = write_model(shared_dir, RECORDING, SHUFFLED, dropout)[:2]

    def train(name, *flags):
        run(*model, "--model-dir", shared_dir / name, "--checkpoint-every", 7, *flags)
        return weight_in(shared_dir / name)

    whole = train("whole", "--steps", 14)
    assert train("other", "--steps", 14, "--seed", 1) != whole
    copy_without_checkpoint(14, shared_dir / "whole", shared_dir / "replayed")
    assert train("replayed") == whole


@pytest.mark.ranks(2)
def test_a_resumed_job_reads_on_from_a_bookmark(shared_dir):
    flags = write_model(shared_dir, RECORDING, SHUFFLED)
    run(*flags[:2], "--model-dir", shared_dir / "whole", "--steps", 14)
    use, starts = running.Running._use_bookmarks, []

    def marking_once(self, bookmarks, index):
        self._marked_at = -np.inf if index in (10, 11) else np.inf
        use(self, bookmarks, index)
        starts.append(self._count)

    with mock.patch.object(running.Running, "_use_bookmarks", marking_once):
        run(*flags, "--steps", 7)
        starts.clear()
        run(*flags, "--steps", 14)
    assert starts[0] in (9, 10) and weight_in(shared_dir / "job") == weight_in(shared_dir / "whole")


@pytest.mark.ranks(1)
def test_evaluations_do_not_make_a_generator_start_over(shared_dir):
    draws = """
    import random
    import numpy as np

    def draws():
        yield from (np.random.rand() + random.random() for _ in range(40))
    """
    source = ('range(params["count"])', "from_generator(draws, tf.float32, [])")
    flags = write_model(shared_dir, RECORDING, source, more=draws)
    run(*flags, "--steps", 12, "--evaluations", 2)
    run(*flags[:2], "--model-dir", shared_dir / "whole", "--steps", 12)
    assert weight_in(shared_dir / "job") == weight_in(shared_dir / "whole")


@pytest.mark.ranks(1)
@pytest.mark.parametrize("training", ["True", "tf.placeholder_with_default(True, [])"])
@pytest.mark.parametrize("follows_advice", [False, True])
def test_a_moving_average_that_is_never_updated_is_named(shared_dir, training, follows_advice):
    normalised = f"""
    def normalised(values):
        layer, inputs = tf.keras.layers.BatchNormalization(name="norm"), values[:, None]
        outputs = layer(inputs, training={training})
        for update in layer.get_updates_for(inputs) * {follows_advice}:
            tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, update)
        return outputs
    """
    flags = write_model(shared_dir, ("sum(labels)", "sum(normalised(labels))"), more=normalised)
    is_named = "never updates norm/moving_mean," in warnings_of(*flags)
    has_moved = tf.train.load_variable(str(shared_dir / "job"), "norm/moving_mean")[0] > 0
    assert has_moved == follows_advice != is_named


@pytest.mark.ranks(1)
def test_a_long_evaluation_gets_a_warning(shared_dir):
    with mock.patch.object(held_out, "SUSPECT_SECONDS", 0):
        text = warnings_of(*write_model(shared_dir))
    assert text.count("read until it ends") == 1


@pytest.mark.ranks(1)
def test_evaluate_prints_no_figure_of_training_and_its_result_keeps_them(shared_dir):
    flags = write_model(shared_dir)
    trained, evaluated = run(*flags), run("evaluate", *flags)
    for row in ("Ranks", "Median step", "Waited for input"):
        assert row in trained and row not in evaluated
    assert "nearness" in evaluated and result_in(shared_dir / "job")["ranks"] == 1


@pytest.mark.ranks(1)
def test_a_bare_module_may_come_from_the_requirements(shared_dir):
    flags = ("--model", "not_in_sight", "--model-dir", shared_dir / "job")
    with pytest.raises(UsageError, match="There is no model 'not_in_sight'"):
        run(*flags)
    with pytest.raises(UsageError, match="There is no module not_in_sight .* in the stack"):
        run(*flags, "--requirements", shared_dir / "requirements.txt")


def test_a_file_keeps_its_own_flags_and_an_error_shows_its_own_frames(tmp_path):
    own_flags = (
        "import argparse\nfrom absl import flags\nargparse.ArgumentParser().parse_args()\n"
        "flags.DEFINE_string('unit', 'inch', '')\n"
    )
    text = PLAIN.replace('params["count"]', "params[flags.FLAGS.unit]")
    (tmp_path / "mine.py").write_text(own_flags + text)
    job = run_cli("--model", "mine.py", "--np", 1, cwd=tmp_path)
    assert job.returncode == 1 and job.stderr.endswith("KeyError: 'inch'\n")
    assert job.stderr.count('File "') == job.stderr.count('mine.py", line') == 1


@pytest.mark.ranks(1, 3)
def test_metrics_that_are_no_sums_and_predictions_cover_all_examples(shared_dir):
    largest = """
    def largest(values):
        top = tf.Variable(0.0, False, [tf.GraphKeys.LOCAL_VARIABLES])
        return top.value(), top.assign(tf.maximum(top, tf.reduce_max(values)))
    """
    flags = write_model(shared_dir, ("tf.metrics.mean(labels)", "largest(labels)"), more=largest)
    run(*flags, "--steps", 2, "--set", "count=23")
    assert result_in(shared_dir / "job")["metrics"]["x"] == 22
    run("predict", *flags)
    with (shared_dir / "job/predictions/predictions.csv").open() as table:
        assert [float(row["y"]) for row in csv.DictReader(table)] == list(range(0, 46, 2))


@pytest.mark.ranks(1)
@pytest.mark.parametrize("has_receiver", [False, True])
def test_the_export_serves_the_features_or_the_receiver(shared_dir, has_receiver):
    receiver = """
    def serving_input_receiver_fn():
        text = tf.placeholder(tf.string, [None])
        features = {"x": tf.strings.to_number(text)}
        return tf.estimator.export.ServingInputReceiver(features, {"text": text})
    """
    local = (
        "weight * features",
        "weight * tf.Variable(1.0, False, ['local_variables']) * features",
    )
    flags = write_model(shared_dir, local, more=receiver * has_receiver)
    run(*flags), run("export", *flags)
    with tf.Session() as session:
        saved = tf.saved_model.load(session, ["serve"], str(shared_dir / "job/export"))
        signature = saved.signature_def["serving_default"]
        name, values = ("text", ["1", "2.5"]) if has_receiver else ("x", [1, 2.5])
        found = session.run(signature.outputs["y"].name, {signature.inputs[name].name: values})
    assert found.tolist() == [4, 10]


@pytest.mark.ranks(1)
def test_a_folder_runs_no_code_that_the_command_line_does_not_name(shared_dir):
    flags = write_model(shared_dir)
    run(*flags)
    trap, settings = shared_dir / "trap.py", shared_dir / "job/settings.json"
    trap.write_text(f"open({str(shared_dir / 'ran')!r}, 'w')")
    saved = json.loads(settings.read_text())
    grace = {**saved["grace"], "compressor": f"{trap}:Trap"}
    for change, named in [({"model": str(trap)}, ()), ({"grace": grace}, flags[:2])]:
        settings.write_text(json.dumps({**saved, **change}))
        commands = ["train"] if named else ["train", "evaluate", "predict", "export", "estimate"]
        attempts = [(command, *flags[2:]) for command in commands]
        for words in [*attempts, ("--config", settings, "--model-dir", shared_dir / "new")]:
            with pytest.raises(UsageError, match="only code that the command line names"):
                run(*words, *named)
    run("evaluate", *flags)
    settings.write_text(json.dumps({**saved, "model": str(trap), "code": [str(trap)]}))
    with pytest.raises(UsageError, match="only code that the command line names"):
        run("evaluate", *flags[2:])
    assert not (shared_dir / "ran").exists()


@pytest.mark.ranks(1)
def test_the_code_may_move_and_an_edit_is_noticed(shared_dir):
    flags = write_model(shared_dir)
    run(*flags, "--steps", 1)
    for name in ("moved", "edited", "reshaped"):
        (shared_dir / name).mkdir()
    shutil.move(flags[1], shared_dir / "moved/plain.py")
    run("--model", shared_dir / "moved/plain.py", *flags[2:], "--steps", 2)
    edited = write_model(shared_dir / "edited", ('"learning_rate": 1.0', '"learning_rate": 10.0'))
    assert "The code of plain has changed" in warnings_of(*edited[:2], *flags[2:], "--steps", 3)
    assert weight_in(shared_dir / "job") == 12
    reshaped = write_model(shared_dir / "reshaped", ('"count": 24', '"count": 30'))
    with pytest.raises(UsageError, match=r"count=24 \(not 30\)"):
        run(*reshaped[:2], *flags[2:])


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    "old, new, message",
    [
        ("def model_fn", "def modelfn", "nor an estimator_fn. Did you mean modelfn"),
        ("def input_fn(mode, params)", "def input_fn(mode, size)", "takes an argument size"),
        ('.batch(params["batch_size"])', "", "gives single examples"),
        ("return numbers.map(", "return None and numbers.map(", "must return a tf.data.Dataset"),
        ('({"x": x}, x)', "(x, x, x)", "have 3 parts"),
        ("gradwire.estimators.minimize(optimizer, loss, params)", "tf.no_op()", "train alone"),
        (
            "tf.train.GradientDescentOptimizer",
            "tf.keras.optimizers.SGD",
            "takes a tf.train.Optimizer",
        ),
        ('"name": None', '"grace": None', "Take it out of PARAMS"),
        ('"nearness": "max"}', '"nearness": "up"}', 'must be "max" or "min"'),
        ("return numbers.map(", "return numbers.repeat().map(", "repeats for ever in eval mode"),
    ],
)
def test_a_mistake_in_the_file_is_named_before_any_training(shared_dir, old, new, message):
    with pytest.raises(UsageError, match=message):
        run(*write_model(shared_dir, (old, new)), rehearses=True)
    assert not list(shared_dir.glob("job/model.ckpt*"))


NOISY = ("tf.cast(x, tf.float32))", "tf.cast(x, tf.float32) + tf.random.uniform([]), 3)")


@pytest.mark.ranks(2)
def test_an_ensemble_trains_as_its_members_would_alone_and_votes(shared_dir):
    flags = write_model(shared_dir, RECORDING, SHUFFLED, NOISY)
    job, alone = shared_dir / "job", shared_dir / "alone"
    with pytest.raises(UsageError, match="--sweep count: the members get the same batches"):
        run(*flags, "--sweep", "count=24,12")
    said = run(*flags, "--sweep", "learning_rate=1,0.5")
    run(*flags[:2], "--model-dir", alone, "--steps", 2, "--preprocessors", 1)
    run(*flags[:2], "--model-dir", alone, "--steps", 4, "--preprocessors", 1)
    weights = [weight_in(job / f"member-{member}") for member in range(2)]
    assert weights[0] == weight_in(alone) != weights[1]
    assert "nearness, the members' mean" in said
    assert result_in(job)["metrics"]["nearness"] == pytest.approx(3 - np.mean(weights))
    tables = []
    for folder in (job, alone):
        run("predict", *flags[:2], "--model-dir", folder)
        tables.append(np.loadtxt(folder / "predictions/predictions.csv", skiprows=1))
    assert tables[0] == pytest.approx(tables[1] * np.mean(weights) / weights[0], rel=1e-5)


@pytest.mark.ranks(2)
def test_members_with_their_own_seeds_vote_on_the_same_rows_of_a_shuffled_input(shared_dir):
    flags, job = write_model(shared_dir, RECORDING, SHUFFLED), shared_dir / "job"
    run(*flags, "--delivery", "replicate")
    run("predict", *flags[:2], "--model-dir", job)
    table = np.loadtxt(job / "predictions/predictions.csv", skiprows=1)
    weight = np.mean([weight_in(job / f"member-{member}") for member in range(2)])
    assert np.sort(table) == pytest.approx(np.arange(24).repeat(9) * weight, rel=1e-5)


@pytest.mark.ranks(2)
def test_pipeline_and_tune_take_an_input_fn(shared_dir):
    model, digests = write_model(shared_dir, NOISY)[:2], []
    for name in ("local", "all_shared"):
        run("pipeline", *model, "--model-dir", shared_dir / name, "--pipeline", name, "--epochs", 2)
        assert result_in(shared_dir / name)["delivered"] == [24, 24]
        digests.append(result_in(shared_dir / name)["stream_sha256"])
    assert digests[0] == digests[1] and len(set(digests[0])) == 2
    said = run(
        "tune", *model, "--model-dir", shared_dir / "tune", "--seconds", 0.02, "--confirm", 1
    )
    assert "Cores to load" in said and "--np 2 --pipeline" in said


@pytest.mark.ranks(1)
def test_the_data_may_follow_the_global_step_and_share_a_table_with_the_model(shared_dir):
    shared = """
    KEPT = {}

    def following(count):
        start = tf.lookup.KeyValueTensorInitializer([0], [2.0])
        KEPT["table"] = tf.lookup.StaticHashTable(start, -1)
        return tf.data.Dataset.from_tensors(tf.train.get_global_step() + 1).repeat(count)
    """
    source = ('tf.data.Dataset.range(params["count"])', 'following(params["count"])')
    loss = ("-weight +", '-weight * labels[0] * KEPT["table"].lookup(tf.constant(0)) +')
    flags = write_model(shared_dir, source, loss, more=shared)
    run(*flags, "--steps", 2), run(*flags, "--steps", 3)
    assert weight_in(shared_dir / "job") == 2 * (1 + 1 + 3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "more", ["--sync averaging", "--compressor auto", "--precision fp16 --loss-scale 8"]
)
def test_the_flags_of_the_exchange_reach_minimize(shared_dir, more):
    run(*write_model(shared_dir), *more.split())
    assert weight_in(shared_dir / "job") == 4
    saved = tf.train.list_variables(str(shared_dir / "job"))
    settings = json.loads((shared_dir / "job/settings.json").read_text())
    assert any("loss_scale" in name for name, _ in saved) == ("fp16" in more)
    assert bool(settings["auto_reason"]) == ("auto" in more)


@pytest.mark.ranks(2)
def test_variables_that_follow_a_ranks_examples_resume_exactly_whenever_it_saves(shared_dir):
    centred = """
    def centred(values):
        centre = tf.get_variable("centre", initializer=0.0, trainable=False, use_resource=True)
        before = centre.read_value()
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, centre.assign(before / 2 + values[0]))
        normalised = tf.layers.batch_normalization(
            values[:, None], training=True, renorm=True, renorm_momentum=0.5, momentum=0.5
        )
        return tf.tanh(values / 9 - before / 9) + tf.sin(normalised[:, 0])
    """
    change = ("reduce_mean(labels)", "reduce_mean(centred(labels))")
    flags = write_model(shared_dir, RECORDING, change, more=centred)
    run(*flags, "--steps", 3, "--checkpoint-every", 1), run(*flags, "--steps", 6)
    run(*flags[:2], "--model-dir", shared_dir / "whole", "--steps", 6)
    resumed, whole = saved_in(shared_dir / "job"), saved_in(shared_dir / "whole")
    del resumed["gradwire_input_place"], whole["gradwire_input_place"]
    np.testing.assert_equal(resumed, whole)
    means = np.arange(24).reshape(6, 4).mean(1)
    expected = means @ 0.5 ** np.arange(6, 0, -1)
    assert whole["batch_normalization/moving_mean"] == pytest.approx([expected])
