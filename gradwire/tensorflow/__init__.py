"""All of `horovod.tensorflow`, with `grace=`: `import gradwire.tensorflow as hvd`."""

# ruff: noqa: E402 - an unsupported stack is refused before it is imported.
from typing import Any

from gradwire.runtime import check_stack

check_stack()

import horovod.tensorflow as _horovod

from gradwire.checkpoints.hook import RankCheckpointHook
from gradwire.collectives.roles import local_size, size
from gradwire.optimizers.loss_scale import LossScaleOptimizer
from gradwire.tensorflow.hooks import BroadcastGlobalVariablesHook
from gradwire.tensorflow.wrappers import (
    DistributedGradientTape,
    DistributedOptimizer,
    allreduce,
    init,
    shutdown,
    size_op,
)

__all__ = [
    "BroadcastGlobalVariablesHook",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "LossScaleOptimizer",
    "RankCheckpointHook",
    "allreduce",
    "init",
    "local_size",
    "shutdown",
    "size",
    "size_op",
]
__all__ += [name for name in dir(_horovod) if name[0] != "_" and name not in __all__]


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(_horovod, name)


def __dir__() -> Any:
    return __all__
