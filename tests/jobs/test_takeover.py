"""A `model_fn` without a word of gradwire trains on all ranks as it would alone on all batches."""

import re

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import gradwire.estimators
import gradwire.tensorflow as hvd
from gradwire.collectives.group import EXCHANGES, Group
from gradwire.errors import UsageError
from gradwire.graphs import upstream
from gradwire.pipelines.layout import Split
from gradwire.pipelines.transport.feed import Feed
from gradwire.training.graph import TrainingGraph
from gradwire.training.input_fn import InputFn
from gradwire.training.task import Task
from tests.graph_helpers import from_all_ranks
from tests.jobs import estimator_table as table
from tests.jobs.commands import run
from tests.jobs.plain_models import write_model

BATCH, STEPS = 2, 4
TOP_K = {"compressor": "topk", "compress_ratio": 0.25}
CONFIG = tf.estimator.RunConfig("job")


class Table(Task):
    def __init__(self, model, **params):
        super().__init__({**table.PARAMS, "batch_size": BATCH, "seed": 0, "data": None, **params})
        self.build = table.FORMS.get(model, model)

    def input_fn(self, mode, params):
        return table.input_fn(mode, params, CONFIG)

    def model_fn(self, features, labels, mode, params):
        return self.build(table.Model(features, labels, mode, params, CONFIG))


def with_train_op(train):
    def build(model):
        model.build_with_everything()
        return model.spec(lambda: train(model))

    return build


def values_in(session):
    theirs = [each for each in tf.global_variables() if "gradwire" not in each.name]
    return session.run({each.op.name: each for each in theirs})


def trained_alone(model, batches):
    """By TensorFlow, on batches as large as so many of a rank's."""
    task = Table(model, stock=True, batch_size=BATCH * batches)
    with tf.Graph().as_default(), tf.Session() as session:
        tf.train.create_global_step()
        batch = tf.data.make_one_shot_iterator(task.input_fn("train", task.params)).get_next()
        train_op = task.model_fn(*batch, "train", task.params).train_op
        session.run(tf.global_variables_initializer())
        for _ in range(STEPS):
            session.run(train_op)
        return values_in(session)


def graph_of(task):
    split = Split(Group().size)
    return TrainingGraph(task, Feed(InputFn(task, "train", split).open(), split), Group())


def trained(model, accumulate=1, prefers_own_grace=False, **params):
    """By a job's graph. Returns the variables, and what each step has fetched."""
    task, runs = Table(model, **{"stock": False, **params}), []
    task.accumulate, task.prefers_own_grace = accumulate, prefers_own_grace
    with tf.Graph().as_default(), tf.Session() as session:
        graph = graph_of(task)
        with tf.control_dependencies([graph.fetches["train"]]):
            afterwards = graph.global_step.read_value()  # A skipped op would leave it no value.
        session.run(tf.global_variables_initializer())
        graph.state.announce_restore(session)
        tf.train.start_queue_runners(session)
        while sum(each["is_counted"] for each in runs) < STEPS:
            for _ in range(accumulate - 1):
                session.run(graph.early_fetches, graph.early_feeds)
            runs.append(session.run({**graph.fetches, "more": [graph.summaries, afterwards]}))
        return values_in(session), runs


def assert_close(found, expected):
    assert set(found) == set(expected), set(found) ^ set(expected)
    assert found["global_step"] == STEPS
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, 2e-4, 2e-6, err_msg=name)


