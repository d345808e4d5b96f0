"""What each rank of `pipeline` runs."""

import contextlib
import hashlib
import itertools
import time
from pathlib import Path
from typing import Any, Dict, NamedTuple, Optional, Set, Tuple

import tensorflow.compat.v1 as tf

from gradwire.cli import job_flags
from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value
from gradwire.errors import UsageError
from gradwire.graphs import session_config
from gradwire.jobs import results
from gradwire.jobs import spec as job_settings
from gradwire.jobs.console import Console
from gradwire.jobs.opening import open_data
from gradwire.jobs.spec import Request
from gradwire.pipelines.opening import OpenedSource, open_source
from gradwire.pipelines.order import Order, Schedule
from gradwire.pipelines.transport import distributor
from gradwire.pipelines.transport.feed import Feed, FeedOptions
from gradwire.pipelines.transport.loading import require_most_readable

_BATCH_SIZE = 32
_SETTABLE = {"preprocessing": str, "image_size": int, "channels": int, "fast_mode": bool}


class _Input(NamedTuple):
    opened: OpenedSource
    batch_size: int


def run_input(request: Request, console: Console) -> None:
    out, everyone = Path(request["model_dir"]), Group.of_all_ranks()
    if (out / job_settings.FILE_NAME).exists():
        raise UsageError(f"{out} holds a model, whose results would be lost. Use another folder.")
    split = job_flags.split_from(request, everyone.size)
    opened, batch_size = _open(request, console)
    order = Order(request["seed"] or 0, batch_size, request["epochs"] or 1, keep_remainder=True)
    order, steps, end = plan_reading(len(opened.source), order, split.shards, request["steps"])
    on_skip = console.on_skip if request["on_bad_record"] == "skip" else None
    options = FeedOptions(on_skip=on_skip, log_dir=out / f"rank_{everyone.rank}")
    feed = Feed(opened.source, order, split, options)
    console.say(f"Input: {split.describe()}, for {split.compute_ranks} compute rank(s)")
    if not feed.computes:
        distributor.serve_all()
        return
    mine = _consume(feed, steps, end, console)
    by_rank = allgather_value(Group.of_compute_ranks(), mine)
    if everyone.rank > 0:
        return
    delivered = [one["delivered"] for one in by_rank]
    holes = set(itertools.chain.from_iterable(one["holes"] for one in by_rank))
    skipped = sum(one["skipped"] for one in by_rank)
    require_most_readable(skipped, skipped + sum(delivered), "examples")
    result = {
        "data": opened.description,
        **results.of_split(split),
        "delivered": delivered,
        "stream_sha256": [one["digest"] for one in by_rank],
        "skipped_records": len(opened.skipped) + len(holes),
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
    with console.table_after(rows, Results=out / results.FILE_NAME):
        results.write(out, result)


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


def _open(request: Request, console: Console) -> _Input:
    if request["model"] or not request.get("data_path"):
        settings = job_settings.resolve(request, None)
        data = open_data(settings, console)
        opened = OpenedSource(data.training, data.description, data.skipped, ())
        return _Input(opened, settings.params["batch_size"])
    options = {}
    for key, text in request["set"].items():
        if key not in _SETTABLE:
            raise UsageError(f"--set {key}: without --model there are {', '.join(_SETTABLE)}.")
        options[key] = job_settings.parse_value(key, text, _SETTABLE[key])
    skip = request["on_bad_record"] == "skip"
    opened = open_source(Path(request["data_path"]), skip_bad_records=skip, **options)
    console.say(f"Data: {opened.description}")
    console.list_skipped(opened.skipped)
    return _Input(opened, request["batch_size"] or _BATCH_SIZE)


def _consume(feed: Feed, steps: int, end: int, console: Console) -> Dict[str, Any]:
    """The digest covers each batch's positions and arrays, as they arrive."""
    digest, count, missed = hashlib.sha256(), 0, 0
    holes: Set[int] = set()
    with tf.Graph().as_default():
        batch = feed.dequeue(resume=None)
        fetches = [batch.next_position, batch.holes, batch.positions]
        fetches += map(batch.arrays.get, sorted(batch.arrays))
        with tf.train.SingularMonitoredSession(config=session_config()) as session:
            started = time.perf_counter()
            with contextlib.suppress(tf.errors.OutOfRangeError):
                for step in range(1, steps + 1):
                    position, skipped, *arrays = session.run(fetches)
                    if position > end:
                        break
                    holes.update(skipped.tolist())
                    count, missed = count + len(arrays[0]), missed + len(skipped)
                    for values in arrays:
                        digest.update(values)
                    console.on_progress("reading", step, steps)
            seconds = time.perf_counter() - started
    return {
        "delivered": count,
        "digest": digest.hexdigest(),
        "holes": sorted(holes),
        "skipped": missed,
        "seconds": seconds,
    }
