"""Every private name of TensorFlow and Horovod that gradwire uses, and every patch, with reasons.

To move to another version of either, check this file. A patch changes this process's memory only,
and only once the feature that needs it is used.
"""

import atexit
import contextlib
import functools
import inspect
import os
import sys
from types import ModuleType, SimpleNamespace
from typing import (
    Any,
    Callable,
    Collection,
    ContextManager,
    Dict,
    Iterator,
    List,
    Optional,
    Sequence,
    Set,
    Tuple,
    Union,
)

import numpy as np
import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2
from tensorflow.core.protobuf.config_pb2 import CallableOptions
from tensorflow.python import pywrap_tensorflow
from tensorflow.python.client.session import BaseSession, _FetchHandler
from tensorflow.python.eager import imperative_grad, lift_to_graph, tape
from tensorflow.python.framework import func_graph, ops
from tensorflow.python.keras import backend, optimizers
from tensorflow.python.ops import (
    control_flow_ops,
    gradients_util,
    resource_variable_ops,
    script_ops,
)
from tensorflow.python.saved_model import model_utils
from tensorflow.python.training import checkpoint_state_pb2, monitored_session
from tensorflow.python.training.experimental.loss_scale import FixedLossScale
from tensorflow.python.training.saver import BulkSaverBuilder
from tensorflow.python.training.saving import saveable_object, saveable_object_util
from tensorflow.python.util import deprecation
from tensorflow_estimator.python.estimator import estimator
from tensorflow_estimator.python.estimator import keras as keras_estimator

GradsAndVars = List[Tuple[Union[None, tf.Tensor, tf.IndexedSlices], tf.Variable]]
Loss = Union[tf.Tensor, Callable[[], tf.Tensor]]
Optimizer = Union[tf.train.Optimizer, tf.keras.optimizers.Optimizer]
BeforeRun = Callable[[tf.Session, List[tf.Operation]], Optional[Dict[tf.Tensor, np.ndarray]]]
"""Takes the ops of a run, and may return values that some tensors are to have in it."""

# Names that TensorFlow 1.15 does not export.

without_deprecation_checks = deprecation.silence
CheckpointState = checkpoint_state_pb2.CheckpointState
FuncGraph = func_graph.FuncGraph
SaveableObject = saveable_object.SaveableObject
ResourceVariable = resource_variable_ops.ResourceVariable
OldKerasOptimizer = optimizers.Optimizer
executing_eagerly_outside_functions = ops.executing_eagerly_outside_functions
stop_recording = tape.stop_recording
signatures_for = model_utils.build_all_signature_defs
by_saved_name = saveable_object_util.op_list_to_dict
saveable_objects_of = saveable_object_util.validate_and_slice_inputs
save_op = BulkSaverBuilder().save_op
restore_op = functools.partial(
    BulkSaverBuilder()._AddRestoreOps, restore_sequentially=False, reshape=False
)
keras_graph = backend.get_graph
track_in_keras = backend.track_variable
# Unlike those of `tf.raw_ops`, they take reference variables too.
switch, merge = control_flow_ops.switch, control_flow_ops.merge


# Editing a graph. TensorFlow has no public way to change an op once it is built.


def run_after(op: tf.Operation, earlier: tf.Operation) -> None:
    """Makes an op that is already built wait for another."""
    op._add_control_input(earlier)


def run_only_after(op: tf.Operation, earlier: Sequence[tf.Operation]) -> None:
    """Replaces all of its control inputs."""
    op._remove_all_control_inputs()
    op._add_control_inputs(earlier)


def replace_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


def replace_uses(
    old_tensor: tf.Tensor, new_tensor: tf.Tensor, users: Optional[Sequence[tf.Operation]] = None
) -> None:
    """The `users` of `old_tensor`, by default all, read `new_tensor`, unless they make it."""
    for consumer in old_tensor.consumers() if users is None else users:
        for index, tensor in enumerate(list(consumer.inputs)):
            if tensor is old_tensor and consumer is not new_tensor.op:
                replace_input(consumer, index, new_tensor)


def set_attr(op: tf.Operation, name: str, attr_value: tf.AttrValue) -> None:
    op._set_attr(name, attr_value)