def assert_same(found, expected):
    np.testing.assert_equal(found, expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("form", table.FORMS)
def test_two_ranks_train_as_one_would_on_both_batches(form):
    found, _ = trained(form, grace={"compressor": "none"}, stock=form == "optimizer_minimize")
    assert_same(*from_all_ranks(found))
    if hvd.rank() == list(table.FORMS).index(form) % 2:
        assert_close(found, trained_alone(form, 2))


@pytest.mark.ranks(1)
@pytest.mark.parametrize("form", [name for name in table.FORMS if "horovod" not in name])
def test_a_step_that_overflows_changes_nothing(form):
    """Three batches repeat, so a step that skips all three leaves the job where it was."""

    def build(model):
        calls = iter(range(99))
        factor = tf.py_func(lambda: np.float32(np.nan if 0 < next(calls) < 4 else 1), [], "float32")
        model.features = {"x": model.features["x"] * tf.reshape(factor, [])}
        return table.FORMS[form](model)

    found, runs = trained(build, loss_scale=1024, batch_size=4, stock=True)
    assert [each["is_counted"] for each in runs] == [True] + [False] * 3 + [True] * 3
    expected = trained_alone(form, 2)
    for name in ("current_loss_scale", "good_steps"):
        assert (found.pop(name, None) is None) == (expected.pop(name, None) is None)
    assert_close(found, expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "params",
    [
        {"grace": TOP_K, "loss_scale": "dynamic"},
        {"grace": {**TOP_K, "compressor": "topk+sign"}, "sync": "updates"},
        {"sync": "adaptive", "sync_change_step": 2, "sync_alpha": 0.5, "loss_scale": 8},
    ],
)
def test_the_weights_are_those_of_minimize_to_the_last_bit(params):
    (found, runs), (expected, given) = (
        trained("optimizer_minimize", stock=stock, **params) for stock in (True, False)
    )
    assert_same(found, expected)
    assert [each["loss"] for each in runs] == [each["loss"] for each in given]
    assert runs[-1]["traffic"] == given[-1]["traffic"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sync", ["averaging", "updates"])
def test_an_update_by_hand_reads_the_weights_that_the_rule_has_left(sync):
    """Without momentum and at every step, both rules come to the same as one large batch."""

    def descend(model):
        weights = tf.trainable_variables("body|head")
        pairs = zip(tf.tuple(tf.gradients(model.loss, weights)), weights)
        updates = [each.assign(0.9 * each - 0.3 * gradient) for gradient, each in pairs]
        with tf.control_dependencies(updates):
            return tf.group(model.step.assign_add(1))

    def by_minimize(model):
        class Descent(tf.train.Optimizer):
            def apply_gradients(self, pairs, global_step=None, name=None):
                return tf.group([each.assign(0.9 * each - 0.3 * new) for new, each in pairs])

        weights = tf.trainable_variables("body|head")
        return model.minimize(Descent(False, "Descent"), var_list=weights)

    params = {"sync": sync, "sync_alpha": 1.0}
    found, _ = trained(with_train_op(descend), **params)
    if sync == "updates":
        assert_close(found, trained_alone(with_train_op(descend), 2))
    else:
        assert_close(found, trained(with_train_op(by_minimize), **params)[0])


@pytest.mark.ranks(2)
def test_the_models_own_grace_holds_unless_a_compressor_is_given():
    def by_minimize(model):
        optimizer = hvd.DistributedOptimizer(model.momentum(), grace=grace)
        return gradwire.estimators.minimize(optimizer, model.loss, model.params)

    grace, dense = table.Allgather(table.TopKCompressor(0.25)), {"compressor": "none"}
    expected, runs = trained("horovods_optimizer", grace=TOP_K)
    for model in ("own_grace", with_train_op(by_minimize)):
        found, own_runs = trained(model, grace=dense, prefers_own_grace=True)
        assert_same(found, expected)
        assert own_runs[0]["traffic"] == runs[0]["traffic"]
    assert not np.allclose(expected["body/kernel"], trained_alone("own_grace", 2)["body/kernel"])


@pytest.mark.ranks(2)
def test_horovods_fp16_counts_as_the_models_own_and_no_second_exchange_is_left():
    def train(model):
        optimizer = hvd.DistributedOptimizer(model.momentum(), compression=hvd.Compression.fp16)
        return optimizer.minimize(model.loss, model.step)

    task = Table(with_train_op(train))
    task.prefers_own_grace = True
    graph = graph_of(task)
    assert "FP16" in graph.leading.grace.describe()
    exchanges = [op for op in tf.get_default_graph().get_operations() if op.type in EXCHANGES]
    assert exchanges and all("gradwire" in op.name for op in exchanges)


@pytest.mark.ranks(2)
def test_noise_on_the_gradient_is_the_same_on_all_ranks():
    def train(model):
        pairs = model.momentum().compute_gradients(model.loss, tf.trainable_variables("head"))
        noisy = [(each + tf.random.normal(each.shape), weight) for each, weight in pairs]
        return model.momentum().apply_gradients(noisy, model.step)

    assert_same(*from_all_ranks(trained(with_train_op(train))[0]))


@pytest.mark.ranks(1)
@pytest.mark.parametrize("is_resource", [False, True])
def test_a_lone_rank_adds_up_a_row_that_is_looked_up_four_times(is_resource):
    def build(model):
        table = tf.get_variable("table", initializer=tf.zeros([3, 1]), use_resource=is_resource)
        loss = tf.reduce_sum(tf.gather(table, [0] * 4))
        clipped, _ = tf.clip_by_global_norm(tf.gradients(loss, [table]), 1.0)
        op = tf.train.GradientDescentOptimizer(1.0).apply_gradients(zip(clipped, [table]))
        return tf.estimator.EstimatorSpec("train", loss=loss, train_op=op)

    np.testing.assert_allclose(trained(build, stock=True)[0]["table"], [[-STEPS], [0], [0]])


@pytest.mark.ranks(2)
def test_the_update_gets_the_mean_of_a_ranks_own_numbers():
    def train(model):
        rate = tf.get_variable("rate", initializer=0.1, trainable=False)
        rows = tf.size(tf.where(model.features["x"] > 0), out_type=tf.int64)
        pairs = model.momentum().compute_gradients(model.loss, tf.trainable_variables("head"))
        pairs = [(each / tf.cast(1 + rows, tf.float32), weight) for each, weight in pairs]
        with tf.control_dependencies([tf.train.AdamOptimizer(rate).apply_gradients(pairs)]):
            return rate.assign(model.loss / 9)

    first, second = from_all_ranks(trained(with_train_op(train))[0])
    assert first.pop("rate") != second.pop("rate")
    assert_same(first, second)


@pytest.mark.ranks(1)
def test_an_update_that_a_hook_could_run_is_refused():
    def build(model):
        model.build()
        model.momentum().minimize(model.loss, var_list=tf.trainable_variables("head"))
        spec = model.spec(lambda: model.momentum().minimize(model.loss))
        return spec._replace(training_hooks=[tf.train.SessionRunHook()])

    with pytest.raises(UsageError, match="update of head/bias:0 that its train_op does not run"):
        graph_of(Table(build))


@pytest.mark.ranks(2)
@pytest.mark.unoptimized
def test_under_accumulation_a_hook_feeds_each_batch_and_fetches_once_in_a_step(shared_dir):
    hook = """
    class Watch(tf.train.SessionRunHook):
        def __init__(self, *tensors):
            self.gradient, self.factor = tensors

        def before_run(self, context):
            return tf.train.SessionRunArgs(self.gradient, {self.factor: 3.0})

        def after_run(self, context, values):
            print("gradient", values.results)
    """
    own = """factor = tf.placeholder_with_default(1.0, [])
    pairs = optimizer.compute_gradients(factor * loss)
    train_op = optimizer.apply_gradients(pairs)"""
    changes = [
        ("train_op = gradwire.estimators.minimize(optimizer, loss, params)", own),
        ("=train_op)", "=train_op, training_chief_hooks=[Watch(pairs[0][0], factor)])"),
    ]
    said = run(*write_model(shared_dir, *changes, more=hook), "--accumulate", 3, "--steps", 2)
    assert re.findall(r"gradient (\S+)\n", said) == ["-2.0"] * 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stock", [True, False])
def test_accumulated_batches_are_one_large_batch_and_send_once(stock):
    found, runs = trained("optimizer_minimize", 3, stock=stock, loss_scale=4)
    assert_close(found, trained_alone("optimizer_minimize", 6))
    assert len(runs) == STEPS


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stock", [True, False])
def test_an_early_batch_moves_the_statistics_draws_anew_and_touches_no_link(stock):
    def build(model):
        seen = tf.get_variable("seen", initializer=0.0, trainable=False)
        drawn = tf.get_variable("drawn", initializer=[0.0] * 2, trainable=False)
        draw = tf.random.uniform([]) + 0 * model.features["x"][0, 0]
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, seen.assign_add(1 + 0 * draw))
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, drawn.assign(tf.stack([drawn[1], draw])))
        model.build()
        return model.spec()

    found, _ = trained(build, 3, stock=stock, loss_scale=4)
    assert found["seen"] == 3 * STEPS and len(set(found["drawn"])) == 2
    task = Table(build, stock=stock)
    task.accumulate = 3
    graph = graph_of(task)
    fed = {each.op for each in graph.early_feeds}
    early = upstream([graph.early_fetches["train"]], stop_at=fed.__contains__)
    assert not any(op.type in EXCHANGES for op in early)


