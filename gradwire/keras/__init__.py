"""All of `horovod.tensorflow.keras`, with `grace=`: `import gradwire.keras as hvd`."""

from typing import Any

from gradwire.keras import callbacks
from gradwire.keras.optimizers import DistributedOptimizer, create_distributed_optimizer, load_model
from gradwire.keras.values import allgather, allreduce, broadcast, broadcast_global_variables
from gradwire.tensorflow import init, local_size, shutdown, size
from gradwire.tensorflow import stock as _stock

__all__ = [
    "DistributedOptimizer",
    "allgather",
    "allreduce",
    "broadcast",
    "broadcast_global_variables",
    "callbacks",
    "create_distributed_optimizer",
    "init",
    "load_model",
    "local_size",
    "shutdown",
    "size",
]
__all__ += [name for name in vars(_stock.keras) if name[0] != "_" and name not in __all__]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_stock.keras, name)


def __dir__() -> Any:
    return __all__
