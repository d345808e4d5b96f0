"""Small Estimators as people write them, for gradwire and for `tf.estimator.Estimator` alike.

`params["case"]` names one. `CASES` call `gradwire.estimators.minimize`, unless `params["stock"]`.
`FORMS` never do: they are the ways in which people write a training op.
"""

import os

import horovod.tensorflow as horovod
import numpy as np
import tensorflow.compat.v1 as tf

import gradwire.estimators
import gradwire.tensorflow as hvd
from gradwire.compression import Allgather, TopKCompressor

PARAMS = {"steps": 6, "batch_size": 4, "case": "plain", "start": "", "stock": False}
POINTS = np.random.RandomState(0).randn(12, 3).astype(np.float32)
CLASSES = (POINTS[:, 0] > POINTS[:, 1]).astype(np.int64)
Modes = tf.estimator.ModeKeys

CASES, FORMS = {}, {}


def case(change):
    CASES[change.__name__] = change
    return change


def form(train):
    """It takes a built model, and returns the training op."""

    def build(model):
        model.build_with_everything()
        return model.spec(lambda: train(model))

    FORMS[train.__name__] = build
    return train


def input_fn(mode, params, config):
    """Three batches, so that a job which resumes after three steps is where a stock one starts."""
    assert os.path.basename(config.model_dir) in ("job", "stock")
    data = tf.data.Dataset.from_tensor_slices(({"x": POINTS}, CLASSES))
    if params["case"] == "generator":
        types, shapes = tf.data.get_output_types(data), tf.data.get_output_shapes(data)
        rows = [({"x": point}, kind) for point, kind in zip(POINTS, CLASSES)]
        data = tf.data.Dataset.from_generator(lambda: rows, types, shapes)
    data = data.repeat() if mode == Modes.TRAIN else data.take(11)
    return data.batch(params["batch_size"]).map(lambda x, y: (with_extras(x["x"]), y))


def with_extras(points):
    places = tf.where(points > 0)
    words = tf.SparseTensor(
        places, tf.fill(tf.shape(places)[:1], "up"), tf.shape(points, None, "int64")
    )
    return {"x": points, "words": words}


def serving_input_receiver_fn():
    text = tf.placeholder(tf.string, [None])
    points = tf.io.parse_example(text, {"x": tf.io.FixedLenFeature([3], tf.float32)})["x"]
    return tf.estimator.export.ServingInputReceiver(
        with_extras(points), {"examples": text}, {"raw": {"x": points}}
    )


class Model:
    """A case changes the parts that it is about."""

    def __init__(self, features, labels, mode, params, config):
        self.features, self.labels, self.mode = features, labels, mode
        self.params, self.config, self.is_training = params, config, mode == Modes.TRAIN
        self.step, self.metrics, self.extras = tf.train.get_global_step(), {}, {}
        self.rate = 0.3 * tf.minimum(tf.cast(self.step, tf.float32), 2)

    def dense(self, inputs, units, name, **options):
        def first(shape, dtype, partition_info):
            return tf.constant(np.cos(np.arange(np.prod(shape))), dtype, shape)

        return tf.layers.dense(inputs, units, name=name, kernel_initializer=first, **options)

    def build(self, hidden=None):
        hidden = self.dense(self.features["x"], 4, "body") if hidden is None else hidden
        self.logits = self.dense(tf.tanh(hidden), 2, "head")
        if self.mode != Modes.PREDICT:
            self.loss = tf.losses.sparse_softmax_cross_entropy(self.labels, self.logits)

    def build_with_everything(self):
        """Both kinds of variable, and an embedding with a row for each point."""
        points = self.features["x"]
        table = tf.get_variable(
            "table", initializer=np.sin(np.arange(48, dtype="f")).reshape(-1, 4)
        )
        rows = tf.gather(table, tf.argmin(tf.abs(points[:, :1] - POINTS[:, 0]), 1))
        with tf.variable_scope("", use_resource=True):
            hidden = self.dense(points, 4, "body")
        self.build(hidden + rows)

    def momentum(self):
        return tf.train.MomentumOptimizer(self.rate, 0.5)

    def minimize(self, optimizer=None, loss=None, counts=True, **options):
        optimizer = optimizer or self.momentum()
        loss = self.loss if loss is None else loss
        if not self.params["stock"]:
            return gradwire.estimators.minimize(optimizer, loss, self.params, **options)
        with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
            return optimizer.minimize(loss, self.step if counts else None, options.get("var_list"))

    def spec(self, train=None):
        if self.mode == Modes.PREDICT:
            scores = tf.estimator.export.ClassificationOutput(tf.nn.softmax(self.logits))
            outputs = {"all": tf.estimator.export.PredictOutput({"logits": self.logits})}
            return tf.estimator.EstimatorSpec(
                self.mode,
                {"logits": self.logits},
                export_outputs={**outputs, "serving_default": scores},
                **self.extras,
            )
        metrics = {"mean": tf.metrics.mean(self.logits[:, 0]), **self.metrics}
        train_op = (train or self.minimize)() if self.is_training else None
        return tf.estimator.EstimatorSpec(
            self.mode, loss=self.loss, train_op=train_op, eval_metric_ops=metrics, **self.extras
        )


