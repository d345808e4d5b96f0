"""What each rank of `tune`, and of `train --preprocessors auto`, runs."""

import contextlib
import dataclasses
import functools
import math
from pathlib import Path
from typing import Any, List, Optional, Tuple

import tensorflow.compat.v1 as tf

from gradwire.collectives import mailbox, roles
from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value
from gradwire.compression import grace_from_params, registry
from gradwire.compression.catalog import AUTO
from gradwire.compression.compressor import is_summable
from gradwire.compression.planning.choosing import (
    LADDER,
    UPDATES_LADDER,
    Recommendation,
    measure_and_choose,
)
from gradwire.compression.planning.costs import describe_link, is_delayed
from gradwire.compression.planning.probes import known_link
from gradwire.errors import DataError, UsageError
from gradwire.files import MalformedFile, parsing, read_stored, write_stored
from gradwire.graphs import session_config
from gradwire.jobs import stored, weight_shapes
from gradwire.jobs.console import Console
from gradwire.jobs.data import Data, open_data, open_input, with_params_chosen
from gradwire.jobs.directory import FolderContents
from gradwire.jobs.request import LayoutFlags, TrainRequest, TuneRequest
from gradwire.jobs.spec import JobSpec, resolve
from gradwire.optimizers.rules.updates import obstacle_to_delay
from gradwire.ownership import require_own
from gradwire.pipelines.datasets.input import FOR_EVER
from gradwire.pipelines.layout import Split
from gradwire.pipelines.transport.feed import Delivered, FeedOptions
from gradwire.pipelines.transport.stream import Input
from gradwire.training import datasets
from gradwire.tune import Tuning
from gradwire.tune.costs import all_splits
from gradwire.tune.probes import measure_step_alone
from gradwire.tune.search import search
from gradwire.tune.trials import Workload

FILE_NAME, CHART_NAME = "tune.json", "tune.html"
FORMAT_VERSION = 1

_AUTO_SECONDS, _DELAY_SECONDS = 0.5, 0.05
_NO_DELAY_SECONDS = 0.001
_MOST_CHOSEN_DELAY = 64  # The staler a message, the further the ranks' models drift apart.


def tune(request: TuneRequest, console: Console) -> None:
    out, everyone = Path(request.model_dir), Group.of_all_ranks()
    stored.refuse_model_directory(out, "tune")
    _require_not_newer(out)
    require_own(out, [FILE_NAME, CHART_NAME])
    spec = resolve(request.job)
    splits = all_splits(request.plan_for or everyone.size, request.layout.delivery or "shard")
    spec = with_params_chosen(spec, request.job)
    spec.chosen_kernels().use()
    data = open_data(spec, console)
    spec = with_compressor_chosen(data.completing(spec), data, Split(everyone.size), console)
    tuning = search(
        _workload(spec, data),
        splits,
        request.seconds,
        request.confirm,
        request.plan_for is not None,
        request.link,
        console.say,
        request.round_trip_ms,
        is_delayed(spec.sync, spec.sync_params),
    )
    if spec.auto_reason:
        console.say(spec.auto_reason)
    command = " ".join([request.training_command, *tuning.flags])
    try:
        _publish(tuning, out, command, console)
    finally:
        console.say(f"\n{command}")


def with_compressor_chosen(spec: JobSpec, data: Data, split: Split, console: Console) -> JobSpec:
    """Resolves `--compressor auto`. All ranks call it."""
    if spec.grace["compressor"] != AUTO:
        return spec
    choice = Recommendation(
        0, {"compressor": "none"}, "auto chose none, as no gradients are exchanged."
    )
    if split.shards > 1:
        console.say("Timing a step, the link and the codecs")
        dense = dataclasses.replace(spec.with_choice(choice), accumulate=1)
        seconds = spec.accumulate * measure_step_alone(_workload(dense, data), split, _AUTO_SECONDS)
        shapes = list(weight_shapes.of(dense, data).values())
        ladder, every = LADDER, spec.sync_params.get("sync_every", 1)
        if spec.sync == "updates":  # A table's change is dense, whatever was looked up.
            ladder, shapes = UPDATES_LADDER, [tuple(shape) for shape in shapes]
        everyone, name = Group.of_all_ranks(), "gradwire_auto"
        choice = measure_and_choose(
            shapes,
            seconds * every,
            everyone,
            split.shards,
            name,
            ladder,
            is_delayed(spec.sync, spec.sync_params),
        )
        if every > 1:
            reason = choice.reason.replace("A step takes", f"{every} steps take")
            choice = choice._replace(reason=reason)
    return spec.with_choice(choice)


