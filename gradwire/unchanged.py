"""What each rank of `launch` runs to give a plain script compression, or the faster kernels."""

import json
import sys
from typing import Any, Dict, Type

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire import drop_in
from gradwire.cc_ops import kernel_choice
from gradwire.compression import Communicator, Compressor, grace_from_params, registry
from gradwire.compression.engine import state
from gradwire.compression.engine.traffic import ExchangeResult, Traffic
from gradwire.errors import UsageError
from gradwire.graphs import HOST
from gradwire.optimizers.rules import updates
from gradwire.report.numbers import format_bytes
from gradwire.runtime.placement import ALONE, find_placement
from gradwire.runtime.program import run_as_main
from gradwire.user_code import Reference, is_reference


class _ByteCount:
    """This rank's bytes, in all exchanges so far."""

    def __init__(self) -> None:
        self.exchanges = self.sent = self.dense = 0

    def watch(self, traffic: Traffic) -> tf.Tensor:
        with tf.device(HOST):
            return tf.numpy_function(self._add, [traffic.sent, traffic.dense], tf.bool)

    def _add(self, sent: np.int64, dense: np.int64) -> bool:
        self.exchanges += bool(sent)
        self.sent, self.dense = self.sent + int(sent), self.dense + int(dense)
        return True

    def watching(self, kind: Type[Communicator]) -> type:
        def exchange_items(grc: Communicator, *args: Any, **kwargs: Any) -> ExchangeResult:
            results, finite, traffic = kind.exchange_items(grc, *args, **kwargs)
            return ExchangeResult(
                *state.commit([], [finite, self.watch(traffic)], results), traffic
            )

        return type(kind.__name__, (kind,), {"exchange_items": exchange_items})

    def describe(self) -> str:
        if not self.dense:
            return (
                "warning: no exchange was compressed. --compressor reaches the gradients of "
                "DistributedOptimizer and DistributedGradientTape from horovod.tensorflow and its "
                "keras, unless they have a grace=."
            )
        if not self.sent:
            return (
                "warning: rank 0 sent no payload. A hierarchical exchange needs two hosts, and "
                "--sync-every so many steps."
            )
        sent = (
            f"in {self.exchanges:,} exchange(s), rank 0 sent {format_bytes(self.sent)} in place of "
            f"{format_bytes(self.dense)}"
        )
        if self.sent > 1.05 * self.dense:
            return f"warning: {sent}: {self.sent / self.dense:,.1f}x more bytes."
        return f"{sent}: {self.dense / self.sent:,.1f}x fewer bytes."


def with_kernels() -> None:
    """Takes the kernels, the precision, and then what would follow `python`."""
    kernels, precision, *program = sys.argv[1:]
    kernel_choice.use_kernels(kernels, precision)
    if (find_placement() or ALONE).local_rank == 0:  # Hosts may differ.
        for caveat in kernel_choice.caveats(kernels, precision):
            print(f"gradwire: {caveat}", file=sys.stderr)
    run_as_main(program)


def main() -> None:
    """Takes the settings as JSON, and then what would follow `python`."""
    settings, tally = json.loads(sys.argv[1]), _ByteCount()
    options: Dict[str, Any] = settings.pop("optimizer")
    if is_reference(settings["compressor"]):
        settings["compressor"] = Reference.parse(settings["compressor"]).load_class(Compressor)
    params = registry.complete(settings)
    if settings.get("compress_ratio") and "compress_ratio" not in params:
        raise UsageError(f"--ratio has no effect with compressor {params['compressor']}.")
    grace = grace_from_params(params)
    if options.get("exchange") == "updates":  # Only the rule knows the size of the gradients.
        updates.watchers.append(tally.watch)
    else:
        grace.__class__ = tally.watching(type(grace))
    drop_in.install()
    drop_in.defaults.update(options, grace=grace)
    try:
        run_as_main(sys.argv[2:])
    except SystemExit as leaving:
        if leaving.code not in (None, 0):
            raise
    if (find_placement() or ALONE).rank == 0:
        print(f"gradwire: {tally.describe()}", file=sys.stderr)
