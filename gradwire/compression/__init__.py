"""Compressors, memories and communicators, with GRACE's interface.

grc = Allgather(TopKCompressor(0.01), ResidualMemory(), hvd.size())
"""

from typing import Any, Dict, List

from gradwire.compression.catalog import COMMUNICATORS, COMPRESSORS, MEMORIES
from gradwire.lazy import exports
from gradwire.runtime import check_stack

_names: Dict[str, List[str]] = {
    ".compressor": ["Compressor"],
    ".memory": ["Memory"],
    ".communicators": ["Communicator"],
    ".stacked": ["StackedCompressor"],
    ".registry": ["grace_from_params"],
}
for _parts in (COMPRESSORS, MEMORIES, COMMUNICATORS):
    for _entry in _parts.values():
        _names.setdefault(_entry.module, []).append(_entry.class_name)
__all__, _import = exports(__name__, _names)


def __getattr__(name: str) -> Any:
    if name in __all__:
        check_stack()  # An unsupported stack is refused before it is imported.
    globals()[name] = _import(name)
    return globals()[name]


def __dir__() -> List[str]:
    return __all__
