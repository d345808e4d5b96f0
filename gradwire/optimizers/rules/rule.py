"""What a rule is, and the pieces that all rules are built from.

A rule builds one training step around the wrapped optimizer's update. It holds settings only, so
one may serve several graphs.
"""

import functools
from typing import Callable, List, NamedTuple, Optional, Sequence, Tuple, Union

import tensorflow.compat.v1 as tf

from gradwire.collectives.group import Group
from gradwire.compression.communicators import Communicator, uncompressed
from gradwire.compression.engine.branches import Branch, either
from gradwire.compression.engine.exchange import make_item
from gradwire.compression.engine.traffic import ExchangeResult, Traffic, bytes_of, no_traffic
from gradwire.compression.engine.transaction import ExchangeOptions, Item
from gradwire.graphs import BRANCH
from gradwire.optimizers.wrapper import tracked
from gradwire.sparse import Gradient, checked, is_sparse, map_values, values_of

Awaited = Union[tf.Operation, tf.Tensor]


class Update(NamedTuple):
    """One call of `apply_gradients`, without the variables that have no gradient."""

    gradients: List[Gradient]
    variables: List[tf.Variable]
    finite: tf.Tensor
    """False if the step must change nothing. The same on all ranks, unless the rule is
    asynchronous or `skips_alone`."""
    apply: Callable[[List[Gradient], tf.Tensor], tf.Operation]
    """Builds the wrapped update, from the gradients to apply and whether they are finite."""
    slots: Callable[[], List[tf.Variable]]
    """The wrapped optimizer's variables, once `apply` has been called."""
    global_step: Optional[tf.Variable]
    """None unless `apply` increments it."""
    follows_global_step: bool
    """Whether the compressor's schedules do. Otherwise an exchange counts its own steps."""
    riders: Tuple[tf.Tensor, ...] = ()
    """As in `ExchangeOptions`, for a rule whose every step exchanges the gradients."""
    loss: Optional[tf.Tensor] = None
    """This rank's, for a rule that `skips_alone` to pass on."""


class Step(NamedTuple):
    """One training step, as every rule returns it."""

    op: tf.Operation
    applied: tf.Tensor
    """False in a step that an overflow has called off."""
    traffic: Traffic
    """`dense` is the size of the gradients in every step, as synchronous SGD would send them."""
    measured: Optional[tf.Variable] = None
    """A monitor's value."""
    loss: Optional[tf.Tensor] = None
    """Under a rule that `skips_alone`: the mean of `Update.loss` and the others' latest known."""


class Rule:
    every = 1
    """The number of steps from one exchange to the next."""
    is_asynchronous = False
    skips_alone = False
    """Whether a rank that overflows leaves out its own update alone. The step still counts."""
    exchanges_gradients = False
    """Whether every step exchanges the gradients, which tells all ranks of an overflow."""

    def step(self, update: Update) -> Step:
        raise NotImplementedError


class Counter:
    """Counts the steps that were applied."""

    def __init__(self) -> None:
        self._variable = own_variable("gradwire_sync_steps", tf.int64)
        self.value = self._variable.read_value()

    def is_multiple_of(self, interval: int) -> tf.Tensor:
        return tf.equal(self.value % interval, 0)

    def advance(self, finite: tf.Tensor, after: Awaited) -> tf.Operation:
        with tf.control_dependencies([after]):
            return tf.group(self._variable.assign(self.value + tf.cast(finite, tf.int64)))


def own_variable(
    name: str, dtype: tf.DType, shape: Union[Sequence[int], tf.TensorShape] = ()
) -> tf.Variable:
    """Zeros. At the root, so that a checkpoint's names do not depend on the caller's scope."""
    with tf.init_scope(), tf.name_scope(None):
        zeros = functools.partial(tf.zeros, shape, dtype)
        return tracked(tf.Variable(zeros, trainable=False, name=name, use_resource=True))


def mean_over_ranks(
    update: Update, tensors: Sequence[Gradient], role: str, grace: Optional[Communicator] = None
) -> ExchangeResult:
    """Exchanges one tensor for each variable. `role` tells a step's exchanges apart."""
    items = items_of(update, tensors, role)
    distinct = {item.key: item for item in items}  # A variable may be listed twice.
    options = ExchangeOptions(
        Group(), follows_global_step=update.follows_global_step, riders=update.riders
    )
    exchanged = (grace or uncompressed()).reduce_items(list(distinct.values()), options)
    means = dict(zip(distinct, exchanged.results))
    return exchanged._replace(results=[means[item.key] for item in items])


