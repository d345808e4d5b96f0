"""Reads a pickled dict of numbers, text and arrays, without running anything that it names."""

import io
import pickle
import re
from pathlib import Path
from typing import Any, Callable, Dict, Tuple

import numpy as np

from gradwire.errors import DataError
from gradwire.pipelines.io.binary_files import reading

MAX_PICKLE_BYTES = 256 << 20


def load_plain_data(path: Path) -> Dict[str, Any]:
    with reading(path):
        if path.stat().st_size > MAX_PICKLE_BYTES:
            raise DataError(f"{path}: is larger than 256 MiB, the limit for a pickled batch.")
        content = path.read_bytes()
    try:
        stored = _Unpickler(io.BytesIO(content), encoding="bytes").load()
        return {_plain(key): _plain(value) for key, value in stored.items()}
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise DataError(f"{path}: is not a pickled dict of plain data: {error}.") from None


class _Dtype:
    """Stands in for NumPy's type, which could be made to take bytes for object pointers."""

    def __init__(self, code: object, *flags: object) -> None:
        self.code = _plain(code)
        if not re.fullmatch("[iu][1248]", self.code):
            raise ValueError(f"it has an array of type {self.code}, not of whole numbers")

    def __setstate__(self, state: Tuple[Any, ...]) -> None:
        self.code = (">" if _plain(state[1]) == ">" else "<") + self.code


class _Array:
    def __init__(self, *placeholder: object) -> None:
        self.values = np.empty(0)

    def __setstate__(self, state: Tuple[Any, ...]) -> None:
        shape, dtype, is_fortran, content = state[-4:]
        order = "F" if is_fortran else "C"
        self.values = _numbers(dtype, content).reshape(shape, order=order)


def _numbers(dtype: _Dtype, content: bytes) -> np.ndarray:
    return np.frombuffer(content, dtype.code)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., object]:
        stand_ins: Dict[Tuple[str, str], Callable[..., object]] = {
            ("numpy", "_reconstruct"): _Array,
            ("numpy", "ndarray"): _Array,
            ("numpy", "dtype"): _Dtype,
            ("numpy", "scalar"): lambda dtype, content: _numbers(dtype, content).item(),
            # How Python 3 writes bytes under the older protocols.
            ("_codecs", "encode"): lambda text, encoding: text.encode("latin-1"),
        }
        key = module.partition(".")[0], name
        if key not in stand_ins:
            raise pickle.UnpicklingError(f"it would run {module}.{name}, which is refused")
        # Wrapped, so that a pickle cannot set attributes on the classes themselves.
        return lambda *arguments: stand_ins[key](*arguments)


def _plain(value: object) -> Any:
    if isinstance(value, list):
        # Lists that share lists would unfold without bound, and no batch needs them.
        return [None if isinstance(item, (list, tuple)) else _plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode("utf-8", "replace")
    return value.values if isinstance(value, _Array) else value
