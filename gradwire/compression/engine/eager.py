"""Runs exchanges in eager mode and under `tf.function`.

An exchange is built once, as the graph that it always is, and then called as a function. That
graph gets no automatic control dependencies, which would chain the buckets and cannot cross the
switches of a dense warm-up. State is in named slots, so it outlives a call, a tape and a trace.
"""

from typing import Any, Callable, Dict, Hashable, List, Sequence, TypeVar, cast

import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2

from gradwire import compat
from gradwire.collectives.group import Group
from gradwire.compression.engine.transaction import ExchangeOptions, Item
from gradwire.compression.engine.user_variables import same_on_all_ranks
from gradwire.rank_state import rank_state
from gradwire.sparse import Gradient, from_parts, is_sparse, parts_of

Build = Callable[[Sequence[Item], ExchangeOptions], List[Gradient]]
_Function = Callable[..., Sequence[tf.Tensor]]
F = TypeVar("F", bound=Callable[..., object])


def not_converted(function: F) -> F:
    """Keeps AutoGraph from rewriting a function, and all that it calls."""
    return cast(F, tf2.autograph.experimental.do_not_convert(function))


def is_active() -> bool:
    """Whether the caller is in eager mode or in a function, where it may run or be traced again."""
    return tf.executing_eagerly() or isinstance(tf.get_default_graph(), compat.FuncGraph)


def run(
    owner: object,
    build: Build,
    items: Sequence[Item],
    options: ExchangeOptions,
    variant: Hashable = None,
) -> List[Gradient]:
    """The results of `build(items, options)`, in any mode.

    `owner` is the communicator, and `variant` stands for whatever else decides what is built.
    """
    if not is_active():
        return build(items, options)
    scales = {name: getattr(options, name) for name in ("prescale", "postscale")}
    fed = {name: scale for name, scale in scales.items() if tf.is_tensor(scale)}
    sparse = [is_sparse(item.tensor) for item in items]
    inputs = [*fed.values(), *parts_of([item.tensor for item in items])]
    specs = [tf.TensorSpec(scale.shape, scale.dtype) for scale in fed.values()]
    specs += [spec for item in items for spec in _specs_of(item.tensor)]
    fixed: Dict[str, Any] = {"group": options.group.process_set.process_set_id}
    fixed.update(dict.fromkeys(fed))
    key = (
        tuple((item.key, str(item.shape)) for item in items),
        str(specs),
        options._replace(**fixed),
        variant,
    )
    functions: Dict[Hashable, _Function] = rank_state().functions.setdefault(owner, {})
    # An exchange has no gradient, and a tape that is still recording would ask for one.
    with compat.stop_recording():
        if key not in functions:

            def build_on(tensors: Sequence[tf.Tensor]) -> List[tf.Tensor]:
                given = from_parts(sparse, tensors[len(fed) :])
                inner = [item._replace(tensor=tensor) for item, tensor in zip(items, given)]
                return parts_of(build(inner, options._replace(**dict(zip(fed, tensors)))))

            functions[key] = _trace(build_on, specs, options.group)
        parts = list(functions[key](*inputs))
    # Each item has a result of its kind, and any further ones are tensors.
    return from_parts(sparse + [False] * (len(parts) - len(inputs) + len(fed)), parts)


def _specs_of(gradient: Gradient) -> List[tf.TensorSpec]:
    """One function serves any number of rows."""
    parts = parts_of([gradient])
    shapes = [part.shape for part in parts]
    if is_sparse(gradient):
        shapes[:2] = [tf.TensorShape([None]).concatenate(shape[1:]) for shape in shapes[:2]]
    return [tf.TensorSpec(shape, part.dtype.base_dtype) for part, shape in zip(parts, shapes)]


def _trace(
    build: Callable[[Sequence[tf.Tensor]], List[tf.Tensor]],
    signature: Sequence[tf.TensorSpec],
    group: Group,
) -> _Function:
    # The function keeps `body`, which must not keep the communicator or the first gradients.
    once = [build]
    variables: List[tf.Variable] = []  # A function alone would not keep them alive.

    def creator(_: object, **arguments: Any) -> tf.Variable:
        variables.append(_lasting_variable(group, **arguments))
        return variables[-1]

    def body(*tensors: tf.Tensor) -> List[tf.Tensor]:
        with tf.variable_creator_scope(creator):
            results = once.pop()(tensors)
        # Whatever waits for the call then waits for the commit, also once the call is inlined.
        tf.get_default_graph().control_outputs.extend({result.op: None for result in results})
        return results

    with tf.init_scope():
        return tf.wrap_function(body, signature, "gradwire")


def _lasting_variable(group: Group, **arguments: Any) -> tf.Variable:
    """Makes a variable that a user's subclass asks for outside the function, which it outlives."""
    value, dtype = arguments["initial_value"], arguments.get("dtype")
    name = tf.get_default_graph().unique_name(arguments.get("name") or "Variable")

    def first_value() -> tf.Tensor:
        tensor = value() if callable(value) else value
        graph = tf.get_default_graph()
        if getattr(tensor, "op", None) is not None and tensor.graph is not graph:
            tensor = compat.copied_into(graph, tensor)
        return same_on_all_ranks(tf.convert_to_tensor(tensor, dtype), name, group)

    with tf.init_scope(), tf.name_scope(None):
        return compat.ResourceVariable(
            tf.wrap_function(first_value, [])(), trainable=False, name=name
        )
