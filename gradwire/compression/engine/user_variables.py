"""Gives the variables of users' subclasses the guarantees that built-in state has.

A subclass written for GRACE keeps its state in ordinary variables. A broadcast would replace them
with rank 0's, and one Inf would stay in them for good. So every variable that the subclass assigns
to is made the rank's own, copied before the step, and put back after an overflow.
"""

from typing import Dict, List, Sequence, Set, Tuple

import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.collectives.group import Group, collective_name
from gradwire.graphs import upstream
from gradwire.rank_state import AdoptedVariable, rank_state
from gradwire.sparse import all_finite

_WRITERS = ("Assign", "Scatter", "ResourceScatter", "StridedSliceAssign", "ResourceStridedSlice")
_FORWARDERS = ("RefSwitch", "Switch", "RefEnter", "Enter", "RefIdentity", "Identity", "Assign")
_VARIABLES = ("VariableV2", "Variable", "VarHandleOp")


class UserVariables:
    """The variables that some ops assign to."""

    def __init__(
        self, ops: Sequence[tf.Operation], inputs: Sequence[tf.Tensor], group: Group
    ) -> None:
        """Makes the writes among `ops` wait for a copy of their variable, and for `inputs`."""
        self._copies: List[Tuple[tf.Variable, tf.Tensor]] = []
        known = _known_variables()
        for handle, writers in _writers_by_handle(ops, known).items():
            variable, earlier = known[handle], list(inputs)
            # A function only borrows its variables, which are initialised where they were made.
            if handle.type in _VARIABLES:
                earlier.append(_adopt(variable, group))
                for op in _users_of(variable).intersection(ops):
                    compat.run_after(op, earlier[-1])
            with tf.control_dependencies(earlier):
                copy = _copy(variable)
            self._copies.append((variable, copy))
            for writer in writers:
                compat.run_after(writer, copy.op)

    def finite_after(self, results: Sequence[tf.Tensor]) -> List[tf.Tensor]:
        """Whether the step that gave `results` left the variables finite, on this rank."""
        if not self._copies:
            return []
        with tf.control_dependencies(results):
            return [all_finite(_copy(variable) for variable, _ in self._copies)]

    def restore_unless(self, finite: tf.Tensor) -> List[tf.Operation]:
        def restore() -> tf.Operation:
            return tf.group([variable.assign(copy) for variable, copy in self._copies])

        return [tf.cond(finite, tf.no_op, restore)] if self._copies else []


def _copy(variable: tf.Variable) -> tf.Tensor:
    """The value now. A plain read shares the variable's memory, and optimisers may move it."""
    return tf.raw_ops.DeepCopy(x=variable.read_value())


def _known_variables() -> Dict[tf.Operation, tf.Variable]:
    """By the op that stands for each in the default graph."""
    graph = tf.get_default_graph()
    if isinstance(graph, compat.FuncGraph):
        used = compat.variables_used_by(graph)
        return {graph.capture(each.handle).op: each for each in used}
    adopted = [each.variable for each in rank_state().adopted_variables.values()]
    return {each.op: each for each in tf.global_variables() + tf.local_variables() + adopted}


def _writers_by_handle(
    ops: Sequence[tf.Operation], known: Dict[tf.Operation, tf.Variable]
) -> Dict[tf.Operation, List[tf.Operation]]:
    writers: Dict[tf.Operation, List[tf.Operation]] = {}
    for op in ops:
        if not op.type.startswith(_WRITERS) or not compat.is_reference(op.inputs[0]):
            continue
        target = op.inputs[0].op
        while target.type not in _VARIABLES and target.type.startswith(_WRITERS + _FORWARDERS):
            target = target.inputs[0].op
        variable = known.get(target)
        if variable is not None and op is not variable.initializer:
            writers.setdefault(target, []).append(op)
    return writers


def _users_of(variable: tf.Variable) -> Set[tf.Operation]:
    """The ops that need the variable to be initialised."""
    checks = ("VarIsInitializedOp", "IsVariableInitialized")
    consumers = variable.op.outputs[0].consumers()
    if variable.op.type != "VarHandleOp":
        consumers += variable.value().consumers()
    return {op for op in consumers if op.type not in checks and op is not variable.initializer}


def _adopt(variable: tf.Variable, group: Group) -> tf.Operation:
    """Makes the variable the rank's own. Returns the op that initialises it if nothing has."""
    adopted = rank_state().adopted_variables
    if variable.name in adopted:
        return adopted[variable.name].initialise_once
    # Not local either, since scripts reset their metrics by initialising all local variables.
    keys = tf.GraphKeys
    for key in (keys.GLOBAL_VARIABLES, keys.TRAINABLE_VARIABLES, keys.LOCAL_VARIABLES):
        collection = tf.get_collection_ref(key)
        collection[:] = [other for other in collection if other is not variable]

    def initialise() -> tf.Operation:
        value = same_on_all_ranks(variable.initial_value, variable.name, group)
        return tf.group(variable.assign(value))

    with tf.init_scope(), tf.name_scope("gradwire_initialise_once"):
        initialise_once = tf.cond(
            tf.is_variable_initialized(variable),
            tf.no_op,
            initialise,
        ).op
    if variable.op.type != "VarHandleOp":
        # Expressions read such a variable through one op that was made along with it.
        compat.run_after(variable.value().op, initialise_once)
    adopted[variable.name] = AdoptedVariable(variable, initialise_once)
    return initialise_once


def same_on_all_ranks(value: tf.Tensor, name: str, group: Group) -> tf.Tensor:
    """A variable's first value. A random one is rank 0's, as after the start-up broadcast."""
    if not any(op.op_def.is_stateful for op in upstream([value.op])):
        return value
    return group.allgather(value[None], collective_name(name, "first value"))[0]
