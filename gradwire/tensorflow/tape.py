"""The tape that `DistributedGradientTape` returns when it is given `grace=`."""

from typing import Any, List, Optional, Set, Tuple

import tensorflow.compat.v1 as tf

from gradwire.compression.engine.eager import not_converted
from gradwire.optimizers.gradients import Reduction, Source, reduce_gradients
from gradwire.rank_state import note_local
from gradwire.sparse import Gradient

Pairs = List[Tuple[Source, Optional[Gradient]]]


class CompressingTape(tf.GradientTape):
    """Stands for another tape, before, while or after that one records."""

    def __init__(self, tape: tf.GradientTape, reduction: Reduction) -> None:
        # The base class is not initialised: all of its state is the wrapped tape's.
        self.__dict__.update(_wrapped=tape, _reduction=reduction, _local_ids=set())

    _wrapped: tf.GradientTape
    _reduction: Reduction
    _local_ids: Set[int]

    def __getattr__(self, name: str) -> Any:
        if name == "_wrapped":
            raise AttributeError(name)
        return getattr(self._wrapped, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._wrapped, name, value)

    def __del__(self) -> None:
        """The wrapped tape cleans up after itself."""

    def register_local_source(self, source: Source) -> None:
        """Keeps this source's gradient on its rank."""
        self._local_ids.add(id(source))
        if isinstance(source, tf.Variable):
            note_local(source)

    @not_converted
    def gradient(
        self,
        target: object,
        sources: object,
        output_gradients: object = None,
        use_generic_names: bool = False,
        **options: object,
    ) -> Any:
        """The mean or sum over the ranks, in the structure of `sources`.

        `use_generic_names` is Horovod's, and has no effect: state follows the variables.
        """
        flat = tf.nest.flatten(sources)
        own = self._wrapped.gradient(target, flat, output_gradients, **options)
        reduced = reduce_gradients(self._reduction, own, flat, self._local_ids)
        return tf.nest.pack_sequence_as(sources, reduced.gradients)

    def get_local_and_global_gradients(
        self, target: object, sources: object, *args: Any, **kwargs: Any
    ) -> Tuple[Pairs, Pairs]:
        """(source, gradient) pairs: those of the local sources, and those of the others."""
        flat = tf.nest.flatten(sources)
        pairs = list(zip(flat, self.gradient(target, flat, *args, **kwargs)))
        local = [pair for pair in pairs if id(pair[0]) in self._local_ids]
        return local, [pair for pair in pairs if id(pair[0]) not in self._local_ids]
