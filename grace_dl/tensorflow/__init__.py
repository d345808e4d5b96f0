"""GRACE's base classes and modules. Importing this adds `grace=` to Horovod's functions, in memory.

Each part has a module, such as `compressor.topk`, named by its key in `grace_from_params`.
"""

import sys
import types
from typing import Mapping

from gradwire import drop_in
from gradwire.compression import Communicator, Compressor, Memory, grace_from_params, registry

__all__ = ["Communicator", "Compressor", "Memory"]


def _add_module(path: str, **contents: object) -> None:
    module = sys.modules[path] = types.ModuleType(path)
    vars(module).update(contents)
    parent, _, name = path.rpartition(".")
    setattr(sys.modules[parent], name, module)


def _add_package(kind: str, parts: Mapping[str, type]) -> None:
    _add_module(f"{__name__}.{kind}", __path__=[])
    for key, part in parts.items():
        _add_module(f"{__name__}.{kind}.{key}", **{part.__name__: part})


_add_module(f"{__name__}.helper", grace_from_params=grace_from_params)
_add_package("compressor", registry.COMPRESSORS)
_add_package("memory", registry.MEMORIES)
_add_package("communicator", registry.COMMUNICATORS)
drop_in.install()
