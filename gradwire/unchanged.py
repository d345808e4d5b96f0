"""What each rank of `launch --compressor` runs: a plain Horovod script, with compression."""

import json
import sys
from typing import Any, Dict, Type

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire import drop_in
from gradwire.compression import Communicator, Compressor, grace_from_params, registry
from gradwire.compression.engine import state
from gradwire.compression.engine.traffic import Exchanged
from gradwire.errors import UsageError
from gradwire.graphs import HOST
from gradwire.report.numbers import format_bytes
from gradwire.runtime.placement import find_placement
from gradwire.runtime.program import run_as_main
from gradwire.user_code import Reference, is_reference


class _Tally:
    """This rank's bytes, in all exchanges so far."""

    def __init__(self) -> None:
        self.exchanges = self.sent = self.dense = 0

    def add(self, sent: np.int64, dense: np.int64) -> bool:
        self.exchanges += 1
        self.sent, self.dense = self.sent + int(sent), self.dense + int(dense)
        return True

    def watching(self, kind: Type[Communicator]) -> type:
        def exchange_items(grc: Communicator, *args: Any, **kwargs: Any) -> Exchanged:
            results, finite, traffic = kind.exchange_items(grc, *args, **kwargs)
            with tf.device(HOST):
                counted = tf.numpy_function(self.add, [traffic.sent, traffic.dense], tf.bool)
            return Exchanged(*state.commit([], [finite, counted], results), traffic)

        return type(kind.__name__, (kind,), {"exchange_items": exchange_items})

    def describe(self, steps_each: int) -> str:
        if not self.sent:
            return (
                "warning: no exchange was compressed. --compressor reaches the gradients of "
                "DistributedOptimizer and DistributedGradientTape, unless they have a grace=."
            )
        dense = self.dense * steps_each
        return (
            f"in {self.exchanges:,} exchange(s), rank 0 sent {format_bytes(self.sent)} in place of "
            f"{format_bytes(dense)}: {dense / self.sent:,.1f}x fewer bytes."
        )


def main() -> None:
    """Takes the settings as JSON, and then what would follow `python`."""
    settings, tally = json.loads(sys.argv[1]), _Tally()
    options: Dict[str, Any] = settings.pop("optimizer")
    if is_reference(settings["compressor"]):
        settings["compressor"] = Reference.parse(settings["compressor"]).load_class(Compressor)
    params = registry.complete(settings)
    if settings.get("compress_ratio") and "compress_ratio" not in params:
        raise UsageError(f"--ratio has no effect with compressor {params['compressor']}.")
    grace = grace_from_params(params)
    grace.__class__ = tally.watching(type(grace))
    drop_in.install()
    drop_in.defaults.update(options, grace=grace)
    try:
        run_as_main(sys.argv[2:])
    except SystemExit as leaving:
        if leaving.code not in (None, 0):
            raise
    placement = find_placement()
    if placement is None or placement.rank == 0:
        print(f"gradwire: {tally.describe(options.get('sync_every', 1))}", file=sys.stderr)
