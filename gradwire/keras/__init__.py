"""All of `horovod.tensorflow.keras`, with `grace=`: `import gradwire.keras as hvd`."""

# ruff: noqa: E402 - an unsupported stack is refused before it is imported.
# ruff: noqa: F401 - what is imported here replaces Horovod's of the same name.
from typing import Any, List

from gradwire.runtime import check_stack

check_stack()

from gradwire.compat import stock_horovod
from gradwire.keras import callbacks
from gradwire.keras.optimizers import DistributedOptimizer, create_distributed_optimizer, load_model
from gradwire.keras.values import allgather, allreduce, broadcast, broadcast_global_variables
from gradwire.tensorflow import init, local_size, shutdown, size

__all__ = ["create_distributed_optimizer"]
__all__ += [name for name in vars(stock_horovod().keras) if name[0] != "_"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(stock_horovod().keras, name)


def __dir__() -> List[str]:
    return __all__
