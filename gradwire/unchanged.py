"""What each rank of `launch` runs to give a plain script compression, or the faster kernels."""

import json
import sys
import threading
from typing import Any, Dict, FrozenSet, List, Set, Type

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire import compat, drop_in
from gradwire.cc_ops import kernel_choice
from gradwire.collectives.group import EXCHANGES
from gradwire.compression import Communicator, Compressor, grace_from_params, registry
from gradwire.compression.engine import state
from gradwire.compression.engine.traffic import ExchangeResult, Traffic
from gradwire.errors import UsageError, tell
from gradwire.graphs import HOST, is_write, upstream
from gradwire.optimizers.allreduces import CompressedAllreduces
from gradwire.optimizers.backprops import Backprop, BackpropLog
from gradwire.optimizers.rules import updates
from gradwire.report.numbers import format_bytes
from gradwire.runtime.placement import ALONE, find_placement
from gradwire.runtime.program import run_as_main
from gradwire.sparse import values_of
from gradwire.user_code import Reference, is_reference

_NOTHING_COMPRESSED = (
    "--compressor reaches the gradients that go to Horovod's DistributedOptimizer or "
    "DistributedGradientTape, or in a graph to its allreduce, unless they have a grace=."
)
_LISTED_NAMES = 3


class _ByteCount:
    """This rank's bytes, in all exchanges so far."""

    def __init__(self, compressor: str) -> None:
        self.exchanges = self.sent = self.dense = 0
        self.ops: Set[tf.Operation] = set()
        """One runs with each compressed exchange."""
        self._compressor = compressor

    def watch(self, traffic: Traffic, subject: str = "the change of the weights") -> tf.Tensor:
        is_said = threading.Event()

        def add(sent: np.int64, dense: np.int64) -> bool:
            if not is_said.is_set():
                is_said.set()
                _say(f"{self._compressor} compresses {subject}, {format_bytes(int(dense))} a step.")
            self.exchanges += bool(sent)
            self.sent, self.dense = self.sent + int(sent), self.dense + int(dense)
            return True

        with tf.device(HOST):
            added = tf.numpy_function(add, [traffic.sent, traffic.dense], tf.bool)
        self.ops.add(added.op)
        return added

    def watching(self, kind: Type[Communicator]) -> type:
        def exchange_items(grc: Communicator, items: Any, *args: Any, **kwargs: Any) -> Any:
            results, finite, traffic = kind.exchange_items(grc, items, *args, **kwargs)
            counted = self.watch(traffic, _listed("gradient", [item.name for item in items]))
            return ExchangeResult(*state.commit([], [finite, counted], results), traffic)

        return type(kind.__name__, (kind,), {"exchange_items": exchange_items})

    def describe(self) -> str:
        if not self.dense:
            return f"warning: no exchange was compressed. {_NOTHING_COMPRESSED}"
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


class _FirstSteps:
    """Says what stays uncompressed, in the first run that takes each set of gradients."""

    def __init__(self, log: BackpropLog, tally: _ByteCount) -> None:
        self._log, self._tally = log, tally
        self._described: Set[Backprop] = set()
        self._runs: Set[FrozenSet[tf.Operation]] = set()

    def describe(self, fetched: List[tf.Operation]) -> None:
        run = frozenset(fetched)
        if len(self._described) == len(self._log.backprops) or run in self._runs:
            return
        self._runs.add(run)
        ops = upstream(run)
        new = [
            backprop
            for backprop in self._log.backprops
            if backprop not in self._described
            and any(values_of(each.gradient).op in ops for each in backprop.derivatives)
        ]
        self._described.update(new)
        if not new:
            return
        names = [op.name for op in ops if op.type in EXCHANGES]
        collectives = [name for name in names if "/gradwire_stop_" not in name]
        exact = [name for name in collectives if "/gradwire_" not in name]
        if not ops & self._tally.ops:
            if len(exact) < len(collectives):
                _say("this step keeps the script's own grace=, and --compressor has no part in it.")
            elif any(op.graph is fetched[0].graph for op in self._tally.ops):
                pass  # Another run exchanges them, and says so.
            elif collectives:
                _say(f"warning: this step compresses nothing. {_NOTHING_COMPRESSED}")
            elif any(map(is_write, ops)):
                _say(f"warning: this step exchanges no gradient. {_NOTHING_COMPRESSED}")
        if exact:
            _say(f"not compressed, as it found no gradient there: {_listed('collective', exact)}.")


def _listed(noun: str, names: List[str]) -> str:
    shown = ", ".join(sorted(names)[:_LISTED_NAMES])
    return f"{len(names):,} {noun}(s) ({shown}{', ...' if len(names) > _LISTED_NAMES else ''})"


def _say(text: str) -> None:
    if (find_placement() or ALONE).rank == 0:
        tell(f"gradwire: {text}")


def with_kernels() -> None:
    """Takes the kernels, the precision, and then what would follow `python`."""
    kernels, precision, *program = sys.argv[1:]
    kernel_choice.use_kernels(kernels, precision)
    if (find_placement() or ALONE).local_rank == 0:  # Hosts may differ.
        for caveat in kernel_choice.caveats(kernels, precision):
            tell(f"gradwire: {caveat}")
    run_as_main(program)


def main() -> None:
    """Takes the settings as JSON, and then what would follow `python`."""
    settings = json.loads(sys.argv[1])
    tally = _ByteCount(Reference.parse(settings["compressor"]).title)
    options: Dict[str, Any] = settings.pop("optimizer")
    if is_reference(settings["compressor"]):
        settings["compressor"] = Reference.parse(settings["compressor"]).load_class(Compressor)
    params = registry.complete(settings)
    if settings.get("compress_ratio") and "compress_ratio" not in params:
        raise UsageError(f"--ratio has no effect with compressor {params['compressor']}.")
    grace = grace_from_params(params)
    sends_updates = options.get("exchange") == "updates"
    if sends_updates:  # Only the rule knows the size of the gradients.
        updates.watchers.append(tally.watch)
    else:
        grace.__class__ = tally.watching(type(grace))
    drop_in.install()
    drop_in.defaults.update(options, grace=grace)
    log = BackpropLog()
    allreduces = CompressedAllreduces(log, None if sends_updates else grace)
    first_steps = _FirstSteps(log, tally)

    def before_use(graph: tf.Graph, fetched: List[tf.Operation]) -> None:
        allreduces.exchange(graph)
        first_steps.describe(fetched)

    try:
        with allreduces.collecting(), compat.patched_runs(before_use):
            run_as_main(sys.argv[2:])
    except SystemExit as leaving:
        if leaving.code not in (None, 0):
            raise
    _say(tally.describe())
