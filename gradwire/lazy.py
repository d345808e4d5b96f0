"""Public names, and other people's packages, that are imported on first use.

The command line reads parts of several packages under a Python that has no TensorFlow.
"""

import importlib
from typing import Any, Callable, List, Mapping, Sequence, Tuple

from gradwire.errors import SetupError


def exports(
    package: str, names: Mapping[str, Sequence[str]]
) -> Tuple[List[str], Callable[[str], Any]]:
    """A package's `__all__` and `__getattr__`, from the public names of each module."""
    homes = {name: module for module in names for name in names[module]}

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(homes[name], package), name)

    return sorted(homes), get


def import_needed(module: str, purpose: str, package: str = "") -> Any:
    """For a package that a user's own stack needs only for one `purpose`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise SetupError(
            f"{purpose} needs {package}, which this Python cannot import ({error}). Install it "
            f"with `python -m pip install {package}`."
        ) from None