# Reading a graph. Which `tf.cond` or `tf.while_loop` an op is in is recorded only privately.


def is_in_control_flow(op: tf.Operation) -> bool:
    """Whether `op` is inside a `tf.cond` or a `tf.while_loop`."""
    return op._get_control_flow_context() is not None


def control_flow_of(op: tf.Operation) -> object:
    """The same for the ops of one branch or loop."""
    return op._get_control_flow_context()


def is_in_loop(op: tf.Operation) -> bool:
    """Whether `op` is inside a `tf.while_loop`."""
    context = op._get_control_flow_context()
    return context is not None and context.GetWhileContext() is not None


def is_nested(op: tf.Operation) -> bool:
    """Whether `op` is in another branch or loop than an op that is built now would be."""
    return op._get_control_flow_context() is not op.graph._get_control_flow_context()


@contextlib.contextmanager
def beside(op: tf.Operation) -> Iterator[None]:
    """New ops are built in the branch or loop of `op` and on its device, and wait for nothing."""
    graph = op.graph
    # Clearing the control dependencies also leaves the present context, and returns to it after.
    with graph.as_default(), graph.control_dependencies(None), graph.device(None):
        graph._set_control_flow_context(op._get_control_flow_context())
        with graph.device(op.device):
            yield


def function_named(graph: tf.Graph, name: str) -> Optional[Any]:
    """Its `FunctionDef`, which `as_graph_def` only gives by copying the whole graph."""
    return graph._functions[name].definition if name in graph._functions else None


def op_types(graph: tf.Graph) -> Iterator[str]:
    """With those in functions."""
    yield from (op.type for op in graph.get_operations())
    yield from (node.op for each in graph._functions.values() for node in each.definition.node_def)


def is_of_a_gradient(op: tf.Operation) -> bool:
    """Whether `tf.gradients` has built it, as part of another op's gradient."""
    return op._original_op is not None


def names_in(saver: object) -> Dict[str, str]:
    """For each variable that a `Saver` was given, by its op's name, its name in a checkpoint."""
    listed = saver._var_list if isinstance(saver, tf.train.Saver) else None
    names = {}
    for saveable in saveable_objects_of(listed or {}):
        variable = getattr(saveable, "handle_op", saveable.op)
        if isinstance(variable, (tf.Tensor, tf.Variable)):
            names[variable.op.name] = saveable.name
    return names


def partition_of(variable: tf.Variable) -> Optional[tf.Variable.SaveSliceInfo]:
    """The name and shape under which a part of a partitioned variable is saved."""
    return variable._save_slice_info


def build_order(op: tf.Operation) -> int:
    """Its place among the graph's ops, without listing them all."""
    return int(op._id)


def is_reference(tensor: tf.Tensor) -> bool:
    """Whether it stands for a variable, of either kind, and not for a value."""
    return bool(tensor.dtype._is_ref_dtype or tensor.dtype == tf.resource)


def variables_used_by(function: tf.Graph) -> List[tf.Variable]:
    """A function that is being traced has no collections. The results of assigns are left out."""
    unread = resource_variable_ops._UnreadVariable
    return [each for each in function._watched_variables if not isinstance(each, unread)]


def copied_into(graph: tf.Graph, tensor: tf.Tensor) -> tf.Tensor:
    """With the ops that compute it. A variable's first value must leave the function it is in."""
    return lift_to_graph.lift_to_graph([tensor], graph)[tensor]


# The call stack, for callers that pass on no sign of themselves.


def callers(method_suffix: str = "", argument: str = "self") -> Iterator[Any]:
    """The objects whose methods are running, or an `argument` of each, from the innermost out."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name.endswith(method_suffix) and argument in frame.f_locals:
            yield frame.f_locals[argument]
        frame = frame.f_back


def objects_to_save(saveables: Sequence[object]) -> List[Any]:
    """As a `Saver` reads a list of them, in which some may be factories."""
    return list(saveable_objects_of(by_saved_name(saveables)))


def calling_scaffold() -> Optional[tf.train.Scaffold]:
    """That of the session that is calling a hook's `begin`."""
    return getattr(next(callers("__init__", "session_creator"), None), "_scaffold", None)


