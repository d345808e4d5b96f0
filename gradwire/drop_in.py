"""Puts gradwire's functions in the place of Horovod's, for scripts that were written for GRACE.

Only this process's memory changes.
"""

import functools
import inspect
from typing import Callable, Dict

import gradwire.keras
import gradwire.tensorflow
from gradwire import compat
from gradwire.compression.communicators import Communicator
from gradwire.compression.engine.eager import not_converted
from gradwire.errors import UsageError
from gradwire.runtime import prepare_rank

defaults: Dict[str, object] = {}
"""`grace=` and its like, for the optimizers and tapes that a script makes without one."""


@functools.lru_cache(maxsize=None)
def install() -> None:
    """Later calls do nothing."""
    stock, tensorflow, keras = compat.stock_horovod(), gradwire.tensorflow, gradwire.keras
    replacements: Dict[int, object] = {
        id(stock.tensorflow.init): tensorflow.init,
        id(stock.tensorflow.shutdown): tensorflow.shutdown,
        id(stock.tensorflow.join): tensorflow.join,
        id(stock.tensorflow.size): tensorflow.size,
        id(stock.tensorflow.local_size): tensorflow.local_size,
        id(stock.tensorflow.BroadcastGlobalVariablesHook): tensorflow.BroadcastGlobalVariablesHook,
        id(stock.callbacks.BroadcastGlobalVariablesCallback): (
            keras.callbacks.BroadcastGlobalVariablesCallback
        ),
    }
    for theirs, ours, special in (
        (stock.tensorflow, tensorflow, ["DistributedGradientTape", "grouped_allreduce"]),
        (stock.keras, keras, ["load_model"]),
    ):
        for name in ("DistributedOptimizer", "allreduce", *special):
            original = getattr(theirs, name)
            replacements[id(original)] = _with_grace(original, getattr(ours, name))
    compat.rebind(replacements)
    if stock.tensorflow.is_initialized():
        prepare_rank()  # Too late for MPI's settings, but not for the rest.


def _with_grace(
    original: Callable[..., object], ours: Callable[..., object]
) -> Callable[..., object]:
    """Calls `ours` if there is a `grace`, which may stand anywhere among the positional arguments.

    GRACE's patches insert it into the middle of Horovod's signatures.
    """
    compression = list(inspect.signature(original).parameters).index("compression")

    @functools.wraps(ours)
    def call(*args: object, **kwargs: object) -> object:
        if "grace" not in kwargs:
            for place, value in enumerate(args):
                # None is no compression, so in that place it is a `grace` that is switched off.
                if isinstance(value, Communicator) or (value is None and place == compression):
                    args, kwargs["grace"] = args[:place] + args[place + 1 :], value
                    break
        if kwargs.get("grace") is None and "allreduce" not in ours.__name__:
            if "exchange" in defaults and "Tape" in ours.__name__:
                raise UsageError("--sync updates needs DistributedOptimizer, and this is a tape.")
            kwargs.update(defaults)
        if kwargs.get("grace") is not None:
            return ours(*args, **kwargs)
        kwargs.pop("grace", None)
        return original(*args, **kwargs)

    return not_converted(call)
