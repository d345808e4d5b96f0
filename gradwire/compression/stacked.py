"""A sparsifier and a value coder as one compressor."""

from dataclasses import replace
from typing import Callable, Sequence

import tensorflow.compat.v1 as tf

from gradwire.compression import catalog
from gradwire.compression.compiled import CompiledCompressor
from gradwire.compression.engine.codecs import ByteCodec
from gradwire.compression.engine.plan import is_fusable
from gradwire.compression.engine.transaction import Factor
from gradwire.errors import UsageError

# Both send one bit a value, and as a coder the mean magnitude too.
_SIGNS = ("signsgd", "efsignsgd")


class StackedCompressor(CompiledCompressor):
    """Sends the elements that `sparsifier` selects, with their values rounded by `coder`.

    The rounding error stays in the memory, with the elements that were not selected.

    Args:
        sparsifier: top-k, DGC, random-k, the threshold or AdapSparse. It decides the memory.
        coder: a built-in quantiser, which takes each tensor's selected values as one tensor.
            `SignSGDCompressor` sends their signs and their mean magnitude.
    """

    rounds_its_selection = True
    """So `DgcMemory` keeps a residual also where an element is sent."""

    def __init__(self, sparsifier: CompiledCompressor, coder: CompiledCompressor) -> None:
        first = _kernel_of(sparsifier, "sparsifier", catalog.SPARSIFIERS)
        second = _kernel_of(coder, "coder", [*catalog.CODERS.values(), *_SIGNS])
        self.sparsifier, self.coder = sparsifier, coder
        self._codec = ByteCodec(f"{first}+{'efsignsgd' if second in _SIGNS else second}")
        super().__init__()
        self.usual_memory = sparsifier.usual_memory
        self.learning_rate_factor = sparsifier.learning_rate_factor

    def fused_codec(self) -> ByteCodec:
        return self._stacked_on(self.sparsifier.fused_codec())

    def _stacked_on(self, first: ByteCodec) -> ByteCodec:
        second = self.coder.fused_codec()

        def schedule(step: Callable[[], tf.Tensor]) -> Sequence[Factor]:
            return [*(first.schedule(step) if first.schedule else first.params), *second.params]

        return replace(
            first,
            name=self._codec.name,
            owner=self,
            params=(*first.params, *second.params),
            schedule=schedule,
            summable_as=None,
            randomness=first.randomness or second.randomness,
            seed=first.seed + second.seed,
            by_name=tuple((pattern, self._stacked_on(own)) for pattern, own in first.by_name),
        )


def _kernel_of(part: object, role: str, names: Sequence[str]) -> str:
    classes = tuple(catalog.COMPRESSORS[name].load() for name in dict.fromkeys(names))
    is_plain = type(part) in classes and is_fusable(part, "compress", "decompress")
    if not is_plain or not isinstance(part, CompiledCompressor):
        raise UsageError(
            f"The {role} of a StackedCompressor is an instance of "
            f"{', '.join(each.__name__ for each in classes)}, with no method of your own; got "
            f"{part!r}."
        )
    return part.fused_codec().name