def calling_model_dir() -> Optional[str]:
    """That of the Estimator that is training, and so calling a hook."""
    return getattr(next(callers("_train_with_estimator_spec"), None), "model_dir", None)


def is_horovods_fp16(tensor: tf.Tensor) -> bool:
    """Whether the `compression=` of the allreduce that is calling has cast it to float16."""
    is_asked = next(callers("allreduce", "compression"), None) is not None
    return is_asked and tensor.dtype == tf.float16 and tensor.op.type == "Cast"


def saver_directories() -> Iterator[str]:
    """Those of the `CheckpointSaverHook`s of the session that is calling a hook.

    A hook is told nothing of the others, but that session holds the list.
    """
    for caller in callers():
        yield from filter(None, map(directory_of, getattr(caller, "_hooks", None) or []))


def directory_of(hook: tf.train.SessionRunHook) -> Optional[str]:
    """Where it saves, if it is one of TensorFlow's `CheckpointSaverHook`s."""
    is_saver = isinstance(hook, tf.train.CheckpointSaverHook)
    return getattr(hook, "_checkpoint_dir", None) if is_saver else None


def saver_and_listeners(
    hook: tf.train.CheckpointSaverHook,
) -> Tuple[Optional[tf.train.Saver], List[tf.train.CheckpointSaverListener]]:
    return hook._saver or (hook._scaffold and hook._scaffold.saver), list(hook._listeners)


# Optimizers. Wrappers show neither what they wrap nor their loss scale.

KerasLossScaleOptimizer = tf.keras.mixed_precision.experimental.LossScaleOptimizer
_LossScaleOptimizer = tf.train.experimental.MixedPrecisionLossScaleOptimizer


def wrapped_optimizer(optimizer: Optimizer) -> Optional[Optimizer]:
    """None if it wraps none. The second name is tf.contrib's."""
    return vars(optimizer).get("_optimizer", vars(optimizer).get("_opt"))


def is_loss_scaler(optimizer: object) -> bool:
    """Whether it is one of TensorFlow's three. Naming tf.contrib's would import all of that."""
    return isinstance(optimizer, (_LossScaleOptimizer, KerasLossScaleOptimizer)) or (
        isinstance(optimizer, tf.train.Optimizer) and hasattr(optimizer, "_loss_scale_manager")
    )


def loss_scale_of(scaler: Optimizer) -> tf.Tensor:
    manager = getattr(scaler, "_loss_scale_manager", None)
    return scaler._loss_scale() if manager is None else manager.get_loss_scale()


def has_fixed_loss_scale(scaler: object) -> bool:
    return isinstance(vars(scaler).get("_loss_scale"), FixedLossScale)


class KerasGradients:
    """Goes before a Keras optimizer's class. Its `minimize` gets gradients by a private method."""

    def _after_gradients(self, pairs: GradsAndVars) -> GradsAndVars:
        raise NotImplementedError

    @tf2.autograph.experimental.do_not_convert
    def _compute_gradients(self, *args: object, **kwargs: object) -> GradsAndVars:
        return self._after_gradients(self._plain()._compute_gradients(*args, **kwargs))

    def _plain(self) -> Optimizer:
        """The methods of the optimizer's own class."""
        return super()


def make_optimizer_variables(model: tf.keras.Model) -> None:
    """Keras would only make them with the first batch."""
    model._make_train_function()


# Estimators.


def warm_start(built: tf.estimator.Estimator) -> None:
    """What its `warm_start_from` asks for, in the default graph."""
    if built._warm_start_settings:
        tf.train.warm_start(*built._warm_start_settings)


# Sessions and input.


def raw_session(session: Union[tf.Session, tf.train.MonitoredSession]) -> tf.Session:
    """The one inside a monitored session, whose runs call no hook."""
    return session._tf_sess() if hasattr(session, "_tf_sess") else session


def is_closed(session: tf.Session) -> bool:
    """`run` only tells by an error that looks like any other. A debugger's wrapper never tells."""
    return bool(getattr(session, "_closed", False))


