"""Reads from a graph which gradients train which variables, and through which ops.

It looks at nothing but the flow of values, so it matters not how the update was written.
"""

from typing import Callable, Collection, Dict, Iterable, List, NamedTuple, Sequence, Set

import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.collectives.group import EXCHANGES
from gradwire.errors import UsageError
from gradwire.graphs import downstream, is_write, reached, upstream, users_of, written_by
from gradwire.optimizers.backprops import Backprop, Derivative, joint_after, rows_and_indices
from gradwire.sparse import Gradient, values_of

Ops = Set[tf.Operation]

_SHAPES = ("Shape", "ShapeN", "Size", "Rank")


class FoundDescent(NamedTuple):
    """Gradients that can travel in one exchange, and the update that follows from them."""

    backprops: List[Backprop]
    writes: Ops
    joints: List[Gradient]
    """Where each variable's whole gradient passes, once."""
    variables: List[tf.Variable]


class Flow:
    """Of a training op."""

    def __init__(self, train_op: tf.Operation, backprops: Sequence[Backprop]) -> None:
        self.running = upstream([train_op])
        self._backprops = list(backprops)
        derivatives = [each for backprop in backprops for each in backprop.derivatives]
        self._joints = _ops_of(each.gradient for each in derivatives)
        self._means: Ops = set()
        trained = [each.source for each in derivatives if each.is_of_a_variable]
        self._weights = {each.op: each for each in [*tf.trainable_variables(), *trained]}

    def descents(self, may_join: Dict[str, object]) -> List[FoundDescent]:
        """In the order of their gradients. Variables join only if `may_join` has them alike."""
        groups: List[FoundDescent] = []
        for backprop in self._backprops:
            joints = _ops_of(each.gradient for each in self._used(backprop))
            writes = set(filter(is_write, self._affected(joints, self._joints)))
            if not self.weights_in(writes):
                continue  # For a summary, a penalty or an inner loop.
            if groups and self._can_join(groups[-1], backprop, writes, may_join):
                groups[-1].backprops.append(backprop)
                groups[-1].writes.update(writes)
            else:
                groups.append(FoundDescent([backprop], writes, [], []))
        for group in groups:
            self._complete(group)
        return groups

    def weights_in(self, ops: Iterable[tf.Operation]) -> List[tf.Variable]:
        """Those that the ops write to, by name."""
        targets = {written_by(op)[0] for op in ops if is_write(op)}
        found = [self._weights[each] for each in targets if each in self._weights]
        return sorted(found, key=lambda each: each.name)

    def trained_elsewhere(self) -> List[tf.Variable]:
        """The weights that other ops than the training op would update by a gradient."""
        return self.weights_in(downstream(self._joints - self.running))

    def share_numbers(
        self,
        descents: Sequence[FoundDescent],
        inputs: Iterable[tf.Operation],
        mean_of: Callable[[tf.Tensor], tf.Tensor],
    ) -> None:
        """Gives the update the ranks' mean of a rank's own number, such as its batch's size."""
        exchanged = _ops_of(joint for each in descents for joint in each.joints)
        updating = self._affected(exchanged, self._joints) - exchanged
        updating &= upstream(write for each in descents for write in each.writes)
        own = self._affected(inputs, self._barriers(exchanged) | updating, are_own=True)
        numbers = {
            tensor
            for op in updating
            for tensor in op.inputs
            if tensor.op in own and tensor.shape.rank == 0 and tensor.dtype.is_floating
        }
        for number in sorted(numbers, key=lambda each: each.name):
            if not compat.is_in_control_flow(number.op):
                users, mean = updating.intersection(number.consumers()), mean_of(number)
                compat.replace_uses(number, mean, list(users))
                self._means.add(mean.op)

    def check(self, descents: Sequence[FoundDescent], inputs: Iterable[tf.Operation]) -> None:
        """Refuses a weight that a rank's own values reach without an exchange, or through two."""
        exchanged = _ops_of(joint for each in descents for joint in each.joints)
        barriers = self._barriers(exchanged)
        loose = self.weights_in(self._affected(self._joints - exchanged, barriers))
        if descents:
            loose += self.weights_in(self._affected(inputs, barriers, are_own=True))
        if loose:
            raise UsageError(
                f"model_fn updates {loose[0].name} from values of one rank, so the ranks' models "
                "would drift apart. Those may be a tf.cond's condition, examples, or a gradient "
                "that is not a variable's. Average them with hvd.allreduce, or see the remedies "
                "in docs/tasks.md."
            )
        after = self._affected(exchanged, self._joints)
        # The ranks may well agree on a number, such as whether all is finite.
        again = [op for op in after if op.type in EXCHANGES and op.inputs[0].shape.rank != 0]
        twice = self.weights_in(self._affected(again, self._joints))
        if twice:
            raise UsageError(
                f"The update of {twice[0].name} would be exchanged twice: model_fn does more with "
                f"its gradient in {min(op.name for op in again)} than take the ranks' sum or "
                "mean. Leave that exchange to the job, or run your script with `launch`."
            )

    def _used(self, backprop: Backprop) -> List[Derivative]:
        derivatives = backprop.derivatives
        return [each for each in derivatives if values_of(each.gradient).op in self.running]

    def _barriers(self, exchanged: Ops) -> Ops:
        """Behind these, all ranks have the same values."""
        collectives = {op for op in self.running if op.type in EXCHANGES}
        return exchanged | self._joints | self._means | collectives

    def _affected(
        self, ops: Iterable[tf.Operation], barriers: Collection[tf.Operation], are_own: bool = False
    ) -> Ops:
        """The running ops whose values follow from theirs, also by way of a slot or a sum.

        Of values that `are_own` to a rank, even the shape counts.
        """

        def onwards(op: tf.Operation) -> List[tf.Operation]:
            users = users_of(op)
            if is_write(op):
                target = written_by(op)[0]
                # A lone number is a scale or a count, which the next gradient would depend on.
                is_store = target not in self._weights and (are_own or op.inputs[1].shape.rank != 0)
                users = [*users, *users_of(target)] if is_store else []
            users = [user for user in users if user in self.running and user not in barriers]
            return [user for user in users if are_own or user.type not in _SHAPES]

        return reached(ops, onwards)

    def _can_join(
        self, group: FoundDescent, backprop: Backprop, writes: Ops, may_join: Dict[str, object]
    ) -> bool:
        if group.writes & writes:
            return True
        ours = {each.source.name for each in self._of_variables([backprop])}
        theirs = {each.source.name for each in self._of_variables(group.backprops)}
        joints = _ops_of(each.gradient for each in self._used(backprop))
        return not (
            ours & theirs
            or len({id(may_join.get(name)) for name in ours | theirs}) > 1
            or backprop.own_scale is not group.backprops[0].own_scale
            or group.writes & upstream(joints)
        )

    def _of_variables(self, backprops: Sequence[Backprop]) -> List[Derivative]:
        used = [each for backprop in backprops for each in self._used(backprop)]
        return [each for each in used if each.is_of_a_variable]

    def _complete(self, group: FoundDescent) -> None:
        by_name: Dict[str, List[Derivative]] = {}
        for each in self._of_variables(group.backprops):
            by_name.setdefault(each.source.name, []).append(each)
        for parts in by_name.values():
            group.variables.append(parts[0].source)
            group.joints.append(parts[0].gradient if len(parts) == 1 else self._merged(parts))
        for joint, variable in zip(group.joints, group.variables):
            if compat.is_in_control_flow(values_of(joint).op):
                raise UsageError(
                    f"model_fn takes the gradient of {variable.name} inside a tf.cond or a "
                    "tf.while_loop, where the ranks could part ways. Take it outside. It may be "
                    "applied in a tf.cond."
                )
        earlier = upstream(_ops_of(group.joints))
        # Weight decay may be a write of its own, for which the optimizer's waits.
        weights = {variable.op for variable in group.variables}
        before = filter(is_write, upstream(group.writes))
        group.writes.update([op for op in before if written_by(op)[0] in weights])
        group.writes.difference_update(earlier)
        in_loops = self.weights_in(filter(compat.is_in_loop, group.writes))
        if in_loops:
            raise UsageError(f"model_fn updates {in_loops[0].name} inside a tf.while_loop.")

    def _merged(self, parts: Sequence[Derivative]) -> Gradient:
        """Where several gradients of one variable have become one, as those of towers do."""
        variable, starts = parts[0].source, _ops_of(each.gradient for each in parts)
        common = set.intersection(*(self._affected([start], self._joints) for start in starts))
        for op in sorted(common, key=compat.build_order):
            if len(op.outputs) != 1 or op.outputs[0].shape != variable.shape or is_write(op):
                continue
            if not self.weights_in(self._affected(starts, self._joints | {op})):
                with compat.beside(op):
                    joint = joint_after(op.outputs[0])
                compat.replace_uses(op.outputs[0], joint)
                self.running.add(joint.op)
                return joint
        raise UsageError(
            f"{variable.name} has {len(parts)} gradients that meet in no one tensor before the "
            "update, so it would be exchanged as often. Add the losses up, and take one gradient."
        )


def _ops_of(gradients: Iterable[Gradient]) -> Ops:
    return {part.op for gradient in gradients for part in rows_and_indices(gradient)}