def model_fn(features, labels, mode, params, config):
    params.pop("steps")  # The next call must not miss it.
    return {**CASES, **FORMS}[params["case"]](Model(features, labels, mode, params, config))


@case
def plain(model):
    model.build()
    return model.spec()


CASES["generator"] = plain


class OwnDescent(tf.train.Optimizer):
    """It makes its own slots, and leaves the step alone."""

    def __init__(self, rate):
        super().__init__(False, "OwnDescent")
        self.rate = rate

    def apply_gradients(self, grads_and_vars, global_step=None, name=None):
        updates = []
        for gradient, weight in grads_and_vars:
            zeros = tf.zeros_initializer()
            past = tf.get_variable(f"{weight.op.name}/past", weight.shape, None, zeros, None, False)
            total = 0.5 * past + gradient
            updates += [weight.assign_sub(self.rate * total), past.assign(total)]
        return tf.group(updates)


@case
def own_optimizer(model):
    def train():
        update = model.minimize(OwnDescent(model.rate))
        with tf.control_dependencies([update]):
            return model.step.assign_add(1) if model.params["stock"] else update

    model.build()
    return model.spec(train)


@case
def own_count(model):
    def train():
        update = model.minimize(OwnDescent(model.rate))
        with tf.control_dependencies([update] if model.params["stock"] else []):
            return tf.group(update, model.step.assign(model.step + 1))

    model.build()
    return model.spec(train)


@case
def counted_in_branches(model):
    class EveryOther(tf.train.GradientDescentOptimizer):
        def apply_gradients(self, pairs, global_step=None, name=None):
            apply, pairs = super().apply_gradients, list(pairs)
            return tf.cond(
                tf.equal(global_step % 2, 0),
                lambda: tf.group(apply(pairs, global_step)),
                lambda: tf.group(global_step.assign_add(1)),
            )

    model.build()
    return model.spec(lambda: model.minimize(EveryOther(model.rate)))


@case
def nobody_counts(model):
    hidden = model.dense(model.features["x"], 4, "body")
    model.build(tf.layers.batch_normalization(hidden, momentum=0.5, training=model.is_training))
    return model.spec(lambda: model.minimize(increments_step=False))


@case
def two_optimizers(model):
    def train():
        first = model.minimize(counts=False, var_list=tf.trainable_variables("body"))
        with tf.control_dependencies([first]):
            penalty = tf.nn.l2_loss(tf.trainable_variables("head/kernel")[0].read_value())
            descent = tf.train.GradientDescentOptimizer(model.rate)
            return model.minimize(descent, penalty, var_list=tf.trainable_variables("head/kernel"))

    model.build()
    return model.spec(train)


