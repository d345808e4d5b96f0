"""Installs locked conda-forge packages with py-rattler, so that the host needs no conda tool.

A script for the host's Python: `conda_install.py INSTALLER_FOLDER LOCK PREFIX CACHE`.
"""

import asyncio
import importlib
import os
import sys
import types
import typing
from pathlib import Path
from typing import Any, List

# These use 3.8's syntax, and serve lock files and package archives, which we do not read.
_NEWER_MODULES = ("lock", "package.about_json", "package.index_json", "package.paths_json")


class _Unused(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return object


def _adapt_to_python_37() -> None:
    """py-rattler has no release for 3.7, but its compiled library loads there."""
    backports = importlib.import_module("typing_extensions")
    for name in ("Literal", "Protocol", "TypedDict", "runtime_checkable"):
        setattr(typing, name, getattr(backports, name))
    for name in _NEWER_MODULES:
        sys.modules[f"rattler.{name}"] = _Unused(name)


async def _install(pins: List[List[str]], prefix: Path, cache: Path) -> None:
    rattler = importlib.import_module("rattler")
    records = await rattler.solve(
        [os.environ.get("GRADWIRE_CONDA_MIRROR") or "conda-forge"],
        [f"{name} =={version} {build}" for name, version, build in pins],
        gateway=rattler.Gateway(cache_dir=cache / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    unlocked = {record.name.normalized for record in records} - {pin[0] for pin in pins}
    if unlocked:
        print("Also needed, and not in the lock file:", *sorted(unlocked), flush=True)
    await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=False)


def main(installer: str, lock: str, prefix: str, cache: str) -> None:
    sys.path.insert(0, installer)
    if sys.version_info < (3, 8):
        _adapt_to_python_37()
    lines = Path(lock).read_text().splitlines()
    pins = [line.split("=") for line in lines if line and not line.startswith("#")]
    asyncio.run(_install(pins, Path(prefix), Path(cache)))


if __name__ == "__main__":
    main(*sys.argv[1:])
    # py-rattler's threads can crash an interpreter that is shutting down.
    os._exit(0)
