"""Leaves out the exchange that a model function builds for its gradients, and notes what it was.

The job exchanges them where they are computed. From there on all ranks hold the mean, so the
model's own mean is its input, and its sum is that times the number of ranks.
"""

import contextlib
from typing import Any, Dict, Iterator, List, Optional, Sequence

import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.compression import Communicator, grace_from_params
from gradwire.errors import UsageError
from gradwire.optimizers.backprops import BackpropLog, before_fp16, horovods_options
from gradwire.rank_state import rank_state
from gradwire.sparse import Gradient, is_sparse, times


class OwnExchange:
    def __init__(self, log: BackpropLog) -> None:
        self._log, self._fp16 = log, grace_from_params({"compressor": "fp16"})
        self.graces: Dict[str, Optional[Communicator]] = {}
        """By the name of each variable whose gradient it exchanges. None does not compress."""

    @contextlib.contextmanager
    def left_out(self) -> Iterator[None]:
        """The log watches meanwhile."""
        state = rank_state()
        outer, state.take_exchange = state.take_exchange, self._take
        try:
            with self._log.watching(), compat.patched_collectives(self._allreduce, self._allgather):
                yield
        finally:
            state.take_exchange = outer

    def grace_of(self, variables: Sequence[tf.Variable]) -> Optional[Communicator]:
        """Refuses a variable that the model leaves out of its exchange."""
        for variable in variables:
            if self.graces and variable.name not in self.graces:
                raise UsageError(
                    f"model_fn exchanges the gradient of {min(self.graces)}, but not that of "
                    f"{variable.name}. A job keeps all weights alike on all ranks, so exchange "
                    "both or neither."
                )
        graces = [self.graces.get(variable.name) for variable in variables]
        return next(filter(None, graces), None)

    def _take(self, grace: Optional[Communicator], tensors: Sequence[Gradient]) -> bool:
        origins = list(map(self._log.origins, tensors))
        if not origins or not all(origins):
            return False
        self.graces.update({each.source.name: grace for found in origins for each in found})
        return True

    def _allreduce(self, tensors: List[Any], **attributes: Any) -> Optional[List[tf.Tensor]]:
        options = horovods_options(attributes)
        if options is None or not self._take(None, tensors):
            return None
        wide = list(map(before_fp16, tensors))
        if any(one is not other for one, other in zip(wide, tensors)):
            self._take(self._fp16, wide)
        ranks = 1 if options.average else options.group.size
        return [times(each, options.prescale * options.postscale * ranks) for each in wide]

    def _allgather(self, tensor: Any, **attributes: Any) -> Optional[tf.Tensor]:
        options, origins = horovods_options(attributes), self._log.origins(tensor)
        if options is None or not origins or not all(is_sparse(each.gradient) for each in origins):
            return None
        self._take(None, [tensor])
        return times(tensor, options.group.size) if tensor.dtype.is_floating else tensor