@case
def canned(model):
    class Changed(tf.train.AdagradOptimizer):
        def minimize(self, loss, global_step=None, var_list=None):
            optimizer = tf.train.AdagradOptimizer(model.rate)
            return model.minimize(optimizer, loss, global_step is not None, var_list=var_list)

    words = tf.feature_column.categorical_column_with_vocabulary_list("words", ["down", "up"])
    first = tf.constant_initializer([1, 2, -1, 0.5])
    deep = [tf.feature_column.embedding_column(words, 2, initializer=first)]
    estimator = tf.estimator.DNNLinearCombinedClassifier(
        model.config.model_dir,
        [words, tf.feature_column.numeric_column("x", [3])],
        Changed(1.0),
        deep,
        Changed(1.0),
        [2],
    )
    spec = estimator.model_fn(model.features, model.labels, model.mode, model.config)
    if model.is_training:  # Its layers draw their first weights.
        starts = [each.assign(tf.ones_like(each)) for each in tf.trainable_variables("dnn.*kernel")]
        return spec._replace(scaffold=tf.train.Scaffold(init_fn=lambda _, run: run.run(starts)))
    return spec


@case
def frozen_and_normalised(model):
    hidden = model.dense(model.features["x"], 4, "body", trainable=False)
    model.build(tf.layers.batch_normalization(hidden, momentum=0.5, training=model.is_training))
    return model.spec()


@case
def averages_for_evaluation(model):
    def train():
        with tf.control_dependencies([model.minimize()]):
            averages = tf.train.ExponentialMovingAverage(0.9, model.step)
            return averages.apply(tf.trainable_variables())

    model.build()
    if not model.is_training:
        names = tf.train.ExponentialMovingAverage(0.9).variables_to_restore()
        model.extras["scaffold"] = tf.train.Scaffold(saver=tf.train.Saver(names))
    return model.spec(train)


def with_swapped_averages(model):
    from tensorflow.contrib.opt import MovingAverageOptimizer

    with tf.variable_scope("", partitioner=tf.fixed_size_partitioner(2)):
        model.build()
    if not model.is_training:
        return model.spec(), None
    optimizer = MovingAverageOptimizer(tf.train.MomentumOptimizer(model.rate, 0.5), 0.6)
    return model.spec(lambda: model.minimize(optimizer)), optimizer.swapping_saver()


@case
def swapping_saver(model):
    spec, saver = with_swapped_averages(model)
    return spec._replace(scaffold=tf.train.Scaffold(saver=saver))


@case
def own_saver_hook(model):
    class Stopper(tf.train.CheckpointSaverListener):
        def end(self, session, step):
            with open(os.path.join(model.config.model_dir, "notes"), "a") as notes:
                print("ended at", step, file=notes)

    spec, saver = with_swapped_averages(model)
    if saver is None:
        return spec
    hook = tf.train.CheckpointSaverHook(
        model.config.model_dir, save_steps=1, saver=saver, listeners=[Stopper()]
    )
    return spec._replace(scaffold=tf.train.Scaffold(saver=saver), training_chief_hooks=[hook])


@case
def other_names_in_evaluation(model):
    with tf.variable_scope("" if model.is_training else "copy"):
        model.build()
    if not model.is_training:
        names = {each.op.name[len("copy/") :]: each for each in tf.trainable_variables()}
        saver = tf.train.Saver({**names, "global_step": model.step})
        model.extras["scaffold"] = tf.train.Scaffold(saver=saver)
    return model.spec()


@case
def warm_start(model):
    with tf.variable_scope("", use_resource=True):
        hidden = model.dense(model.features["x"], 4, "body")
    model.build(hidden)
    names = {"body/kernel": "body/kernel", "head/kernel": "head/kernel"}
    tf.train.init_from_checkpoint(model.params["start"], names)
    return model.spec()


@case
def scaffold(model):
    fed = tf.placeholder_with_default(0.0, [])
    gain = tf.get_variable("gain", initializer=fed)
    first_gain = tf.Variable(gain.initialized_value(), False, [tf.GraphKeys.LOCAL_VARIABLES])
    model.build(gain * first_gain * model.dense(model.features["x"], 4, "body"))
    spec, doubled = model.spec(), gain.assign(2 * gain)

    def init_fn(scaffold, session):
        assert scaffold.saver is not None
        session.run(doubled)
        with open(os.path.join(model.config.model_dir, "notes"), "a") as notes:
            print("initialised", file=notes)

    start = tf.train.Scaffold(tf.global_variables_initializer(), {fed: 0.4}, init_fn)
    return spec._replace(scaffold=start) if model.is_training else spec


