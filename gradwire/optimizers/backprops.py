"""Watches code that takes gradients, however it does so, and knows them again later.

A job needs this for a `model_fn` that has no word of gradwire, and `launch` for a script that
passes its gradients to `hvd.allreduce`.
"""

import contextlib
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence, Union

import horovod.tensorflow as horovod
import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.collectives.group import Group
from gradwire.compression.engine.transaction import ExchangeOptions, Transaction
from gradwire.graphs import ADDITIONS, is_write, reached, root_of, users_of
from gradwire.optimizers import scalers
from gradwire.sparse import Gradient, is_sparse, map_values, values_of

_VARIABLES = ("VariableV2", "VarHandleOp")
_READS = ("Identity", "ReadVariableOp")
_SWITCHES = ("Switch", "RefSwitch")

# What one of these makes of gradients is still a gradient: a copy, a part, a sum, a clipped one.
_OF_THE_FIRST_INPUT = {
    *("Identity", "PlaceholderWithDefault", "StopGradient", "CheckNumerics", "Cast", "Neg"),
    *("Reshape", "ExpandDims", "Squeeze", "Slice", "StridedSlice", "SplitV", "GatherV2"),
    *("UnsortedSegmentSum", "ReadVariableOp", "AssignAdd", "Enter", "Exit", *_SWITCHES),
}
_ELEMENTWISE = ("Add", "AddV2", "AddN", "Sub", "Minimum", "Maximum")
_OF_SOME_INPUTS = {
    **dict.fromkeys(("Pack", "Merge"), slice(None)),
    **dict.fromkeys(("Select", "SelectV2", "Split"), slice(1, None)),
    "ConcatV2": slice(-1),
}
# A sum with more of a weight than this is a new weight, and no gradient with weight decay.
_LARGEST_DECAY = 0.1


class Backprop:
    """One call of `tf.gradients` or of a tape."""

    def __init__(self, targets: Sequence[tf.Tensor]) -> None:
        self.targets = list(targets)
        self.seeds: List[tf.Tensor] = []
        self.derivatives: List["Derivative"] = []
        skips = any(map(scalers.skips, scalers.scalers_calling(None)))
        self.own_scale = scalers.enclosing_scale(None) if skips else None
        """That of the loss-scale optimizer that has made the call, if it skips overflows."""


class Derivative(NamedTuple):
    """One result of a `Backprop`."""

    gradient: Gradient
    source: Union[tf.Variable, tf.Tensor]
    """What it was taken with respect to."""
    backprop: Backprop

    @property
    def is_of_a_variable(self) -> bool:
        return isinstance(self.source, tf.Variable)


class BackpropLog:
    """Lists the gradients that are built in a graph while it is `watching`.

    With `joints`, each seed and each gradient passes through an op of its own, so that what goes
    in and what comes out can be replaced afterwards.
    """

    _watching: List["BackpropLog"] = []  # noqa: RUF012 - the innermost is last.

    def __init__(self, joints: bool = False) -> None:
        self.backprops: List[Backprop] = []
        self._has_joints, self._is_busy = joints, False
        self._by_tensor: Dict[tf.Tensor, Derivative] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._watching.append(self)
        try:
            with compat.patched_gradients(self._differentiate):
                yield
        finally:
            self._watching.pop()

    def origins(self, gradient: Any) -> List[Derivative]:
        """The variables' gradients that it is made of, by name.

        A statistic of them has none, and nor has a tensor that holds anything else beside them.
        """
        tensor = values_of(gradient)
        if not self._by_tensor or not self._is_in_charge() or not isinstance(tensor, tf.Tensor):
            return []
        if Transaction.current() is not None:  # A communicator of the user's own is at work.
            return []

        def parts_of(each: tf.Tensor) -> List[tf.Tensor]:
            return [] if each in self._by_tensor or _is_filler(each) else _parts_of(each)

        leaves = [each for each in reached([tensor], parts_of) if not parts_of(each)]
        if not all(each in self._by_tensor or _is_filler(each) for each in leaves):
            return []
        found = [self._by_tensor[each] for each in leaves if each in self._by_tensor]
        return sorted(found, key=lambda each: each.source.name)

    def _is_in_charge(self) -> bool:
        """A function's gradients, and those inside a gradient, are steps on the way to others."""
        is_plain = not tf.executing_eagerly() and not tf.get_default_graph().building_function
        return is_plain and not self._is_busy and self._watching[-1:] == [self]

    def _differentiate(
        self,
        compute: Callable[[List[Any]], List[Any]],
        targets: List[Any],
        sources: List[Any],
        seeds: List[Any],
    ) -> List[Optional[Gradient]]:
        if not self._is_in_charge() or not targets:
            return compute(seeds)
        backprop = Backprop(targets)
        if self._has_joints:
            seeds = [_seed_joint(target, seed) for target, seed in zip(targets, seeds)]
            backprop.seeds = list(map(values_of, seeds))
        self._is_busy = True
        try:
            gradients = compute(seeds)
        finally:
            self._is_busy = False
        if self._has_joints:
            gradients = [None if each is None else joint_after(each) for each in gradients]
        variables = {each.op: each for each in tf.global_variables() + tf.trainable_variables()}
        for gradient, source in zip(gradients, sources):
            if gradient is not None:
                self._add(Derivative(gradient, variables.get(_unread(source), source), backprop))
        self.backprops.append(backprop)
        return gradients

    def _add(self, derivative: Derivative) -> None:
        derivative.backprop.derivatives.append(derivative)
        if derivative.is_of_a_variable:
            self._by_tensor.update(dict.fromkeys(rows_and_indices(derivative.gradient), derivative))