def from_the_rows(model):
    (rows,) = [op for op in tf.get_default_graph().get_operations() if op.name == "GatherV2"]
    gradient = tf.gradients(model.loss, rows.outputs[0])[0]
    return tf.scatter_sub(tf.trainable_variables("table")[0], rows.inputs[1], gradient)


def if_its_loss_is_finite(model):
    pairs = model.momentum().compute_gradients(model.loss, tf.trainable_variables("head"))
    descent = tf.train.GradientDescentOptimizer(0.1)
    return tf.cond(tf.is_finite(model.loss), lambda: descent.apply_gradients(pairs), tf.no_op)


def beside_centers(model):
    centers = tf.get_variable("centers", initializer=[0.0] * 3)
    moved = centers.assign_add(tf.reduce_mean(model.features["x"], 0))
    return tf.group(model.momentum().minimize(model.loss), moved)


def in_a_branch(model):
    descent = tf.train.GradientDescentOptimizer(0.1)
    loss = lambda: tf.nn.l2_loss(tf.trainable_variables("head/kernel")[0] * 2)  # noqa: E731
    return tf.cond(model.step > 0, lambda: tf.group(descent.minimize(loss())), tf.no_op)


def with_its_squares(model):
    (bias,) = tf.trainable_variables("head/bias")
    (gradient,) = tf.gradients(model.loss, bias)
    return bias.assign_sub(hvd.allreduce(gradient) / tf.sqrt(hvd.allreduce(gradient**2)))


