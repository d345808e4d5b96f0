"""Prints the public names, parameters and flags of the gradwire that it imports, as JSON.

It runs in a process of its own, since importing `grace_dl` patches Horovod.
"""

import contextlib
import importlib
import inspect
import io
import json
import pkgutil
import re

import grace_dl
from gradwire.cli.main import COMMANDS, main
from gradwire.estimators.catalog import TASKS, task_class
from gradwire.jobs.request import JobFlags
from gradwire.jobs.spec import resolve

MODULES = [
    *(f"gradwire.{name}" for name in ("compression", "errors", "gathering", "kungfu", "tune")),
    *(f"gradwire.{name}" for name in ("estimators", "estimators.flow", "models.flow", "pipelines")),
    *(f"gradwire.{name}" for name in ("keras", "keras.callbacks", "tensorflow")),
    *(found.name for found in pkgutil.walk_packages(grace_dl.__path__, "grace_dl.")),
]
SINGLE_NAMES = [("gradwire.benchmarks.namespaces", "linked_hosts")]


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("gradwire")


def parameters(function):
    """Each as "name", "name=default", "*name" or "**name", with a "*" before keyword-only ones."""
    words = []
    for each in inspect.signature(function).parameters.values():
        if each.kind == each.KEYWORD_ONLY and not any(word[0] == "*" for word in words):
            words.append("*")
        word = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "") + each.name
        if each.default is not each.empty:
            is_plain = isinstance(each.default, (type(None), bool, int, float, str))
            word += f"={each.default!r}" if is_plain else "=..."
        words.append(word)
    return words


def describe(path, value):
    """Horovod's and TensorFlow's own functions need only be there."""
    if not is_ours(value) or not (inspect.isclass(value) or inspect.isfunction(value)):
        return {path: None}
    if not inspect.isclass(value):
        return {path: parameters(value)}
    described = {path: None if issubclass(value, BaseException) else parameters(value)}
    for base in reversed([base for base in value.__mro__ if is_ours(base)]):
        for name, member in vars(base).items():
            if not name.startswith("_"):
                is_method = inspect.isfunction(member)
                described[f"{path}.{name}"] = parameters(member) if is_method else None
    return described


def names():
    public = list(SINGLE_NAMES)
    for path in MODULES:
        module = importlib.import_module(path)
        own = [name for name, value in vars(module).items() if name[0] != "_" and is_ours(value)]
        public += [(path, name) for name in getattr(module, "__all__", own)]
    described = {}
    for path, name in public:
        described.update(describe(f"{path}.{name}", getattr(importlib.import_module(path), name)))
    return described


def flags(command):
    """Its flags, their choices, and the names that `bench` lists."""
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main([command, "--help"])
    text = printed.getvalue()
    words = re.findall(r"^  ([a-z]+) ", text.partition("\nbenchmarks:")[2], re.MULTILINE)
    for usage in re.findall(r"^  (-\S.*?)(?:  |$)", text, re.MULTILINE):
        spellings = re.findall(r"(?:^|, )(--?[a-z][\w-]*)", usage)
        choices = [one for found in re.findall(r"{(.*?)}", usage) for one in found.split(",")]
        words += [*spellings, *(f"{spellings[0]} {choice}" for choice in choices)]
    return words


def presets():
    return {
        f"--model {model} --preset {preset} --set": list(
            resolve(JobFlags(model, preset=preset)).params
        )
        for model in TASKS
        for preset in ("default", *task_class(model).PRESETS)
    }


if __name__ == "__main__":
    words = {**{command: flags(command) for command in COMMANDS}, **presets()}
    print(json.dumps({"names": names(), "command line": words}))
