"""Generators of a thread's own, in place of the global ones of `random` and NumPy.

A data set's Python code then draws the same numbers on any rank and thread, and takes none from
the program around it.
"""

import collections.abc
import contextlib
import functools
import gc
import inspect
import io
import random
import threading
from typing import Any, Callable, Dict, Iterator, List, NamedTuple

import numpy as np

from gradwire import compat
from gradwire.user_code import is_users_file

_SEARCHED_OBJECTS = 5000
_thread = threading.local()


class Generators(NamedTuple):
    python: Any
    numpy: Any

    @classmethod
    def seeded(cls, seed: int) -> "Generators":
        return cls(random.Random(seed), np.random.RandomState(seed % 2**32))

    def copy(self) -> "Generators":
        twin = Generators.seeded(0)
        twin.take_state(self)
        return twin

    def branch(self) -> "Generators":
        """Others, whose numbers follow from the state of these and are not theirs."""
        python, numpy = self.copy()
        return Generators(
            random.Random(python.random()), np.random.RandomState(numpy.randint(2**32))
        )

    def take_state(self, other: "Generators") -> None:
        self.python.setstate(other.python.getstate())
        self.numpy.set_state(other.numpy.get_state())

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        _redirect()
        _thread.generators = self
        try:
            yield
        finally:
            del _thread.generators


GLOBAL = Generators(random.seed.__self__, np.random.seed.__self__)  # type: ignore[attr-defined]


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    before = GLOBAL.copy()
    try:
        yield
    finally:
        GLOBAL.take_state(before)


@functools.lru_cache(maxsize=None)
def _redirect() -> None:
    """Each of the two modules' functions is a method of its global generator."""

    def redirected(place: int, method: Any) -> Callable[..., Any]:
        @functools.wraps(method)
        def draw(*args: Any, **kwargs: Any) -> Any:
            generator = getattr(_thread, "generators", GLOBAL)[place]
            return getattr(generator, method.__name__)(*args, **kwargs)

        return draw

    replacements: Dict[int, object] = {}
    for place, module in enumerate([random, np.random]):
        for method in vars(module).values():
            if getattr(method, "__self__", None) is GLOBAL[place]:
                replacements[id(method)] = redirected(place, method)
    compat.rebind(replacements)


def has_own_state(function: object) -> bool:
    """Whether it can reach a generator of numbers, or an iterator, that each call would advance."""
    found, seen = [function], {id(function), *map(id, GLOBAL)}
    for each in found:
        kinds = random.Random, np.random.RandomState, np.random.Generator, collections.abc.Iterator
        if isinstance(each, kinds) and not isinstance(each, io.IOBase):
            return True
        for other in _reached_from(each):
            if id(other) not in seen and len(found) < _SEARCHED_OBJECTS:
                seen.add(id(other))
                found.append(other)
    return False


def _reached_from(value: object) -> List[object]:
    if inspect.isfunction(value):
        is_own = is_users_file(value.__code__.co_filename)
        named = [value.__globals__.get(name) for name in value.__code__.co_names if is_own]
        return [*named, *(value.__closure__ or ()), *(value.__defaults__ or ())]
    is_library = type(value).__module__.startswith(("tensorflow", "logging", "_io"))
    is_end = inspect.ismodule(value) or inspect.isclass(value) or is_library
    return [] if is_end else gc.get_referents(value)[: _SEARCHED_OBJECTS // 10]