def with_delay_chosen(spec: JobSpec, data: Data, split: Split, console: Console) -> JobSpec:
    """Gives a new job under `--sync updates` a delay that hides its link. All ranks call it."""
    if spec.sync != "updates" or spec.sync_params["sync_delay"] is not None:
        return spec
    delay, everyone = 0, Group.of_all_ranks()
    grace, hosts = grace_from_params(spec.grace_params()), roles.hosts()[: split.compute_ranks]
    obstacle = obstacle_to_delay(grace) if mailbox.current() else "Horovod runs without MPI"
    if is_summable(grace.compressor) and len(hosts) > 2:
        obstacle = "with a delay, each rank would send all others its whole payload"
    if len(set(hosts)) > 1 and not split.is_ensemble and obstacle:
        console.say(f"sync_delay is 0, so every exchange waits for the link: {obstacle}.")
    elif len(set(hosts)) > 1 and not split.is_ensemble:
        link, delay = known_link(everyone), spec.sync_params["sync_every"]
        # A payload has until the next exchange to leave. The trip's second half is for jitter.
        if link.round_trip > _NO_DELAY_SECONDS:
            alone = dataclasses.replace(spec, sync="sgd", sync_params={}, accumulate=1)
            alone = dataclasses.replace(alone, grace=registry.complete({}))
            step = spec.accumulate * measure_step_alone(
                _workload(alone, data), split, _DELAY_SECONDS
            )
            delay = min(delay + math.ceil(link.round_trip / step), max(delay, _MOST_CHOSEN_DELAY))
        console.say(
            f"The link has {describe_link(link)}, so a message is used {delay} step(s) later "
            f"(sync_delay={delay})."
        )
    return dataclasses.replace(spec, sync_params={**spec.sync_params, "sync_delay": delay})


def split_for_training(
    request: TrainRequest, spec: JobSpec, data: Data, saved: FolderContents, console: Console
) -> Split:
    """A resumed job keeps its split, since another number of compute ranks gives other weights."""
    model_dir, everyone = Path(request.model_dir), Group.of_all_ranks()
    _require_not_newer(model_dir)
    members = len(request.swept_values) or None
    members = saved.ensemble.members if saved.ensemble and saved.has_checkpoint else members
    splits = _allowed_splits(request.layout, everyone.size, members)
    mine = _saved_split(model_dir) if saved.has_checkpoint and everyone.rank == 0 else None
    earlier = allgather_value(everyone, mine)[0]
    if earlier in splits:
        return Split(*earlier)
    tuning = search(_workload(spec, data), splits, on_stage=console.say)
    _publish(tuning, model_dir, None, console)
    console.say()
    return Split(**tuning.as_dict()["best"])


def _allowed_splits(layout: LayoutFlags, ranks: int, members: Optional[int]) -> List[Split]:
    splits = [
        split
        for split in all_splits(ranks, layout.delivery or "shard")
        if layout.pipeline in (None, split.arrangement)
        and members in (None, split.compute_ranks)
        and not (layout.also_compute and split.compute_ranks < ranks)
    ]
    if not splits:
        raise UsageError(
            f"--preprocessors auto: no split of {ranks} rank(s) suits the other flags. Raise --np, "
            "or leave out --pipeline and --also-compute."
        )
    return splits


def _workload(spec: JobSpec, data: Data) -> Workload:
    task = spec.task()

    def build_step(input: Input, batch: Delivered) -> Tuple[Any, tf.train.Scaffold]:
        datasets.seed_everything(spec.seed)
        parts = task.model_inputs if data.examples else datasets.split_element
        built = datasets.build_model(task, *parts(input.finish(batch.arrays)), datasets.Modes.TRAIN)
        return built.train_op, built.scaffold

    opener = functools.partial(open_input, spec, data, epochs=FOR_EVER, on_skip=_ignore)
    return Workload(opener, spec.params["batch_size"], FeedOptions(), build_step, session_config())


def _ignore(message: str) -> None:
    """Training names the bad records; trial runs would only repeat them."""


def _publish(tuning: Tuning, out: Path, command: Optional[str], console: Console) -> None:
    if Group.of_all_ranks().rank > 0:
        return
    console.say(f"\n{tuning.table()}")
    out.mkdir(parents=True, exist_ok=True)
    write_stored(out / FILE_NAME, FORMAT_VERSION, {**tuning.as_dict(), "command": command})
    tuning.write_chart(out / CHART_NAME, command)
    console.say(f"Chart: {out / CHART_NAME}")


def _require_not_newer(out: Path) -> None:
    with contextlib.suppress(MalformedFile):
        read_stored(out / FILE_NAME, FORMAT_VERSION)


def _saved_split(model_dir: Path) -> Optional[Split]:
    path = model_dir / FILE_NAME
    try:
        fields = read_stored(path, FORMAT_VERSION)
        with parsing(path):
            return None if fields is None else Split(**fields["best"])
    except MalformedFile as error:
        raise DataError(f"{error} Remove it to measure anew.") from None
