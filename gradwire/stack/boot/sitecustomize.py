"""Makes gradwire importable in the stack's Python, from wherever the host has it.

Python imports this module at start-up because its folder is on PYTHONPATH. The folder that holds
gradwire cannot go there: it may be the site-packages of another Python version.
"""

import os
import site
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec

PACKAGES = ("gradwire", "grace_dl")

_BOOT = os.path.dirname(os.path.abspath(__file__))
_HOST_FOLDER = os.path.normpath(os.path.join(_BOOT, "..", "..", ".."))


class _HostPackages:
    """Finds PACKAGES, and nothing else, in the host's folder."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        return PathFinder.find_spec(name, [_HOST_FOLDER]) if name in PACKAGES else None


def _run_hidden_sitecustomize() -> None:
    """Runs the installation's own module of this name, which this one hides."""
    spec = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if entry != _BOOT])
    if spec and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


sys.meta_path.insert(0, _HostPackages)
_run_hidden_sitecustomize()
if os.environ.get("GRADWIRE_PACKAGES"):
    site.addsitedir(os.environ["GRADWIRE_PACKAGES"])
# In the private stack the user's PYTHONPATH comes last, so that it cannot shadow a pinned package.
sys.path.extend(filter(None, os.environ.get("GRADWIRE_USER_PATH", "").split(os.pathsep)))
