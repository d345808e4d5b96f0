"""`--requirements`: a user's packages, installed once into a folder beside the stack.

The folder is a virtual environment that sees the stack's packages. So pip installs nothing that the
stack already has, and can remove nothing from it. The ranks still run the stack's own Python.
"""

import functools
import hashlib
import os
import re
import site
from pathlib import Path
from typing import List

from gradwire.errors import UsageError
from gradwire.files import gradwire_home, user_path
from gradwire.stack.installation import Installation, InstallStage
from gradwire.stack.interpreter import Stack
from gradwire.stack.private import is_in_private_stack, pip_environment, with_compilers
from gradwire.stack.requirements_file import digest_of
from gradwire.text import text_if_any

# Each installs the module `tensorflow`, and the stack's would hide it.
_TENSORFLOWS = (
    *("tensorflow", "tensorflow-cpu", "tensorflow-gpu", "tensorflow-rocm"),
    *("intel-tensorflow", "nvidia-tensorflow", "tf-nightly", "tf-nightly-gpu"),
)
_NO_VERSION = "0.dev0"

# They would send the packages elsewhere, or show pip some that the ranks will not see.
_MISLEADING = re.compile(r"PYTHON(PATH|HOME)|PIP_(TARGET|PREFIX|ROOT|PYTHON|REQUIREMENT|DRY_RUN)")

# Run by the new environment's Python, with the file of pins and then the stack's site folders.
_SHOW_THE_STACK = f"""
import os, subprocess, sys, sysconfig
with open(os.path.join(sysconfig.get_path("purelib"), "stack.pth"), "wb") as file:
    file.write(os.fsencode("\\n".join(sys.argv[2:])))
listing = [sys.executable, "-I", "-m", "pip", "list", "--format=freeze"]
pins = subprocess.check_output(listing, text=True).split()
names = [pin.split("==")[0].lower().replace("_", "-") for pin in pins]
pins += [name + "=={_NO_VERSION}" for name in {_TENSORFLOWS} if name not in names]
with open(sys.argv[1], "w") as file:
    file.write("\\n".join(pins))
"""


class Requirements:
    def __init__(self, file: str) -> None:
        """Refuses a file that cannot be read."""
        self._file = user_path(file)
        self._digest = digest_of(self._file)

    def folder(self, stack: Stack) -> Path:
        """The same for the same requirements, until the stack or a package in it changes."""
        present = [name for folder in _site_folders(stack) for name in distributions_in(folder)]
        key = ascii([str(stack.python), present, self._digest])
        name = hashlib.sha256(key.encode()).hexdigest()[:12]
        return Path(os.path.realpath(gradwire_home())) / "packages" / name

    def install(self, stack: Stack) -> Path:
        """Returns the packages' site folder. Once that is complete, this only reads."""
        folder = self.folder(stack)
        installation = Installation(folder, [self._step(stack, folder)])
        installation.complete(f"Installing the packages of {self._file} in {folder}, once.")
        (packages,) = folder.glob("env/lib/*/site-packages")
        return packages

    def _step(self, stack: Stack, folder: Path) -> InstallStage:
        prefix, pins = folder / "env", folder / "stack.txt"
        python = [str(prefix / "bin" / "python"), "-I"]
        pip = [*python, "-m", "pip", "install", "--prefix", str(prefix), "--no-warn-conflicts"]
        pip += ["--constraint", str(pins), "--requirement", str(self._file.absolute())]
        commands = [
            [str(stack.python), "-I", "-m", "venv", "--without-pip", str(prefix)],
            [*python, "-c", _SHOW_THE_STACK, str(pins), *map(str, _site_folders(stack))],
            with_compilers(stack.python, pip) if is_in_private_stack(stack.python) else pip,
        ]
        return InstallStage(
            f"pip install -r {self._file}",
            commands,
            pip_environment(stack.environment(), _MISLEADING),
            clears=[prefix],
            working_folder=Path.cwd(),
            on_failure=functools.partial(_refuse_other_versions, self._file, pins),
        )


def distributions_in(site_folder: Path) -> List[str]:
    """Each as `name-version`."""
    return sorted(path.stem for path in site_folder.glob("*.*-info"))


def _site_folders(stack: Stack) -> List[Path]:
    if stack.is_private:
        return [stack.python.parents[1] / "lib" / "python3.7" / "site-packages"]
    # Any other stack is the running Python.
    users = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [Path(folder) for folder in [*users, *site.getsitepackages()]]


def _refuse_other_versions(file: Path, pins: Path, output: str) -> None:
    """Raises UsageError if pip has failed because the stack's versions are fixed."""
    lines = text_if_any(pins).split()
    versions = {_canonical(line.split("==")[0]): line.split("==")[-1] for line in lines}
    causes = output.rpartition("The conflict is caused by:")[2].partition("To fix this")[0]
    for name in re.findall(
        r"(?:\(constraint\)|No matching distribution found for) ([\w.-]+)", causes
    ):
        version = versions.get(_canonical(name))
        if version is None:
            continue
        wishes = [
            line.strip().replace("The user requested", "it asks for")
            for line in causes.splitlines()
            if re.search("depends on|The user requested", line)
            and not line.endswith(f"(constraint) {name}=={version}")
        ]
        wanted = f"{name}, which is another TensorFlow than the stack's"
        if version != _NO_VERSION:
            wanted = f"another {name} than the stack's {version}"
        if wishes:
            wanted += f": {'; '.join(wishes[:3])}"
        raise UsageError(
            f"{file} needs {wanted}. The stack's packages cannot be replaced, so loosen that "
            "requirement or leave it out."
        )


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
