"""A user's file or module, as `--model` and `--compressor` name it."""

import hashlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, Callable, Container, NamedTuple, Optional, Tuple, Type, TypeVar

from gradwire.errors import UsageError, did_you_mean
from gradwire.files import user_path

T = TypeVar("T")

_LIBRARIES = (
    *(os.path.join(folder, "lib", "") for folder in (sys.prefix, sys.base_prefix)),
    os.path.join(os.path.dirname(__file__), ""),
    "<",
)


class Reference(NamedTuple):
    """`path/to/file.py` or `package.module`, and perhaps a `:Class` in it."""

    source: str
    name: str = ""

    @classmethod
    def parse(cls, text: str) -> "Reference":
        source, colon, name = text.rpartition(":")
        return cls(source, name) if colon and name.isidentifier() else cls(text)

    def __str__(self) -> str:
        return f"{self.source}:{self.name}" if self.name else self.source

    @property
    def is_file(self) -> bool:
        return self.source.endswith(".py") or "/" in self.source

    @property
    def title(self) -> str:
        """What stays the same when the code is moved."""
        return self.name or (Path(self.source).stem if self.is_file else self.source.split(".")[-1])

    def located(self) -> "Reference":
        """With a file's absolute path. Runs nothing."""
        if not self.is_file:
            if not all(part.isidentifier() for part in self.source.split(".")):
                raise UsageError(f"{self}: that is neither a .py file nor a module's name.")
            return self
        path = user_path(self.source)
        if not path.is_file():
            cause = "that is a folder, not a .py file" if path.is_dir() else "no such file"
            raise UsageError(f"{self}: {cause}.")
        if path.suffix != ".py":
            raise UsageError(f"{self}: the file's name must end in .py.")
        return self._replace(source=os.path.abspath(path))

    def load(self) -> ModuleType:
        """Runs it once in a process. Its neighbours can be imported, as a script's can."""
        folder = str(Path(self.source).parent) if self.is_file else os.getcwd()
        if folder not in sys.path:
            # Last, so that a user's `random.py` cannot break the libraries.
            sys.path.append(folder)
        if self.is_file:
            return _load_file(self.source)
        try:
            return importlib.import_module(self.source)
        except ModuleNotFoundError as error:
            if not f"{self.source}.".startswith(f"{error.name}."):
                raise
            raise UsageError(
                f"There is no module {self.source} in {folder}, on PYTHONPATH or in the stack."
            ) from None

    def load_class(self, base: Type[T]) -> Type[T]:
        classes = {
            name: value
            for name, value in vars(self.load()).items()
            if isinstance(value, type) and issubclass(value, base) and value is not base
        }
        if self.name not in classes:
            raise UsageError(
                f"{self.source} has no subclass of {base.__name__} named {self.name}."
                + did_you_mean(self.name, classes)
            )
        return classes[self.name]

    def sha256(self) -> Optional[str]:
        file = getattr(self.load(), "__file__", None)
        return hashlib.sha256(Path(file).read_bytes()).hexdigest() if file else None


def is_users_file(name: str) -> bool:
    """For a frame of a traceback."""
    return not name.startswith(_LIBRARIES)


def is_reference(text: str) -> bool:
    """Whether `text` has the form of one. A bare word may be a misspelt built-in name instead."""
    return bool(re.search("[./:]", text))


def identity(text: str, built_in: Container[str]) -> Tuple[bool, str]:
    """Equal for two names of one built-in part, or of one piece of code before and after a move."""
    return text in built_in, Reference.parse(text).title


def is_importable(word: str) -> bool:
    """From the working folder, or by this Python. Runs nothing."""
    finder = importlib.machinery.PathFinder
    found = word.isidentifier() and finder.find_spec(word, [os.getcwd(), *sys.path])
    return bool(found and found.loader and found.origin not in (None, "namespace"))


def _load_file(path: str) -> ModuleType:
    # Under its own name if that is free, so that a neighbour that imports it gets this copy.
    name = Path(path).stem
    found = importlib.util.find_spec(name) if name.isidentifier() else None
    if found is None or found.origin != path:
        name = f"gradwire_user_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        loader = importlib.machinery.SourceFileLoader(name, path)
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def call_with(function: Callable[..., Any], **offered: Any) -> Any:
    """Passes those arguments that it has by name, as Estimator does."""
    wanted = inspect.signature(function).parameters
    for name, each in wanted.items():
        is_named = each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        if is_named and each.default is each.empty and name not in offered:
            raise UsageError(
                f"{getattr(function, '__name__', function)} takes an argument {name}, and can be "
                f"given only {', '.join(offered)}."
            )
    return function(**{name: value for name, value in offered.items() if name in wanted})
