"""What each rank of `pipeline` runs."""

import contextlib
import hashlib
import itertools
import math
import time
from pathlib import Path
from typing import Any, Dict, NamedTuple, Optional, Sequence, Set, Tuple

import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value
from gradwire.errors import UsageError
from gradwire.graphs import session_config
from gradwire.jobs import results, stored
from gradwire.jobs.console import Console
from gradwire.jobs.data import open_data, open_input, with_params_chosen
from gradwire.jobs.request import JobFlags, Request
from gradwire.jobs.spec import resolve
from gradwire.pipelines.datasets.definition import content_of
from gradwire.pipelines.examples import ExampleInput
from gradwire.pipelines.factory import OpenedSource, open_source
from gradwire.pipelines.io.bad_records import require_most_readable
from gradwire.pipelines.layout import Split
from gradwire.pipelines.order import Order, Schedule
from gradwire.pipelines.transport import distributor
from gradwire.pipelines.transport.feed import Feed, FeedOptions
from gradwire.pipelines.transport.stream import Input
from gradwire.training.datasets import count_examples
from gradwire.training.params import parse_value

_BATCH_SIZE = 32
_SETTABLE = {"preprocessing": "", "image_size": 0, "channels": 0, "fast_mode": False}
"""What `--set` takes without a model, each with a value that shows its type."""


class _Reading(NamedTuple):
    input: Input
    description: str
    skipped: Sequence[str]
    steps: Optional[int]
    end: float = math.inf
    """The position after them."""


def run_input(request: Request, console: Console) -> None:
    out, everyone, flags = Path(request.model_dir), Group.of_all_ranks(), request.job
    stored.refuse_model_directory(out, "pipeline")
    stored.require_replaceable_result(out)
    split = request.layout.split(everyone.size)
    with tf.Graph().as_default():
        reading = _open(flags, split, console)
    feed = Feed(reading.input, split, FeedOptions(log_dir=out / f"rank_{everyone.rank}"))
    console.say(f"Input: {split.describe()}, for {split.compute_ranks} compute rank(s)")
    if not feed.computes:
        distributor.serve_all()
        return
    mine = _consume(feed, reading.steps, reading.end, console)
    by_rank = allgather_value(Group.of_compute_ranks(), mine)
    if everyone.rank > 0:
        return
    delivered = [one["delivered"] for one in by_rank]
    holes = set(itertools.chain.from_iterable(one["holes"] for one in by_rank))
    skipped = sum(one["skipped"] for one in by_rank)
    require_most_readable(skipped, skipped + sum(delivered), "examples")
    result = {
        "data": reading.description,
        **results.of_split(split),
        "delivered": delivered,
        "stream_sha256": [one["digest"] for one in by_rank],
        "skipped_records": len(reading.skipped) + len(holes),
        "skipped_examples": skipped,
        "examples_per_second": sum(delivered) / max(one["seconds"] for one in by_rank),
    }
    rows = {
        f"Rank {rank}": f"{one['delivered']:,} examples, sha256 {one['digest'][:16]}"
        for rank, one in enumerate(by_rank)
    }
    rows["Skipped records"] = f"{result['skipped_records']:,}"
    if skipped:
        rows["Skipped examples"] = f"{skipped:,}, {skipped / (skipped + sum(delivered)):.2%}"
    rows["Examples per second"] = f"{result['examples_per_second']:,.0f}"
    with console.table_after(rows, Results=out / stored.RESULT):
        stored.write_result(out, result)


def plan_reading(
    length: int, order: Order, shards: int, steps: Optional[int]
) -> Tuple[Order, int, int]:
    """An order with enough epochs for `steps`, the number of steps, and the position after them.

    Ranks stop by position, and cannot count batches: an epoch's last step may give them none.
    """
    schedule = Schedule(length, order._replace(epochs=None) if steps else order, shards)
    steps = steps or schedule.steps or 0
    end = schedule.step(steps - 1).next_position
    return order._replace(epochs=-(-end // length)), steps, end


def _options(flags: JobFlags) -> Dict[str, Any]:
    unknown = set(flags.set) - set(_SETTABLE)
    if unknown:
        raise UsageError(f"--set {min(unknown)}: without --model there are {', '.join(_SETTABLE)}.")
    return {key: parse_value(key, text, _SETTABLE[key]) for key, text in flags.set.items()}


def _open(flags: JobFlags, split: Split, console: Console) -> _Reading:
    skips = flags.on_bad_record == "skip"
    if flags.data_path and not flags.model:
        opened = open_source(Path(flags.data_path), skip_bad_records=skips, **_options(flags))
        console.say(f"Data: {opened.description}")
        console.list_skipped(opened.skipped)
        batch_size = flags.batch_size or _BATCH_SIZE
    else:
        spec = with_params_chosen(resolve(flags), flags)
        data, batch_size = open_data(spec, console), spec.params["batch_size"]
        if data.examples is None:
            steps = None if flags.epochs else spec.params["steps"]
            input = open_input(spec, data, split, flags.epochs, console.on_skip)
            return _Reading(input, data.description, (), steps)
        opened = OpenedSource(data.examples.training, data.description, data.skipped, ())
    order = Order(flags.seed or 0, batch_size, flags.epochs or 1, keep_remainder=True)
    order, steps, end = plan_reading(len(opened.source), order, split.shards, flags.steps)
    input = ExampleInput(opened.source, order, console.on_skip if skips else None)
    return _Reading(input, opened.description, opened.skipped, steps, end)


def _consume(feed: Feed, steps: Optional[int], end: float, console: Console) -> Dict[str, Any]:
    """The digest covers each batch's positions and arrays, as they arrive."""
    digest, count, missed = hashlib.sha256(), 0, 0
    holes: Set[int] = set()
    with tf.Graph().as_default():
        batch = feed.dequeue(resume=None)
        parts = tf.nest.flatten(batch.arrays, expand_composites=True)
        fetches = [batch.next_position, batch.holes, count_examples(batch.arrays), batch.positions]
        with tf.train.SingularMonitoredSession(config=session_config()) as session:
            started = time.perf_counter()
            with contextlib.suppress(tf.errors.OutOfRangeError):
                for step in itertools.islice(itertools.count(1), steps):
                    position, skipped, examples, *arrays = session.run([*fetches, *parts])
                    if position > end:
                        break
                    holes.update(skipped.tolist())
                    count, missed = count + int(examples), missed + len(skipped)
                    for values in arrays:
                        digest.update(content_of(values))
                    console.on_progress("reading", step, steps or step)
            seconds = time.perf_counter() - started
    return {
        "delivered": count,
        "digest": digest.hexdigest(),
        "holes": sorted(holes),
        "skipped": missed,
        "seconds": seconds,
    }
