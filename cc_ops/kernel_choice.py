"""Chooses between TensorFlow's own kernels and those in cc_ops/fusion and cc_ops/onednn."""

import contextlib
import ctypes
import functools
from typing import Iterator, List, NamedTuple, Optional

from gradwire import cc_ops
from gradwire.cc_ops import build
from gradwire.errors import UsageError
from gradwire.stack.onednn import why_no_onednn

# In the order of `Choice` in onednn/labelling.h.
STOCK, ONEDNN, WINOGRAD = KERNELS = ("stock", "onednn", "winograd")


class Kernels(NamedTuple):
    """The arguments of `use_kernels`."""

    name: str = STOCK
    precision: str = "fp32"
    is_built_in: bool = False

    def use(self) -> str:
        return use_kernels(self.name, self.precision, is_built_in=self.is_built_in)


_chosen = Kernels()


@contextlib.contextmanager
def using(kernels: Optional[Kernels]) -> Iterator[None]:
    """Within the block, sessions run these kernels. None leaves the process's choice."""
    before = _chosen
    (kernels or before).use()
    try:
        yield
    finally:
        before.use()


def use_kernels(
    kernels: str = ONEDNN, precision: str = "fp32", *, is_built_in: bool = False
) -> str:
    """Chooses the CPU kernels of this process's sessions, and returns the choice that holds.

    Call it before the first `Session.run`. No graph is changed, so that what is saved or exported
    loads anywhere.

    Args:
        kernels: `onednn` changes only last digits. `winograd` is faster still, but turns an
            exact 0 into a small number of either sign, and spreads a NaN over 4 x 4 pixels. Both
            become `stock` where the stack has no oneDNN.
        precision: with `bf16`, oneDNN's convolutions round their operands to bfloat16. Their sums
            and results stay float32.
        is_built_in: the graph is one of gradwire's networks, which all the kernels suit.
    """
    if kernels not in KERNELS:
        raise UsageError(f"kernels is {kernels!r}; use one of {', '.join(KERNELS)}.")
    if precision not in ("fp32", "bf16"):
        raise UsageError(f"The kernels' precision is {precision!r}; use fp32 or bf16.")
    global _chosen
    _chosen = Kernels(kernels, precision, is_built_in)
    is_needed = kernels != STOCK or _library.cache_info().currsize > 0
    library = _library() if is_needed else None
    if library is None:
        return STOCK
    choice = KERNELS.index(WINOGRAD if is_built_in and kernels != STOCK else kernels)
    library.gradwire_choose_kernels(choice, precision == "bf16")
    return kernels


def caveats(kernels: str, precision: str) -> List[str]:
    """Where this host gives less than was asked for."""
    found = []
    if kernels != STOCK and _library() is None:
        found.append(f"TensorFlow's slower kernels run, because {why_no_onednn()}.")
    if precision == "bf16" and (found or kernels == STOCK):
        found.append("bf16 saves no time: with the stock kernels, everything stays float32.")
    elif precision == "bf16" and not has_bfloat16():
        found.append(
            "bf16 saves no time on this processor, which lacks AVX-512 BF16. The convolutions "
            "round as it would, and compute in float32."
        )
    return found


def has_bfloat16() -> bool:
    """Whether bfloat16 convolutions run on the processor's own instructions for them."""
    library = _library()
    return library is not None and bool(library.gradwire_has_bfloat16())


def describe_kernels() -> str:
    """What `onednn` gives on this host."""
    library = _library()
    if library is None:
        return f"stock, because {why_no_onednn()}"
    bfloat16 = "is fast" if has_bfloat16() else "saves no time"
    return f"{library.gradwire_onednn_description().decode()}; bf16 {bfloat16} here"


@functools.lru_cache(maxsize=None)
def _library() -> Optional[ctypes.CDLL]:
    sources = build.onednn_library()
    if sources is None:
        return None
    path = str(build.ensure_built(sources))
    cc_ops.register(path)
    library = ctypes.CDLL(path)
    library.gradwire_choose_kernels.argtypes = [ctypes.c_int, ctypes.c_bool]
    library.gradwire_has_bfloat16.restype = ctypes.c_bool
    library.gradwire_onednn_description.restype = ctypes.c_char_p
    return library