def with_one_left_out(model):
    pairs = model.momentum().compute_gradients(model.loss, tf.trainable_variables("head"))
    return model.momentum().apply_gradients([(hvd.allreduce(pairs[0][0]), pairs[0][1]), pairs[1]])


def with_its_own_rule(model):
    return hvd.DistributedOptimizer(model.momentum(), exchange="updates").minimize(model.loss)


def twice(model):
    return tf.group([model.momentum().minimize(loss) for loss in (model.loss, -model.loss)])


def without_a_gradient(model):
    return tf.trainable_variables("head/bias")[0].assign_add([1.0, 1.0])


REFUSED = {
    from_the_rows: "updates table:0 from values of one rank",
    if_its_loss_is_finite: "updates head/bias:0 from values of one rank",
    beside_centers: "updates centers:0 from values of one rank",
    in_a_branch: "gradient of head/kernel:0 inside a tf.cond",
    with_its_squares: "head/bias:0 would be exchanged twice",
    with_one_left_out: "but not that of head/bias:0",
    with_its_own_rule: "table:0 would be exchanged twice",
    twice: "Two optimizers train table:0, so --sync updates",
    without_a_gradient: "trains no variable, such as head/bias:0,",
    table.one_after_another: "--accumulate cannot add up a gradient",
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", [each.__name__ for each in REFUSED])
def test_what_is_not_exchanged_exactly_once_is_refused_by_name(name):
    (train,) = [each for each in REFUSED if each.__name__ == name]
    task = Table(with_train_op(train), sync="updates" if train is twice else "sgd")
    task.accumulate = 2
    with pytest.raises(UsageError, match=REFUSED[train]):
        graph_of(task)
