"""Builds a task's training graph: its input, its model, and the edits that make a step safe."""

import functools
import os
from typing import Any, Dict, List, Optional, Set, Tuple

import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.collectives.group import Group
from gradwire.collectives.stop_vote import StopVote
from gradwire.errors import UsageError, warn
from gradwire.graphs import (
    downstream,
    followers,
    is_write,
    op_of,
    per_graph,
    session_config,
    upstream,
    written_by,
)
from gradwire.models.randomness import follow_key, is_draw
from gradwire.pipelines.transport.feed import Feed
from gradwire.rank_state import rank_state
from gradwire.runtime.cores import threads_per_rank
from gradwire.runtime.environment import without_defaults
from gradwire.runtime.gpus import gpu_for_rank
from gradwire.sparse import values_of
from gradwire.training import datasets, global_step
from gradwire.training.batch_count import BatchCount
from gradwire.training.minimization import Minimizations
from gradwire.training.model_hooks import has_hooks
from gradwire.training.moving_statistics import never_updated, updates_if
from gradwire.training.task import Task
from gradwire.training.training_input import training_input


class TrainingGraph:
    """Built in the default graph."""

    def __init__(self, task: Task, feed: Feed, group: Group) -> None:
        self._seed, self._group = task.params["seed"], group
        self._may_run_dry = task.defines("input_fn")
        datasets.seed_everything(self._seed)
        self.global_step = tf.train.get_or_create_global_step()
        self.input = training_input(task, feed)
        built = per_graph(Minimizations)
        built.batches = self.batches = task.accumulate
        self.spec = datasets.build_model(
            task, self.input.features, self.input.labels, datasets.Modes.TRAIN
        )
        self.state = rank_state()
        self.minimizations = built.run_by(self.spec.train_op)
        self.leading = self.minimizations[0]
        """It counts the steps, and its loss is the one that is reported."""
        self.unsaved_draws: List[tf.Operation] = []
        self.vote: Optional[StopVote] = None
        self.early_fetches: Dict[str, Any] = {}
        self.early_feeds: Dict[tf.Tensor, Any] = {}
        """Under `--accumulate`, the run of each batch of a step but the last."""

        # Each edit takes the op to run, and returns the one to run from then on: a new op, or the
        # same one if the edit only rewires what it depends on.
        edits = [self._count_once, self._key_draws, self._split_off_batches, self._add_vote]
        op = self.spec.train_op
        for edit in edits:
            op = edit(op)

        traffic = [(*each.step.traffic, each.row_bytes) for each in self.minimizations]
        sent, *others = (functools.reduce(tf.add, counts) for counts in zip(*traffic))
        self.fetches = {
            "train": op,
            "loss": self.leading.loss,
            "is_counted": self.leading.is_counted,
            "has_heard_notice": self.leading.has_heard_notice,
            "traffic": (sent, *others),
            "input": self.input.fetches,
        }
        scaler = self.leading.descent.scaler
        self.skipped_steps = scaler.skipped_steps if scaler else tf.constant(0)
        self.summaries = self._summaries(sent)
        self.config, self.options = _step_config(may_block=self.state.is_asynchronous)
        self.weights = sorted(tf.trainable_variables(), key=lambda variable: variable.name)

    def warn_of_idle_statistics(self) -> None:
        idle = never_updated(self.fetches["train"])
        if idle and self._group.rank == 0:
            warn(
                f"Training never updates {idle[0]}, so evaluation and export use its first value. "
                "Keras layers keep their updates to themselves: group layer.get_updates_for(inputs)"
                " into train_op, or add them to tf.GraphKeys.UPDATE_OPS before gradwire's minimize."
            )

    def _count_once(self, op: tf.Operation) -> tf.Operation:
        """Has the global step rise by one after the update, whoever counts it in `op`."""
        count, counted = self.leading.increment, self.leading.step.op
        if count is None:
            applied = self.leading.step.applied
            updated = tf.group(op, updates_if(self.leading.descent.means.in_each_batch(applied)))
            op = counted = count = global_step.count_after(updated, self.leading.is_counted)
        global_step.keep_one_count(op_of(op), count, counted)
        return op

    def _key_draws(self, op: tf.Operation) -> tf.Operation:
        """Makes dropout and the like follow the count of batches, which a checkpoint holds."""
        draws = sorted(filter(is_draw, upstream([op_of(op)])), key=lambda draw: draw.name)
        if not draws:
            return op
        batches = BatchCount(self._seed)
        # Noise on the mean gradient would drive the ranks apart unless all drew the same.
        shared = self._draws_of_the_update(draws)
        for draw in draws:
            if not follow_key(draw, batches.shared_key if draw in shared else batches.key):
                self.unsaved_draws.append(draw)
        return batches.advance_after(op)

    def _draws_of_the_update(self, draws: List[tf.Operation]) -> Set[tf.Operation]:
        pairs = [pair for each in self.minimizations for pair in each.descent.pairs]
        later = set(draws) - upstream(values_of(gradient).op for gradient, _ in pairs)
        weights = {variable.op for _, variable in pairs}
        return {
            draw
            for draw in later
            if any(is_write(op) and written_by(op)[0] in weights for op in downstream([draw]))
        }

    def _split_off_batches(self, op: tf.Operation) -> tf.Operation:
        """An early batch runs the sums, and the assignments that follow its examples."""
        if self.batches == 1:
            return op
        means = [each.descent.means for each in self.minimizations]
        self.early_feeds = {condition: True for each in means for condition in each.conditions}
        ends = {each.step.applied.op for each in self.minimizations}
        ends.update(each.loss.op for each in means)
        fed = {condition.op for condition in self.early_feeds}
        running = upstream([op_of(op)])
        late = followers(ends, running - fed)
        additions = [addition for each in means for addition in each.additions]
        if upstream(additions, stop_at=fed.__contains__) & ends:
            raise UsageError(
                "--accumulate cannot add up a gradient that is taken after another optimizer's "
                "update. Take all gradients first, or use a larger --batch-size."
            )
        of_examples = downstream(datasets.ops_of(self.input.features, self.input.labels))
        resets = {reset for each in means for reset in each.resets}
        writes = filter(is_write, (running & of_examples) - late - resets)
        early = tf.group(additions, sorted(writes, key=compat.build_order))
        for edit in per_graph(Minimizations).after_each_batch:
            early = edit(early)
        self.early_fetches = {"train": early, "input": self.input.fetches}
        return op

    def _add_vote(self, op: tf.Operation) -> tf.Operation:
        """Where a rank may leave by itself, has each collective wait until none has.

        It comes last, since it must see every collective and all that they depend on.
        """
        if self._group.size > 1 and (has_hooks(self.spec) or self._may_run_dry):
            self.vote = per_graph(StopVote)
        return op

    def _summaries(self, sent: tf.Tensor) -> tf.Tensor:
        if not any(each.op.name == "loss" for each in tf.get_collection(tf.GraphKeys.SUMMARIES)):
            tf.summary.scalar("loss", self.leading.loss)
        tf.summary.scalar("gradient_bytes_sent", sent)
        if self.leading.descent.scaler:
            tf.summary.scalar("loss_scale", self.leading.descent.scaler.loss_scale)
        return tf.summary.merge_all()


def _step_config(may_block: bool) -> Tuple[tf.ConfigProto, tf.RunOptions]:
    """`session_config`, and the options of its training steps.

    On one core, two threads of a step evict each other's data from the caches, which costs it a
    tenth. So it gets a thread to itself, unless its ops `may_block` it, as waiting for a peer can.
    """
    config, options = session_config(), tf.RunOptions()
    if gpu_for_rank() is None:
        # On the CPU, this and a second round of all optimisers cost a start more than they save.
        rewrites = config.graph_options.rewrite_options
        rewrites.memory_optimization = rewrites.NO_MEM_OPT
        rewrites.meta_optimizer_iterations = rewrites.ONE
    is_chosen = "TF_NUM_INTEROP_THREADS" in without_defaults(os.environ)
    if threads_per_rank() == 1 and gpu_for_rank() is None and not (may_block or is_chosen):
        for threads in (2, 1):
            config.session_inter_op_thread_pool.add(num_threads=threads)
        options.inter_op_thread_pool = 1
    return config, options
