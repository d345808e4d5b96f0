"""Builds tiny wheels, so that `--requirements` is tested without any index."""

import os
import zipfile

from gradwire.files import gradwire_home

WITHOUT_INDEX = {"PIP_NO_INDEX": "1", "PIP_CONFIG_FILE": os.devnull}


def write_wheel(folder, name, version="1.0", needs=(), code=""):
    folder.mkdir(parents=True, exist_ok=True)
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    info = f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": f"VERSION = {version!r}\n{code}",
        f"{info}/METADATA": "\n".join([*metadata, *(f"Requires-Dist: {one}" for one in needs)]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for member, text in files.items():
            wheel.writestr(member, text)
    return path


def home_with_our_ops(folder):
    """A GRADWIRE_HOME without packages, in which nothing has to be compiled."""
    folder.mkdir()
    (folder / "ops").symlink_to(gradwire_home() / "ops")
    return folder