def horovods_options(attributes: Dict[str, Any]) -> Optional[ExchangeOptions]:
    """What one of Horovod's ops is asked for. None unless it is a sum or mean over the job's ranks.

    An allgather of rows and indices is their sum.
    """
    kind, group = attributes.get("reduce_op", horovod.Sum), Group()
    is_of_all = attributes["process_set_id"] == group.process_set.process_set_id
    if not is_of_all or kind not in (horovod.Sum, horovod.Average):
        return None
    scales = (attributes.get(name, 1.0) for name in ("prescale_factor", "postscale_factor"))
    return ExchangeOptions(group, kind == horovod.Average, *scales)


def before_fp16(tensor: tf.Tensor) -> tf.Tensor:
    """As it was before Horovod's `compression=`, which takes a wider result back as it is."""
    return tensor.op.inputs[0] if compat.is_horovods_fp16(tensor) else tensor


def rows_and_indices(gradient: Gradient) -> List[tf.Tensor]:
    """The parts that differ between ranks."""
    return [gradient.values, gradient.indices] if is_sparse(gradient) else [gradient]


def joint_after(gradient: Gradient) -> Gradient:
    """The same values, from ops whose input may be replaced. Rows may then differ in number."""
    with tf.name_scope("gradwire_gradients"):
        if not is_sparse(gradient):
            return tf.identity(gradient)
        values, indices = (
            tf.placeholder_with_default(part, tf.TensorShape([None]).concatenate(part.shape[1:]))
            for part in rows_and_indices(gradient)
        )
        return tf.IndexedSlices(values, indices, gradient.dense_shape)


def entering(joint: Gradient) -> Gradient:
    """What goes into it."""
    parts = [part.op.inputs[0] for part in rows_and_indices(joint)]
    return tf.IndexedSlices(*parts, joint.dense_shape) if is_sparse(joint) else parts[0]


def connect(joint: Gradient, gradient: Gradient) -> None:
    """From now on, the joint's users get `gradient`."""
    for part, new in zip(rows_and_indices(joint), rows_and_indices(gradient)):
        compat.replace_input(part.op, 0, new)


def _seed_joint(target: Any, seed: Any) -> Gradient:
    with tf.name_scope("gradwire_seed"):
        if seed is None:
            return tf.identity(tf.ones_like(target))
        return map_values(tf.identity, seed)


def _unread(source: Any) -> Any:
    """The op of the variable that it is, or that it reads."""
    op = getattr(source, "op", None)
    while op is not None and op.type in _READS:
        op = op.inputs[0].op
    return op


def _is_number(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype != tf.resource and tensor.shape.num_elements() == 1)


def _is_filler(tensor: tf.Tensor) -> bool:
    """Whether a gradient stays one beside it: it is constant, noise or weight decay."""
    op = tensor.op
    if op.type == "Mul":
        for factor, other in (op.inputs, reversed(list(op.inputs))):
            value = tf.get_static_value(factor) if _is_number(factor) else None
            if value is not None and _unread(other).type in _VARIABLES:
                return bool(abs(value) <= _LARGEST_DECAY and not _added_to(_unread(other)))
    return bool(op.type in ("Const", "Fill", "ZerosLike") or op.type.startswith("Random"))


def _parts_of(tensor: tf.Tensor) -> List[tf.Tensor]:
    """The inputs that would make it a gradient if they all were one."""
    op = tensor.op
    if op.type in _VARIABLES:
        return _added_to(op)
    if op.type in _OF_THE_FIRST_INPUT:
        parts = list(op.inputs[:1])
    elif op.type == "IdentityN":
        parts = [op.inputs[tensor.value_index]]
    elif op.type in _ELEMENTWISE:  # A lone number beside many is a bound or an offset.
        parts = [each for each in op.inputs if _is_number(tensor) or not _is_number(each)]
    elif op.type in _OF_SOME_INPUTS:
        parts = list(op.inputs)[_OF_SOME_INPUTS[op.type]]
    elif op.type in ("Mul", "RealDiv"):
        first, second = op.inputs
        parts = [first] if _is_number(second) else []
        if op.type == "Mul" and _is_number(first) and (not parts or first.op.type == "Const"):
            parts = [second]
    elif op.type in ("Sum", "Mean") and op.inputs[0].op.type in ("Pack", "ConcatV2"):
        parts = list(op.inputs[0].op.inputs)  # The towers of one rank.
    else:
        parts = []
    # One number that is taken from many is a statistic, such as a norm.
    return [part for part in parts if _is_number(part) or not _is_number(tensor)]


def _added_to(variable: tf.Operation) -> List[tf.Tensor]:
    """A variable that adds up gradients from zero, and is no weight, holds a gradient."""
    weights = {each.op for each in tf.trainable_variables()}

    def leads_on(op: tf.Operation) -> List[tf.Operation]:
        return users_of(op) if op is variable or op.type in _SWITCHES else []

    writes = [op for op in reached([variable], leads_on) if is_write(op)]
    writes = sorted(writes, key=compat.build_order)
    start = tf.get_static_value(writes[0].inputs[1]) if writes and variable not in weights else None
    if start is None or start.any():
        return []
    additions = [op for op in writes if op.type in ADDITIONS]
    return [op.inputs[1] for op in additions if root_of(op.inputs[0]) is variable]