class _Function(tf.Session._Callable):
    def __del__(self) -> None:
        """Its session frees it. TensorFlow's destructor prints a traceback as Python exits."""


def as_function(
    session: tf.Session,
    inputs: Sequence[tf.Tensor],
    outputs: Sequence[tf.Tensor],
    targets: Sequence[tf.Operation] = (),
    is_inline: bool = True,
) -> Callable[..., List[np.ndarray]]:
    """A function that runs without the GIL, and if it `is_inline`, on the thread that calls it.

    It takes arrays of exactly the inputs' types; a string is an array of type object. With feeds,
    the public `make_callable` is `Session.run`, which parses them on every call.
    """
    feed, fetch, target = ([each.name for each in some] for some in (inputs, outputs, targets))
    options = CallableOptions(feed=feed, fetch=fetch, target=target)
    options.run_options.inter_op_thread_pool = -1 if is_inline else 0
    session = getattr(session, "session", session)  # That of a debugger's wrapper.
    session._extend_graph()
    return _Function(session, options)


def prepared_run(session: tf.Session, fetches: Any, options: tf.RunOptions) -> Callable[[], Any]:
    """`Session.run` parses its fetches in every call, for a tenth of a small model's step.

    `as_function` would optimise the graph once more, and `make_callable` names no op in an error.
    """
    handler, settings = _FetchHandler(session.graph, fetches, {}), options.SerializeToString()

    def run() -> Any:
        buffer = pywrap_tensorflow.TF_NewBufferFromString(settings)
        try:
            values = session._do_run(None, handler.targets(), handler.fetches(), {}, buffer, None)
        finally:
            pywrap_tensorflow.TF_DeleteBuffer(buffer)
        return handler.build_results(session, values)

    return run


def python_function_of(node: tf.NodeDef) -> object:
    """What a `py_func` or a `py_function` calls."""
    function = script_ops._py_funcs._funcs.get(node.attr["token"].s.decode())
    return getattr(function, "_func", function)