def items_of(update: Update, tensors: Sequence[Gradient], role: str) -> List[Item]:
    owner, items = object(), []
    for tensor, variable in zip(tensors, update.variables):
        item = make_item(owner, tensor, f"{variable.name} {role}".strip(), variable.shape)
        items.append(item._replace(name=variable.name))
    return items


def gradients_of(update: Update) -> List[Gradient]:
    """In the form that an exchange returns, so that either can leave a branch."""
    pairs = zip(update.gradients, update.variables)
    return [checked(each, variable.shape) if is_sparse(each) else each for each, variable in pairs]


def only_if(condition: tf.Tensor, tensors: Sequence[tf.Tensor], branch: Branch) -> ExchangeResult:
    """Runs `branch`, which has no results, or else nothing. Either way `finite` tells the end."""
    return either(
        condition, tensors, branch, lambda passed: done([tf.identity(values_of(passed[0]))])
    )


def once_voted_on(
    update: Update, condition: tf.Tensor, tensors: Sequence[tf.Tensor], branch: Branch
) -> ExchangeResult:
    """As `only_if`, for a branch that has a collective.

    Taken or not, its `finite` waits for the gradients, and for the vote on whether to stop.
    """
    ends: List[tf.Tensor] = []

    def run(passed: List[tf.Tensor]) -> ExchangeResult:
        exchanged = branch(passed)
        ends.append(exchanged.finite)
        return exchanged

    # The stop vote looks for a rank's input among what the switches themselves wait for.
    with tf.control_dependencies([tf.identity_n(list(map(values_of, update.gradients)))[0]]):
        ran = only_if(condition, tensors, run)
    # The vote holds up only the collectives, and must stop a step without any too. A merge waits
    # for its control inputs, and unlike other ops it still runs if they were skipped.
    with tf.control_dependencies(ends):
        return ran._replace(finite=tf.raw_ops.Merge(inputs=[ran.finite], name=BRANCH)[0])


def done(ops: Sequence[Awaited], exchanged: Optional[ExchangeResult] = None) -> ExchangeResult:
    """What a branch returns once `ops` have run: the flag and the traffic of its exchange."""
    finite, traffic = (True, no_traffic()) if exchanged is None else exchanged[1:]
    with tf.control_dependencies(ops):
        return ExchangeResult([], tf.identity(finite), traffic)


def assign_if(
    condition: tf.Tensor, variables: Sequence[tf.Variable], values: Sequence[tf.Tensor]
) -> tf.Tensor:
    """Returns a tensor to wait for."""

    def assign(passed: List[tf.Tensor]) -> ExchangeResult:
        pairs = zip(variables, passed)
        return done([variable.assign(value, read_value=False) for variable, value in pairs])

    return only_if(condition, values, assign).finite


def read(variables: Sequence[tf.Variable], after: Sequence[Awaited] = ()) -> List[tf.Tensor]:
    with tf.control_dependencies(after):
        return [variable.read_value() for variable in variables]


def read_in_branch(variables: Sequence[tf.Variable], passed: tf.Tensor) -> List[tf.Tensor]:
    """They are skipped with the branch that was `passed` the tensor, and need no switch each."""
    return read(variables, [tf.identity(passed)])


def has_reference_variables(update: Update) -> bool:
    return any(variable.op.type != "VarHandleOp" for variable in update.variables)


def with_settled_gradients(update: Update) -> Update:
    """Its `finite` waits for every gradient, and no later change of a weight can alter one.

    A gradient may be a weight itself, as that of an L2 loss is. For a reference variable they then
    share their memory, which averaging overwrites.
    """
    gradients = update.gradients
    if has_reference_variables(update):
        gradients = [map_values(lambda x: tf.raw_ops.DeepCopy(x=x), each) for each in gradients]
    with tf.control_dependencies([values_of(gradient) for gradient in gradients]):
        return update._replace(gradients=gradients, finite=tf.identity(update.finite))


def total_traffic(update: Update, *parts: Traffic) -> Traffic:
    return Traffic(
        tf.add_n([part.sent for part in parts]),
        bytes_of(*update.gradients),
        tf.add_n([part.received for part in parts]),
    )
