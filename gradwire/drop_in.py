"""Puts gradwire's functions in the place of Horovod's, for scripts that were written for GRACE.

Only this process's memory changes.
"""

import functools
import inspect
import sys
from types import ModuleType
from typing import Any, Callable, Dict

import gradwire.keras
import gradwire.tensorflow
from gradwire.compression.communicators import Communicator
from gradwire.compression.engine.eager import not_converted
from gradwire.runtime import prepare_rank
from gradwire.tensorflow import stock


@functools.lru_cache(maxsize=None)
def install() -> None:
    """Later calls do nothing."""
    tensorflow, keras = gradwire.tensorflow, gradwire.keras
    replacements: Dict[int, Any] = {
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
        (stock.tensorflow, tensorflow, "DistributedGradientTape"),
        (stock.keras, keras, "load_model"),
    ):
        for name in ("DistributedOptimizer", "allreduce", special):
            original = getattr(theirs, name)
            replacements[id(original)] = _with_grace(original, getattr(ours, name))
    grouped = stock.tensorflow.grouped_allreduce
    replacements[id(grouped)] = _with_grace(grouped, tensorflow.grouped_allreduce)
    _rebind(replacements)
    if stock.tensorflow.is_initialized():
        prepare_rank()  # Too late for MPI's settings, but not for the rest.


def _rebind(replacements: Dict[int, Any]) -> None:
    """In every module, since a script may already have run `from horovod.tensorflow import ...`."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # A lazy module would load if it were asked for its attributes.
            namespace = object.__getattribute__(module, "__dict__")
            for name, value in list(namespace.items()):
                if id(value) in replacements:
                    namespace[name] = replacements[id(value)]


def _with_grace(original: Callable[..., Any], ours: Callable[..., Any]) -> Any:
    """Calls `ours` if there is a `grace`, which may stand anywhere among the positional arguments.

    GRACE's patches insert it into the middle of Horovod's signatures.
    """
    compression = list(inspect.signature(original).parameters).index("compression")

    @functools.wraps(ours)
    def call(*args: Any, **kwargs: Any) -> Any:
        if "grace" not in kwargs:
            for place, value in enumerate(args):
                # None is no compression, so in that place it is a `grace` that is switched off.
                if isinstance(value, Communicator) or (value is None and place == compression):
                    args, kwargs["grace"] = args[:place] + args[place + 1 :], value
                    break
        if kwargs.get("grace") is not None:
            return ours(*args, **kwargs)
        kwargs.pop("grace", None)
        return original(*args, **kwargs)

    return not_converted(call)
