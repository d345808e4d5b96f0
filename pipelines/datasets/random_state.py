"""The global generators of `random` and NumPy, which a data set's Python code may draw from."""

import contextlib
import random
import threading
from typing import Any, Iterator, Tuple

import numpy as np

IN_USE = threading.RLock()
"""Held by a thread that seeds those generators, or that runs a user's code which may draw."""


def seed_python(seed: int) -> None:
    with IN_USE:
        random.seed(seed)
        np.random.seed(seed % 2**32)


class RandomState:
    """A state of both generators: at first, the one that they have now."""

    def __init__(self) -> None:
        self._state = _current()

    def is_current(self) -> bool:
        (python, numpy), (own_python, own_numpy) = _current(), self._state
        return python == own_python and all(map(np.array_equal, numpy, own_numpy))

    def restore(self) -> None:
        with IN_USE:
            random.setstate(self._state[0])
            np.random.set_state(self._state[1])

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """The block draws from this state and advances it, and leaves the process's own alone."""
        with IN_USE, keeping_random_state():
            self.restore()
            try:
                yield
            finally:
                self._state = _current()


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    before = RandomState()
    try:
        yield
    finally:
        before.restore()


def _current() -> Tuple[Any, Any]:
    with IN_USE:
        return random.getstate(), np.random.get_state()
