"""Gives the variables of users' subclasses the guarantees that built-in state has.

A subclass written for GRACE keeps its state in ordinary variables. A broadcast would replace them
with rank 0's, and one Inf would stay in them for good. So every variable that the subclass assigns
to is made the rank's own, copied before the step, and put back after an overflow.
"""

from typing import Dict, List, Sequence, Set

import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group, collective_name
from gradwire.compression.state import AdoptedVariable, RankState
from gradwire.graphs import all_finite, per_graph, run_after, upstream

_WRITERS = ("Assign", "Scatter", "ResourceScatter", "StridedSliceAssign", "ResourceStridedSlice")
_FORWARDERS = ("RefSwitch", "Switch", "RefEnter", "Enter", "RefIdentity", "Identity", "Assign")
_VARIABLES = ("VariableV2", "Variable", "VarHandleOp")


class UserVariables:
    """The variables that some ops assign to."""

    def __init__(
        self, ops: Sequence[tf.Operation], inputs: Sequence[tf.Tensor], group: Group
    ) -> None:
        """Makes the writes among `ops` wait for a copy of their variable, and for `inputs`."""
        self._copies: Dict[tf.Variable, tf.Tensor] = {}
        for variable, writers in _writers_by_variable(ops).items():
            initialise_once = _adopt(variable, group)
            for op in _users_of(variable).intersection(ops):
                run_after(op, initialise_once)
            with tf.control_dependencies([initialise_once, *inputs]):
                self._copies[variable] = _copy(variable)
            for writer in writers:
                run_after(writer, self._copies[variable].op)

    def finite_after(self, results: Sequence[tf.Tensor]) -> List[tf.Tensor]:
        """Whether the step that gave `results` left the variables finite, on this rank."""
        if not self._copies:
            return []
        with tf.control_dependencies(results):
            return [all_finite(map(_copy, self._copies))]

    def restore_unless(self, finite: tf.Tensor) -> List[tf.Operation]:
        def restore() -> tf.Operation:
            return tf.group([variable.assign(copy) for variable, copy in self._copies.items()])

        return [tf.cond(finite, tf.no_op, restore)] if self._copies else []


def _copy(variable: tf.Variable) -> tf.Tensor:
    """The value now. A plain read shares the variable's memory, and optimisers may move it."""
    return tf.raw_ops.DeepCopy(x=variable.read_value())


def _writers_by_variable(ops: Sequence[tf.Operation]) -> Dict[tf.Variable, List[tf.Operation]]:
    adopted = [each.variable for each in per_graph(RankState).variables.values()]
    known = {each.op: each for each in tf.global_variables() + tf.local_variables() + adopted}
    writers: Dict[tf.Variable, List[tf.Operation]] = {}
    for op in ops:
        if not op.type.startswith(_WRITERS) or not _is_state(op.inputs[0]):
            continue
        target = op.inputs[0].op
        while target.type not in _VARIABLES and target.type.startswith(_WRITERS + _FORWARDERS):
            target = target.inputs[0].op
        variable = known.get(target)
        if variable is not None and op is not variable.initializer:
            writers.setdefault(variable, []).append(op)
    return writers


def _is_state(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype._is_ref_dtype or tensor.dtype == tf.resource)


def _users_of(variable: tf.Variable) -> Set[tf.Operation]:
    """The ops that need the variable to be initialised."""
    checks = ("VarIsInitializedOp", "IsVariableInitialized")
    consumers = variable.op.outputs[0].consumers()
    if variable.op.type != "VarHandleOp":
        consumers += variable.value().consumers()
    return {op for op in consumers if op.type not in checks and op is not variable.initializer}


def _adopt(variable: tf.Variable, group: Group) -> tf.Operation:
    """Makes the variable the rank's own. Returns the op that initialises it if nothing has."""
    adopted = per_graph(RankState).variables
    if variable.name in adopted:
        return adopted[variable.name].initialise_once
    # Not local either, since scripts reset their metrics by initialising all local variables.
    keys = tf.GraphKeys
    for key in (keys.GLOBAL_VARIABLES, keys.TRAINABLE_VARIABLES, keys.LOCAL_VARIABLES):
        collection = tf.get_collection_ref(key)
        collection[:] = [other for other in collection if other is not variable]
    with tf.init_scope(), tf.name_scope("gradwire_initialise_once"):
        initialise_once = tf.cond(
            tf.is_variable_initialized(variable),
            tf.no_op,
            lambda: tf.group(variable.assign(_first_value(variable, group))),
        ).op
    if variable.op.type != "VarHandleOp":
        # Expressions read such a variable through one op that was made along with it.
        run_after(variable.value().op, initialise_once)
    adopted[variable.name] = AdoptedVariable(variable, initialise_once)
    return initialise_once


def _first_value(variable: tf.Variable, group: Group) -> tf.Tensor:
    """A random one is rank 0's, as it would be after the start-up broadcast."""
    value = variable.initial_value
    if not any(op.op_def.is_stateful for op in upstream([value.op])):
        return value
    return group.allgather(value[None], collective_name(variable.name, "first value"))[0]