class Noting(tf.train.SessionRunHook):
    """Writes down what it sees."""

    def __init__(self, model):
        self.model, self.rows = model, 0

    def begin(self):
        self.negation = [each.assign(-each) for each in tf.trainable_variables("head")]

    def after_create_session(self, session, coord):
        self.first_step = session.run(self.model.step)
        if not self.model.is_training:
            session.run(self.negation)

    def before_run(self, context):
        return tf.train.SessionRunArgs(self.model.logits)

    def after_run(self, context, values):
        self.rows += len(values.results)

    def end(self, session):
        if not self.model.is_training or self.model.config.is_chief:
            with open(os.path.join(self.model.config.model_dir, "notes"), "a") as notes:
                print(self.model.mode, self.first_step, self.rows, file=notes)


@case
def hooks(model):
    model.build()
    kind = {Modes.TRAIN: "training", Modes.EVAL: "evaluation", Modes.PREDICT: "prediction"}
    stop = [tf.train.StopAtStepHook(num_steps=3)] if model.is_training else []
    model.extras[f"{kind[model.mode]}_hooks"] = [Noting(model), *stop]
    return model.spec()


@case
def fed_by_a_hook(model):
    gain = tf.placeholder_with_default(1.0, [])
    model.build(gain * model.dense(model.features["x"], 4, "body"))
    feed = [tf.train.FeedFnHook(lambda: {gain: 0.5})]
    model.extras.update(training_hooks=feed, evaluation_hooks=feed, prediction_hooks=feed)
    return model.spec()


@case
def keras_metrics_and_tables(model):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["up"], [2.0]), -1.0)
    model.build(table.lookup(tf.sparse.to_dense(model.features["words"], ""))[:, :1] * [[1, 2]])
    if model.mode == Modes.EVAL:
        accuracy = tf.keras.metrics.SparseCategoricalAccuracy()
        accuracy.update_state(model.labels, model.logits)
        area = tf.metrics.auc(model.labels, tf.sigmoid(model.logits[:, 1]))
        model.metrics.update(accuracy=accuracy, area=area)
    return model.spec()


@form
def optimizer_minimize(model):
    return model.minimize(tf.train.AdamOptimizer(model.rate / 10))


@form
def clipped_by_hand(model):
    weights = tf.trainable_variables()
    gradients, norm = tf.clip_by_global_norm(tf.gradients(model.loss, weights), 0.1)
    tf.summary.histogram("norm", tf.check_numerics(norm, "norm"))
    update = OwnDescent(0.3).apply_gradients(zip(gradients, weights))
    return tf.group(update, model.step.assign(model.step + 1))


@form
def optimize_loss(model):
    import tf_slim

    return tf_slim.optimize_loss(model.loss, model.step, 0.3, "Adagrad", clip_gradients=0.1)


@form
def create_train_op(model):
    import tf_slim

    loss = tf_slim.learning.create_train_op(
        model.loss, model.momentum(), clip_gradient_norm=0.1, check_numerics=False
    )
    with tf.control_dependencies([loss]):
        return tf.train.ExponentialMovingAverage(0.9, model.step).apply(tf.trainable_variables())


@form
def keras_optimizer(model):
    optimizer = tf.keras.optimizers.Adam(0.05)
    optimizer.iterations = model.step
    return tf.group(optimizer.get_updates(model.loss, tf.trainable_variables("body")))


@form
def keras_tape(model):
    def loss():
        return tf.reduce_mean(tf.tanh(tf.matmul(model.features["x"], kernel)))

    (kernel,) = tf.trainable_variables("body/kernel")
    with tf.control_dependencies([tf.keras.optimizers.RMSprop(0.05).minimize(loss, [kernel])]):
        return model.step.assign_add(1)


