"""What `estimate` runs inside the stack."""

import json
import math
import sys
from typing import List, Optional, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.checkpoints.weights import shapes_in
from gradwire.cli.compressor_lists import Entry
from gradwire.compression import registry
from gradwire.compression.planning import probes, ranking
from gradwire.compression.planning.costs import Link, describe_rate
from gradwire.errors import DataError, UsageError
from gradwire.files import reporting_storage_errors, user_path
from gradwire.jobs import results, weight_shapes
from gradwire.jobs import spec as job_settings
from gradwire.jobs.spec import Request
from gradwire.jobs.weight_shapes import Shapes
from gradwire.report.numbers import aligned, format_bytes, format_seconds
from gradwire.runtime import prepare_rank, threads_per_rank

_HEADER = ("", "by", "step", "speed-up", "codec", "received", "beats dense below")


def estimate(request: Request) -> None:
    source, shapes = _model(request)
    step_seconds, origin = _step_seconds(request)
    entries = [Entry(*fields) for fields in request["compressors"] or ()]
    entries = entries or [Entry(name, None) for name in registry.COMPRESSORS]
    named = [_params(entry) for entry in [Entry("none", None), *entries]]
    settings = [params for number, params in enumerate(named) if params not in named[:number]]
    link = Link(request["link"] * 1e6 / 8, request["latency_ms"] / 1000)
    weights = sum(int(np.prod(shape, dtype=np.int64)) for shape in shapes.values())
    print(f"{source}: {weights:,} weights in {len(shapes)} tensors, {format_bytes(4 * weights)}.")
    print(f"A step takes {format_seconds(step_seconds)} without an exchange{origin}.", flush=True)
    codecs = [probes.measure_codec(params, list(shapes.values())) for params in settings]
    for ranks in request["ranks"]:
        print(f"\nPrediction for {ranks:,} ranks at {describe_rate(link.bytes_per_second)}\n")
        print(aligned([_HEADER, *_rows(ranking.rank(codecs, link, ranks), step_seconds)]))
    print(
        f"\nNo job was run. The codecs were timed here, on {threads_per_rank()} thread(s) and "
        "generated gradients.\nA faster step may also learn less: `compare` measures that."
    )


def _model(request: Request) -> Tuple[str, Shapes]:
    if request["model_dir"] is None:
        settings = job_settings.resolve(request, None)
        return settings.model, weight_shapes.with_default_data(settings)
    if request["model"] or request["preset"] or request["set"]:
        raise UsageError("--model-dir gives the shapes. Leave out --model, --preset and --set.")
    path = user_path(request["model_dir"])
    if (path / job_settings.FILE_NAME).exists():
        return str(path), weight_shapes.of_task(job_settings.load(path).task())
    shapes = shapes_in(path)
    if not shapes:
        raise DataError(f"{path} holds no weights.")
    return str(path), {**shapes}


def _step_seconds(request: Request) -> Tuple[float, str]:
    if request["step_ms"]:
        return request["step_ms"] / 1000, ""
    seconds = results.read(user_path(request["model_dir"])).get("step_seconds")
    if not isinstance(seconds, float):
        raise UsageError(f"{request['model_dir']} does not say how long a step is. Give --step-ms.")
    return seconds, ", at most: that is the job's own step, with its exchange"


def _params(entry: Entry) -> Request:
    params = registry.complete({"compressor": entry.compressor, "compress_ratio": entry.ratio})
    entry.refuse_unused_ratio(params)
    return params


def _rows(ranked: Sequence[ranking.Ranked], step_seconds: float) -> List[List[str]]:
    dense = next(each for each in ranked if each.codec.name == "none")
    return [
        [
            each.codec.name,
            each.communicator,
            format_seconds(step_seconds + each.cost.seconds),
            f"{(step_seconds + dense.cost.seconds) / (step_seconds + each.cost.seconds):.2f}x",
            format_seconds(each.cost.codec_seconds),
            format_bytes(each.cost.received_bytes),
            "-" if each is dense else _describe_break_even(each.break_even),
        ]
        for each in ranked
    ]


def _describe_break_even(rate: Optional[float]) -> str:
    if rate is None:
        return "never"
    return "any rate" if rate == math.inf else describe_rate(rate)


if __name__ == "__main__":
    prepare_rank()
    tf.logging.set_verbosity(tf.logging.WARN)
    with reporting_storage_errors("--model-dir"):
        estimate(json.loads(sys.argv[1]))
