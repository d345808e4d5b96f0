"""What each rank of `pipeline` runs."""

import contextlib
import hashlib
import itertools
import json
import time
from pathlib import Path
from typing import Any, Dict, NamedTuple, Optional, Set

import tensorflow.compat.v1 as tf

from gradwire.cli import job_flags, results
from gradwire.cli.console import Console
from gradwire.cli.opening import open_data
from gradwire.collectives.group import Group
from gradwire.collectives.host import gather_once
from gradwire.errors import UsageError
from gradwire.estimators import settings as job_settings
from gradwire.estimators.sessions import session_config
from gradwire.estimators.settings import Request
from gradwire.files import write_text
from gradwire.pipelines import courier
from gradwire.pipelines.feed import Feed, FeedOptions
from gradwire.pipelines.schedule import Order
from gradwire.pipelines.sources import OpenedSource, open_source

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
    epochs = None if request["steps"] else request["epochs"] or 1
    order = Order(request["seed"] or 0, batch_size, epochs, keep_remainder=True)
    on_skip = console.on_skip if request["on_bad_record"] == "skip" else None
    options = FeedOptions(on_skip=on_skip, log_dir=out / f"rank_{everyone.rank}")
    feed = Feed(opened.source, order, split, options)
    console.say(f"Input: {split.describe()}, for {split.compute_ranks} compute rank(s)")
    if not feed.computes:
        courier.serve_all()
        return
    expected = request["steps"] or feed.steps_left(0, epochs or 1)
    mine = _consume(feed, request["steps"], expected, console)
    by_rank = gather_once(Group.of_compute_ranks(), mine, session_config())
    if everyone.rank > 0:
        return
    delivered = [one["delivered"] for one in by_rank]
    holes = set(itertools.chain.from_iterable(one["holes"] for one in by_rank))
    result = {
        "version": results.FORMAT_VERSION,
        "data": opened.description,
        **results.of_split(split),
        "delivered": delivered,
        "stream_sha256": [one["digest"] for one in by_rank],
        "skipped_records": len(opened.skipped) + len(holes),
        "examples_per_second": sum(delivered) / max(one["seconds"] for one in by_rank),
    }
    out.mkdir(parents=True, exist_ok=True)
    write_text(out / results.FILE_NAME, json.dumps(result, indent=2) + "\n")
    rows = {
        f"Rank {rank}": f"{one['delivered']:,} examples, sha256 {one['digest'][:16]}"
        for rank, one in enumerate(by_rank)
    }
    rows["Skipped records"] = f"{result['skipped_records']:,}"
    rows["Examples per second"] = f"{result['examples_per_second']:,.0f}"
    console.table({**rows, "Results": out / results.FILE_NAME})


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


def _consume(feed: Feed, steps: Optional[int], expected: int, console: Console) -> Dict[str, Any]:
    """The digest covers each batch's positions and arrays, as they arrive."""
    digest, count = hashlib.sha256(), 0
    holes: Set[int] = set()
    with tf.Graph().as_default():
        batch = feed.dequeue(resume=None)
        fetches = [batch.holes, batch.positions, *map(batch.arrays.get, sorted(batch.arrays))]
        with tf.train.SingularMonitoredSession(config=session_config()) as session:
            started = time.perf_counter()
            with contextlib.suppress(tf.errors.OutOfRangeError):
                for step in itertools.islice(itertools.count(1), steps):
                    skipped, *arrays = session.run(fetches)
                    holes.update(skipped.tolist())
                    count += len(arrays[0])
                    for values in arrays:
                        digest.update(values)
                    console.on_progress("reading", step, expected)
            seconds = time.perf_counter() - started
    return {
        "delivered": count,
        "digest": digest.hexdigest(),
        "holes": sorted(holes),
        "seconds": seconds,
    }
