"""`grace_from_params`: a communicator from names and numbers."""

import functools

from gradwire.compression.catalog import AUTO
from gradwire.compression.communicators import Communicator
from gradwire.compression.params import (
    COMMUNICATORS,
    COMPRESSORS,
    MEMORIES,
    Params,
    build,
    complete,
)
from gradwire.compression.planning.auto import Auto
from gradwire.errors import warn

__all__ = ["AUTO", "COMMUNICATORS", "COMPRESSORS", "MEMORIES", "complete", "grace_from_params"]

_GRACE_RATIO = 0.3


def grace_from_params(params: Params) -> Communicator:
    """Builds a communicator, with its compressor and memory, from names and numbers.

    The keys are `compressor`, `memory`, `communicator`, and the arguments of the chosen parts, such
    as `compress_ratio`. A memory or communicator that is left out is the one that suits the
    compressor. Other keys are ignored, as scripts pass all of their settings.

    `compressor` may also be a subclass of `Compressor`, whose arguments are then read likewise.
    The compressor "auto" times the first steps, the link and the codecs, and then picks all three.
    """
    choice = complete(params)
    if choice["compressor"] == AUTO:
        dense = {key: value for key, value in choice.items() if key.startswith("dense_")}
        return Auto(params.get("world_size"), **dense)
    is_named = isinstance(choice["compressor"], str)
    if is_named and "compress_ratio" in choice and params.get("compress_ratio") is None:
        _warn_of_default_ratio()
        params = {**params, "compress_ratio": _GRACE_RATIO}
    return build(params)


@functools.lru_cache(maxsize=None)
def _warn_of_default_ratio() -> None:
    warn(
        f"compress_ratio was left out, so it is {_GRACE_RATIO}, as in the latest GRACE. Earlier "
        "versions used 0.01, which sends 30 times less. Pass the one that you mean.",
        stacklevel=3,
    )