@form
def assigned_with_decay(model):
    """No optimizer at all, and a write that comes before the update."""
    weights, updates = tf.trainable_variables("body|head"), []
    for gradient, weight in zip(tf.tuple(tf.gradients(model.loss, weights)), weights):
        with tf.control_dependencies([gradient]):
            decayed = weight.assign_sub(0.1 * weight.read_value())
        with tf.control_dependencies([decayed]):
            updates.append(weight.assign(weight.read_value() - 0.3 * gradient))
    with tf.control_dependencies(updates):
        return model.step.assign_add(1)


@form
def side_by_side(model):
    """The gradients come first, so that neither update can be seen by the other's."""
    optimizers = {"body": model.momentum(), "table|head": tf.train.AdagradOptimizer(0.3)}
    pairs = {
        optimizer: optimizer.compute_gradients(model.loss, tf.trainable_variables(scope))
        for scope, optimizer in optimizers.items()
    }
    gradients = [pair[0] for each in pairs.values() for pair in each]
    with tf.control_dependencies([tf.group(gradients)]):
        updates = [optimizer.apply_gradients(each) for optimizer, each in pairs.items()]
    with tf.control_dependencies(updates):
        return model.step.assign_add(1)


@form
def one_after_another(model):
    first = model.momentum().minimize(model.loss, var_list=tf.trainable_variables("body"))
    with tf.control_dependencies([first]):
        kernel, bias = tf.trainable_variables("head")
        hidden = tf.matmul(model.features["x"], tf.trainable_variables("body")[0].read_value())
        second = tf.reduce_mean(tf.tanh(tf.matmul(hidden, kernel) + bias))
        return tf.train.AdamOptimizer(0.05).minimize(second, model.step, [kernel, bias])


@form
def towers(model):
    weights = tf.trainable_variables("body|head")
    both = [tf.gradients(loss, weights) for loss in (model.loss, tf.reduce_mean(model.logits))]
    means = [tf.reduce_mean(tf.stack(each), 0) for each in zip(*both)]
    return model.momentum().apply_gradients(zip(tf.tuple(means), weights), model.step)


@form
def inner_gradient(model):
    """As a penalty on the slope, or meta-learning, takes it. It is no update's."""
    (kernel,) = tf.trainable_variables("head/kernel")
    slope = tf.gradients(tf.reduce_sum(kernel**3), kernel)[0]
    return model.momentum().minimize(model.loss + 0.1 * tf.nn.l2_loss(slope), model.step)


@form
def own_loss_scale(model):
    scale = tf.train.experimental.DynamicLossScale(2.0**10, increment_period=2)
    scaling = tf.train.experimental.MixedPrecisionLossScaleOptimizer(model.momentum(), scale)
    return scaling.minimize(model.loss, model.step)


def distributed(model, wrap):
    return (model.momentum() if model.params["stock"] else wrap(model.momentum())).minimize(
        model.loss, model.step
    )


@form
def horovods_optimizer(model):
    return distributed(model, horovod.DistributedOptimizer)


@form
def horovods_sum_by_hand(model):
    pairs = model.momentum().compute_gradients(model.loss)
    if not model.params["stock"]:
        pairs = [(horovod.allreduce(each, op=horovod.Sum), weight) for each, weight in pairs]
        pairs = [(tf.scalar_mul(1 / hvd.size(), each), weight) for each, weight in pairs]
    return model.momentum().apply_gradients(pairs, model.step)


@form
def own_grace(model):
    grace = Allgather(TopKCompressor(0.25))
    return distributed(model, lambda plain: hvd.DistributedOptimizer(plain, grace=grace))


def tpu_spec(model):
    def metrics(logits):
        return {"mean": tf.metrics.mean(logits[:, 0])}

    model.build()
    spec = tf.estimator.tpu.TPUEstimatorSpec
    if model.mode == Modes.PREDICT:
        return spec(model.mode, {"logits": model.logits})
    train_op = model.momentum().minimize(model.loss, model.step) if model.is_training else None
    return spec(model.mode, None, model.loss, train_op, (metrics, [model.logits]))


FORMS["tpu_spec"] = tpu_spec
