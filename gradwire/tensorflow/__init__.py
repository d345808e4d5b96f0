"""All of `horovod.tensorflow`, with `grace=`: `import gradwire.tensorflow as hvd`."""

# ruff: noqa: E402 - an unsupported stack is refused before it is imported.
# ruff: noqa: F401 - what is imported here replaces Horovod's of the same name.
from typing import Any, List

from gradwire.runtime import check_stack

check_stack()

import horovod.tensorflow as _horovod

from gradwire.cc_ops.kernel_choice import use_kernels
from gradwire.checkpoints.hook import RankCheckpointHook
from gradwire.collectives.joining import join
from gradwire.collectives.roles import cross_size, is_homogeneous, local_size, size
from gradwire.optimizers.loss_scale import LossScaleOptimizer
from gradwire.tensorflow.hooks import BroadcastGlobalVariablesHook
from gradwire.tensorflow.wrappers import (
    DistributedGradientTape,
    DistributedOptimizer,
    allreduce,
    grouped_allreduce,
    init,
    local_size_op,
    shutdown,
    size_op,
)

__all__ = ["LossScaleOptimizer", "RankCheckpointHook", "use_kernels"]
__all__ += [name for name in dir(_horovod) if name[0] != "_"]


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(_horovod, name)


def __dir__() -> List[str]:
    return __all__
