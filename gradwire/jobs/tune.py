"""What each rank of `tune`, and of `train --preprocessors auto`, runs."""

import contextlib
from pathlib import Path
from typing import Any, List, Optional

import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value
from gradwire.compression import registry
from gradwire.compression.planning.choosing import Choice, measure_and_choose
from gradwire.errors import DataError, UsageError
from gradwire.estimators.task import TaskData
from gradwire.files import MalformedFile, parsing, read_stored, write_stored
from gradwire.graphs import session_config
from gradwire.jobs import spec as job_settings
from gradwire.jobs import weight_shapes
from gradwire.jobs.console import Console
from gradwire.jobs.opening import open_training_data
from gradwire.jobs.spec import Request, Settings
from gradwire.pipelines.layout import Split
from gradwire.pipelines.order import Order
from gradwire.pipelines.transport.feed import Delivered, FeedOptions
from gradwire.tune import Tuning
from gradwire.tune.costs import all_splits
from gradwire.tune.probes import measure_step_alone
from gradwire.tune.search import search
from gradwire.tune.trials import Workload

FILE_NAME, CHART_NAME = "tune.json", "tune.html"
FORMAT_VERSION = 1

_AUTO_SECONDS = 0.5


def tune(request: Request, console: Console) -> None:
    out, everyone = Path(request["model_dir"]), Group.of_all_ranks()
    if (out / job_settings.FILE_NAME).exists():
        raise UsageError(f"{out} holds a model. Give tune another folder.")
    _require_not_newer(out)
    splits = all_splits(request["plan_for"] or everyone.size, request["delivery"] or "shard")
    settings, data = open_training_data(job_settings.resolve(request, None), console)
    settings = with_compressor_chosen(settings, data, Split(everyone.size), console)
    tuning = search(
        _job(settings, data),
        splits,
        request["seconds"],
        request["confirm"],
        request["plan_for"] is not None,
        request["link"],
        console.say,
    )
    if settings.auto_reason:
        console.say(settings.auto_reason)
    command = " ".join([request["command"], *tuning.flags])
    try:
        _publish(tuning, out, command, console)
    finally:
        console.say(f"\n{command}")


def with_compressor_chosen(
    settings: Settings, data: TaskData, split: Split, console: Console
) -> Settings:
    """Resolves `--compressor auto`. All ranks call it."""
    if settings.grace["compressor"] != registry.AUTO:
        return settings
    choice = Choice(0, {"compressor": "none"}, "auto chose none, as no gradients are exchanged.")
    if split.shards > 1:
        console.say("Timing a step, the link and the codecs")
        seconds = measure_step_alone(_job(settings, data), split, _AUTO_SECONDS)
        shapes = list(weight_shapes.of_task(settings.task()).values())
        choice = measure_and_choose(
            shapes, seconds, Group.of_all_ranks(), split.shards, "gradwire_auto"
        )
    return job_settings.with_choice(settings, choice)


def split_for_training(
    request: Request,
    settings: Settings,
    data: TaskData,
    is_resumed: bool,
    members: Optional[int],
    console: Console,
) -> Split:
    """A resumed job keeps its split, since another number of compute ranks gives other weights."""
    model_dir, everyone = Path(request["model_dir"]), Group.of_all_ranks()
    _require_not_newer(model_dir)
    splits = _allowed_splits(request, everyone.size, members)
    mine = _saved_split(model_dir) if is_resumed and everyone.rank == 0 else None
    saved = allgather_value(everyone, mine)[0]
    if saved is not None and Split(*saved) in splits:
        return Split(*saved)
    tuning = search(_job(settings, data), splits, on_stage=console.say)
    _publish(tuning, model_dir, None, console)
    console.say()
    return Split(**tuning.as_dict()["best"])


def _allowed_splits(request: Request, ranks: int, members: Optional[int]) -> List[Split]:
    splits = [
        split
        for split in all_splits(ranks, request["delivery"] or "shard")
        if request["pipeline"] in (None, split.arrangement)
        and members in (None, split.compute_ranks)
        and not (request["also_compute"] and split.compute_ranks < ranks)
    ]
    if not splits:
        raise UsageError(
            f"--preprocessors auto: no split of {ranks} rank(s) suits the other flags. Raise --np, "
            "or leave out --pipeline and --also-compute."
        )
    return splits


def _job(settings: Settings, data: TaskData) -> Workload:
    task, batch_size = settings.task(), settings.params["batch_size"]

    def build_step(batch: Delivered) -> Any:
        tf.set_random_seed(settings.seed)
        tf.train.get_or_create_global_step()
        features, labels = task.training_inputs(batch.arrays)
        return task.model_fn(features, labels, tf.estimator.ModeKeys.TRAIN, task.params).train_op

    options = FeedOptions(on_skip=_ignore if settings.on_bad_record == "skip" else None)
    return Workload(
        data.training, Order(settings.seed, batch_size), options, build_step, session_config()
    )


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
