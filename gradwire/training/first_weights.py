"""A new job's first weights: those of `--init-from`, or what its task has pretrained."""

from pathlib import Path
from typing import Callable, Iterable, List, Optional, Sequence, Set

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.checkpoints.own_variables import is_moving_statistic
from gradwire.checkpoints.variables import saved_name
from gradwire.checkpoints.weights import AVERAGE_SUFFIX, model_variables, read_weights
from gradwire.errors import UsageError
from gradwire.graphs import downstream, load_all, op_of, run_bare, upstream
from gradwire.models.randomness import is_draw
from gradwire.training.minimization import Minimization
from gradwire.training.task import Task, TaskData, Weights

_LISTED_NAMES = 4
_READS = ("Identity", "ReadVariableOp", "Cast", "Enter", "Switch")


class FirstWeights:
    """Built in the training graph. Its `steps` tell the model's variables from the optimizer's."""

    def __init__(
        self,
        task: Task,
        data: Optional[TaskData],
        steps: Sequence[Minimization],
        say: Callable[[str], None],
    ) -> None:
        self._task, self._data, self._say, self._steps = task, data, say, steps
        self._all = model_variables()
        slots = {slot.op for step in steps for slot in step.descent.slots()}
        self._forward = forward = upstream(step.descent.means.batch_loss.op for step in steps)
        self._variables = [
            each for each in self._all if each.op not in slots and _is_of_the_model(each, forward)
        ]

    def load(self, session: tf.Session, source: Optional[Path]) -> None:
        """Into this rank alone."""
        if source is None and not self._task.defines("pretrained_weights"):
            return
        drawn = self._whole(run_bare(session, self._variables))
        found = self._from(source, drawn) if source else self._task.pretrained_weights(drawn)
        for name, value in found.items():
            if np.shape(value) != np.shape(drawn.get(name)):
                raise UsageError(f"The model has no weight {name} of the shape {value.shape}.")
        taken = [each for each in self._variables if saved_name(each) in found]
        load_all(session, [(each, found[saved_name(each)][_part_of(each)]) for each in taken])
        # An average that was not taken has started from a drawn weight, and must follow it.
        changed = downstream(each.op for each in taken)
        others = [op_of(each.initializer) for each in self._all if saved_name(each) not in found]
        run_bare(session, [op for op in others if op.inputs[1].op in changed])

    def _whole(self, values: Sequence[np.ndarray]) -> Weights:
        """As a checkpoint holds them, with the parts of a partitioned variable joined."""
        joined: Weights = {}
        for variable, value in zip(self._variables, values):
            partition = compat.partition_of(variable)
            if partition is None:
                joined[variable.op.name] = np.asarray(value)
            else:
                empty = np.empty(partition.full_shape, value.dtype)
                joined.setdefault(partition.full_name, empty)[_part_of(variable)] = value
        return joined

    def _from(self, source: Path, drawn: Weights) -> Weights:
        prefix, saved = read_weights(source, drawn)
        remark = self._task.match_weights(saved, drawn, self._data, Path(prefix).parent)
        taken = {name: saved[name] for name in saved if saved[name].shape == drawn[name].shape}
        head = self._head(drawn, saved, prefix)
        numbers, total = sum(value.size for value in taken.values()), len(taken) + len(head)
        self._say(f"Took {len(taken):,} of {total:,} weights ({numbers:,} numbers) from {prefix}.")
        if head:
            described = [
                f"{name} (there {saved[name].shape}, here {drawn[name].shape})"
                if name in saved
                else f"{name} (not there)"
                for name in head[:_LISTED_NAMES]
            ]
            if len(head) > _LISTED_NAMES:
                described.append(f"and {len(head) - _LISTED_NAMES} more")
            self._say(f"The head starts anew: {', '.join(described)}.")
        if remark:
            self._say(remark)
        return taken

    def _head(self, drawn: Weights, saved: Weights, prefix: str) -> List[str]:
        """The weights that start anew. Any other that the checkpoint lacks is an error.

        A head has another number of outputs, which in any other layer would show in the next. Or it
        has a new name, and no weight of the checkpoint comes after it.
        """
        forward = self._forward
        trained = {saved_name(of) for step in self._steps for _, of in step.descent.pairs}
        weights = [each for each in self._variables if _is_weight(each, forward)]
        names = list(dict.fromkeys(map(saved_name, weights)))
        new = [name for name in names if name not in saved]
        head = [name for name in names if name in new or saved[name].shape != drawn[name].shape]
        after_new = downstream(each.op for each in weights if saved_name(each) in new) & forward
        old = [each.op for each in weights if saved_name(each) in saved]
        has_body = len(head) < len(names)
        is_on_top = has_body and not after_new & _users_of(old)
        layers = {_layer_of(name) for name in head if name in trained}
        for name in head:
            if name in new and not (is_on_top and _layer_of(name) in layers):
                problem = f"it has no variable {name}"
            elif name in saved and not (
                has_body and _layer_of(name) in layers and _differs_in_outputs(name, saved, drawn)
            ):
                problem = f"its {name} has shape {saved[name].shape}, not {drawn[name].shape}"
            else:
                continue
            raise UsageError(f"{prefix} is not a checkpoint of this model: {problem}.")
        return head


def _differs_in_outputs(name: str, saved: Weights, drawn: Weights) -> bool:
    """They are its last axis, or as in BERT its first, which the layer's bias then shows."""
    old, new = saved[name].shape, drawn[name].shape
    if len(old) != len(new):
        return False
    layer = [other for other in saved if _layer_of(other) == _layer_of(name)]
    has_bias = any((saved[one].shape, drawn[one].shape) == (old[:1], new[:1]) for one in layer)
    return old[:-1] == new[:-1] or (old[1:] == new[1:] and has_bias)


def _is_of_the_model(variable: tf.Variable, forward: Set[tf.Operation]) -> bool:
    """A lone number that the loss does not read is a rate or a counter, and starts anew."""
    return variable.shape.ndims != 0 or variable.op in forward or _is_weight(variable, forward)


def _is_weight(variable: tf.Variable, forward: Set[tf.Operation]) -> bool:
    """Any other variable, such as a fixed table, is taken only if it is there."""
    is_frozen = variable.op in forward and any(
        map(is_draw, upstream([op_of(variable.initializer)]))
    )
    is_average = is_moving_statistic(variable) or variable.op.name.endswith(AVERAGE_SUFFIX)
    return bool(variable.trainable or is_frozen or is_average)


def _users_of(ops: Iterable[tf.Operation]) -> Set[tf.Operation]:
    users = {user for op in ops for tensor in op.outputs for user in tensor.consumers()}
    reads = [user for user in users if user.type in _READS]
    return users | _users_of(reads) if reads else users


def _layer_of(name: str) -> str:
    return name.replace(AVERAGE_SUFFIX, "").rpartition("/")[0]


def _part_of(variable: tf.Variable) -> tuple:
    partition = compat.partition_of(variable)
    spans = zip(partition.var_offset, partition.var_shape) if partition else ()
    return tuple(slice(start, start + length) for start, length in spans)