def optimized(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """With the rewrites that its options ask for, as `make_initializable_iterator` would."""
    return dataset._apply_options()


class OwnLoopRunner(tf.train.QueueRunner):
    """Runs `fill` on each thread. TensorFlow's own can only run one op again and again."""

    def fill(
        self, session: tf.Session, enqueue_op: tf.Operation, coord: Optional[tf.train.Coordinator]
    ) -> None:
        raise NotImplementedError

    def _run(
        self,
        sess: tf.Session,
        enqueue_op: tf.Operation,
        coord: Optional[tf.train.Coordinator] = None,
    ) -> None:
        try:
            self.fill(sess, enqueue_op, coord)
        finally:
            with self._lock:
                self._runs_per_session[sess] -= 1


def record_reader_at(path: str, offset: int) -> pywrap_tensorflow.PyRecordReader:
    """What `tf_record_iterator` wraps, which alone can start after a damaged record."""
    with tf.errors.raise_exception_on_not_ok_status() as status:
        return pywrap_tensorflow.PyRecordReader_New(os.fsencode(path), offset, b"", status)


# Horovod.


@functools.lru_cache(maxsize=None)
def stock_horovod() -> SimpleNamespace:
    """The names of its `tensorflow`, `keras` and `callbacks` modules, from before any patch.

    It is imported only now, since the models work without it. The copies are no module's
    attributes, so `rebind` leaves them alone.
    """
    import horovod.tensorflow.keras

    keras = horovod.tensorflow.keras
    modules = {"tensorflow": horovod.tensorflow, "keras": keras, "callbacks": keras.callbacks}
    return SimpleNamespace(**{key: SimpleNamespace(**vars(each)) for key, each in modules.items()})


def sum_op(tensor: tf.Tensor, **options: object) -> tf.Tensor:
    """The bare op. The public `allreduce` adds a division and casts."""
    horovod = stock_horovod().tensorflow
    return horovod.mpi_ops._allreduce(tensor, op=horovod.Sum, **options)


def allreduce_op(tensor: tf.Tensor, **attributes: object) -> tf.Tensor:
    """The op that the others end in."""
    return stock_horovod().tensorflow.mpi_ops.MPI_LIB.horovod_allreduce(tensor, **attributes)


def join_op() -> tf.Tensor:
    """The bare op. The public `join` runs at once."""
    return stock_horovod().tensorflow.mpi_ops.MPI_LIB.horovod_join()


def process_sets() -> Dict[int, List[int]]:
    """The ranks of each by id. An op records only the id, and Horovod refuses a set twice."""
    found = stock_horovod().tensorflow.mpi_ops._basics._get_process_set_ids_and_ranks()
    return {number: list(ranks) for number, ranks in found.items()}


# Patches.


@contextlib.contextmanager
def _patched(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """`wrapper` takes the original function, and then that one's arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def patch(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, patch)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def patched_gradients(differentiate: Callable[..., List[Any]]) -> Iterator[None]:
    """Every optimizer, `tf.gradients` and tape ends in one of two functions.

    `differentiate(compute, targets, sources, seeds)` takes their place, with lists for the last
    three. `compute(seeds)` builds the gradients. A seed of None stands for ones.
    """

    def listed(value: Any) -> List[Any]:
        return list(value) if isinstance(value, (list, tuple)) else [value]

    def call(original: Callable[..., Any], names: Sequence[str], *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        targets, sources, seeds = (given.get(name) for name in names)
        targets = listed(targets)
        seeds = [None] * len(targets) if seeds is None else listed(seeds)
        return differentiate(
            lambda seeds: original(**{**given, names[-1]: seeds}), targets, listed(sources), seeds
        )

    def of_graph(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return call(original, ("ys", "xs", "grad_ys"), *args, **kwargs)

    def of_tape(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return call(original, ("target", "sources", "output_gradients"), *args, **kwargs)

    in_graphs = _patched(gradients_util, "_GradientsHelper", of_graph)
    with in_graphs, _patched(imperative_grad, "imperative_grad", of_tape):
        yield


@contextlib.contextmanager
def patched_collectives(
    allreduce: Callable[..., Optional[List[tf.Tensor]]],
    allgather: Callable[..., Optional[tf.Tensor]],
) -> Iterator[None]:
    """Offers Horovod's ops to two functions, by whatever name they are called. None declines.

    They take the op's attributes as keywords, and `allreduce` takes and returns a list.
    """
    library = stock_horovod().tensorflow.mpi_ops.MPI_LIB

    def one(original: Callable[..., Any], tensor: Any, **options: Any) -> tf.Tensor:
        tensor = tf.convert_to_tensor(tensor)
        return (allreduce([tensor], **options) or [original(tensor, **options)])[0]

    def group(original: Callable[..., Any], tensors: Any, **options: Any) -> List[tf.Tensor]:
        tensors = list(map(tf.convert_to_tensor, tensors))
        return allreduce(tensors, **options) or original(tensors, **options)

    def gather(original: Callable[..., Any], tensor: Any, **options: Any) -> tf.Tensor:
        found = allgather(tensor, **options)
        return original(tensor, **options) if found is None else found

    with contextlib.ExitStack() as stack:
        stack.enter_context(_patched(library, "horovod_allreduce", one))
        stack.enter_context(_patched(library, "horovod_grouped_allreduce", group))
        stack.enter_context(_patched(library, "horovod_allgather", gather))
        yield


@contextlib.contextmanager
def _watched_runs(before_run: BeforeRun) -> Iterator[None]:
    """Keras's function counts as one run, when it is made."""

    def run(original: Callable[..., Any], session: tf.Session, *args: Any) -> Any:
        handle, targets, fetches, feeds, *others = args
        given = before_run(session, [*targets, *(tensor.op for tensor in fetches)])
        if not given:
            return original(session, *args)
        feeds = {**{each: given[each] for each in given.keys() - set(fetches)}, **feeds}
        values = original(session, handle, targets, fetches, feeds, *others)
        return [given.get(tensor, value) for tensor, value in zip(fetches, values)]

    def make_callable(original: Callable[..., Any], session: tf.Session, options: Any) -> Any:
        names = [name.partition(":")[0] for name in [*options.target, *options.fetch]]
        before_run(session, list(map(session.graph.get_operation_by_name, names)))
        return original(session, options)

    runs = _patched(BaseSession, "_do_run", run)
    with runs, _patched(BaseSession, "_make_callable_from_options", make_callable):
        yield


@contextlib.contextmanager
def patched_runs(before_use: Callable[[tf.Graph, List[tf.Operation]], None]) -> Iterator[None]:
    """Calls `before_use(graph, ops)` before a session runs the ops, which is too late to edit them.

    It is also called without ops before a graph is finalised, and before hooks look at it.
    """

    def finalize(original: Callable[..., Any], graph: tf.Graph) -> None:
        before_use(graph, [])
        original(graph)

    def monitor(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        before_use(tf.get_default_graph(), [])
        original(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.enter_context(_watched_runs(lambda session, ops: before_use(session.graph, ops)))
        stack.enter_context(_patched(tf.Graph, "finalize", finalize))
        stack.enter_context(_patched(monitored_session._MonitoredSession, "__init__", monitor))
        yield


@contextlib.contextmanager
def noting_iterators(elements: List[Tuple[tf.data.Dataset, Any]]) -> Iterator[None]:
    """Adds a data set and what `get_next` has returned, since an iterator forgets its data set."""
    sources = {}

    def make(original: Callable[..., Any], dataset: Any, *args: Any, **kwargs: Any) -> Any:
        iterator = original(dataset, *args, **kwargs)
        sources[iterator] = dataset
        return iterator

    def get_next(original: Callable[..., Any], iterator: Any, *args: Any, **kwargs: Any) -> Any:
        element = original(iterator, *args, **kwargs)
        elements.append((sources.get(iterator), element))
        return element

    with contextlib.ExitStack() as stack:
        for name in ("_make_one_shot_iterator", "_make_initializable_iterator"):
            stack.enter_context(_patched(tf.data.Dataset, name, make))
        stack.enter_context(_patched(tf.data.Iterator, "get_next", get_next))
        yield


def keras_weights_in(folder: str) -> ContextManager[None]:
    """Every rank's `model_to_estimator` would write the first weights into the model directory."""

    def save(
        original: Callable[..., str], model: Any, objects: Any, config: Any, *rest: Any
    ) -> str:
        return original(model, objects, config.replace(model_dir=folder), *rest)

    return _patched(keras_estimator, "_save_first_checkpoint", save)


def on_close(session: tf.Session, action: Callable[[], object]) -> None:
    """A hook's `end` is not called after an error, but its session is closed."""
    close = session.close

    def close_and_act() -> None:
        try:
            close()
        finally:
            action()

    session.close = close_and_act


@functools.lru_cache(maxsize=None)
def patch_summary_writers(redirect: Callable[[str], str]) -> None:
    """Estimator and TensorFlow's hooks take no writer, and all get theirs from one cache."""
    original = tf.summary.FileWriterCache.get
    tf.summary.FileWriterCache.get = staticmethod(lambda logdir: original(redirect(logdir)))


@functools.lru_cache(maxsize=None)
def patch_sessions(before_run: BeforeRun, before_close: Callable[[tf.Session], None]) -> None:
    """Nothing lists a graph's sessions, or their runs."""

    def close(original: Callable[..., Any], session: tf.Session) -> None:
        try:
            if not is_closed(session):
                before_close(session)
        finally:
            original(session)

    stack = contextlib.ExitStack()
    stack.enter_context(_watched_runs(before_run))
    stack.enter_context(_patched(BaseSession, "close", close))
    atexit.register(stack.close)  # Left to the collector, they would end in a traceback.


def is_saving_keras_model() -> bool:
    """Whether this thread is writing HDF5, for which Keras fetches the weights layer by layer."""
    return next(callers("save_weights_to_hdf5_group", "layers"), None) is not None


@functools.lru_cache(maxsize=None)
def patch_estimator_start(start_step: Callable[[str, int, int, Sequence[object]], int]) -> None:
    """`Estimator.train` starts from `start_step(model_dir, its own step, max_steps, hooks)`.

    It decides whether the job is finished before it calls any hook. `train` itself cannot be
    replaced: in `estimator.train(hooks=[Hook()])`, it is looked up before the hook is made.
    """
    original = estimator._load_global_step_from_checkpoint_dir

    def load_step(model_dir: str) -> int:
        max_steps, hooks = (next(callers("train", name), None) for name in ("max_steps", "hooks"))
        own_step: int = original(model_dir)
        if not max_steps or not hooks:
            return own_step
        return start_step(model_dir, own_step, max_steps, hooks)

    estimator._load_global_step_from_checkpoint_dir = load_step


@contextlib.contextmanager
def noting_calls(called: Set[str], answers: Dict[str, int]) -> Iterator[None]:
    """Adds "rank" or "size" to `called` when any thread asks Horovod for it, by any name.

    `answers` replace the true ones.
    """
    library = stock_horovod().tensorflow.mpi_ops._basics.MPI_LIB_CTYPES
    originals = {"rank": library.horovod_rank, "size": library.horovod_size}

    def answer(name: str) -> int:
        called.add(name)
        return answers[name] if name in answers else int(originals[name]())

    library.horovod_rank, library.horovod_size = (functools.partial(answer, n) for n in originals)
    try:
        yield
    finally:
        library.horovod_rank, library.horovod_size = originals.values()


def patch_next_shutdown(shut_down: Callable[[Callable[[], Any]], None]) -> None:
    """Takes the place of Horovod's `shutdown` once, by whatever name or exit handler that is
    called. It is given the original."""
    library = stock_horovod().tensorflow.mpi_ops._basics.MPI_LIB_CTYPES
    original = library.horovod_shutdown

    def patch() -> None:
        library.horovod_shutdown = original
        shut_down(original)

    library.horovod_shutdown = patch


def patch_size(size: Callable[[], int]) -> None:
    """SyncBatchNormalization and the warm-up callback divide by `size`, and take no process set."""
    stock_horovod().tensorflow.sync_batch_norm.size = size
    vars(sys.modules["horovod.tensorflow"])["size"] = size


def patch_global_process_set(number: int, ranks: List[int]) -> None:
    """Makes the default of Horovod's every function stand for other ranks. It is bound early."""
    default = stock_horovod().tensorflow.global_process_set
    default.process_set_id, default.ranks = number, ranks


def watch_optimizer(
    optimizer: Optimizer,
    before_apply: Callable[[GradsAndVars, Collection[str], Collection[tf.Variable]], None],
) -> None:
    """Has one of Horovod's `tf.train` optimizers report each `apply_gradients`.

    Also without `grace=`, checkpoints must know of the local variables, which Horovod keeps
    private, and gradients that were never exchanged get a warning. `before_apply` gets the pairs,
    the names of the variables that `compute_gradients` has seen, and the local variables. Only this
    instance changes, and it builds the same ops. A wrapper would hide its class.
    """
    if not isinstance(optimizer, stock_horovod().tensorflow._DistributedOptimizer):
        return
    compute, apply = optimizer.compute_gradients, optimizer.apply_gradients
    computed: Set[str] = set()

    @functools.wraps(compute)
    def compute_gradients(*args: object, **kwargs: object) -> GradsAndVars:
        pairs: GradsAndVars = compute(*args, **kwargs)
        computed.update(variable.name for _, variable in pairs)
        return pairs

    @functools.wraps(apply)
    def apply_gradients(
        grads_and_vars: GradsAndVars, *args: object, **kwargs: object
    ) -> tf.Operation:
        pairs = list(grads_and_vars)
        before_apply(pairs, computed, (optimizer._agg_helper or optimizer)._local_vars)
        return apply(pairs, *args, **kwargs)

    optimizer.compute_gradients, optimizer.apply_gradients = compute_gradients, apply_gradients


def rebind(replacements: Dict[int, object]) -> None:
    """Replaces objects, by their `id`, in every module: GRACE's scripts call Horovod's own names.

    A script may already have run `from horovod.tensorflow import ...`.
    """
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # A lazy module would load if it were asked for its attributes.
            namespace = object.__getattribute__(module, "__dict__")
            for name, value in list(namespace.items()):
                if id(value) in replacements:
                    namespace[name] = replacements[id(value)]
