"""Small tools for looking at, and keeping notes on, a TensorFlow graph."""

import contextlib
import re
from typing import (
    Any,
    Callable,
    Counter,
    Dict,
    Iterable,
    Iterator,
    List,
    Optional,
    Sequence,
    Set,
    Tuple,
    TypeVar,
    Union,
)

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire import compat
from gradwire.runtime.cores import threads_per_rank
from gradwire.runtime.gpus import gpu_for_rank

HOST = "/device:CPU:0"

BRANCH = "gradwire_branch"
"""Names the switches and merges between which ops may be skipped without being in a `tf.cond`."""

ArrayLike = Union[np.ndarray, float, Sequence[object]]
TensorLike = Union[tf.Tensor, tf.Variable, ArrayLike]
"""What `tf.convert_to_tensor` takes."""
DTypeLike = Union[tf.DType, np.dtype, type, str]

T = TypeVar("T")

ADDITIONS = ("AssignAdd", "AssignAddVariableOp")
_READERS = re.compile("(MultiDevice)?IteratorGetNext.*|QueueDequeue.*|ReaderRead.*|.*PyFunc")
_WRITES = re.compile(
    "Assign(Add|Sub)?(VariableOp)?"
    "|(Resource)?((Sparse)?Apply.*|Scatter(Nd)?(Add|Sub|Mul|Div|Min|Max|Update)|StridedSliceAssign)"
)

_BARE = "_gradwire_bare_feed"

_EAGER_INSTANCES: Dict[Callable[[], object], Any] = {}


def session_config() -> tf.ConfigProto:
    """This rank's share of the cores, and its own GPU if the host has any."""
    config = tf.ConfigProto(intra_op_parallelism_threads=threads_per_rank())
    config.allow_soft_placement = True
    gpu = gpu_for_rank()
    if gpu is not None:
        config.gpu_options.visible_device_list = gpu
        config.gpu_options.allow_growth = True
    return config


def has_gpu() -> bool:
    """Whether TensorFlow can use a GPU in this process. Asking allocates nothing on it."""
    return bool(tf.config.experimental.get_visible_devices("GPU"))


def host_only(**settings: object) -> tf.ConfigProto:
    """For a session that claims no GPU."""
    return tf.ConfigProto(device_count={"GPU": 0}, **settings)


def private_session(graph: tf.Graph) -> tf.Session:
    """A session on the CPU alone, for the threads that load examples.

    A process's first session sizes the thread pools of all later ones, so this one leaves the
    counts to TF_NUM_INTRAOP_THREADS and TF_NUM_INTEROP_THREADS.
    """
    return tf.Session(graph=graph, config=host_only())


def home_graph() -> Optional[tf.Graph]:
    """The graph whose session holds the state of what is built now. None in eager mode.

    That is the default graph, or for a function the graph that it is in.
    """
    if compat.executing_eagerly_outside_functions():
        return None
    graph = tf.get_default_graph()
    while isinstance(graph, compat.FuncGraph):
        graph = graph.outer_graph
    return graph


def per_graph(make: Callable[[], T]) -> T:
    """The home graph's own instance of a class. Eager mode has one for the process.

    It is for parts that a user's code builds apart, and passes nothing between. There are three:
    `RankState`, `StopVote` and `Minimizations`. Anything else is passed as an argument.
    """
    graph = home_graph()
    instances = _EAGER_INSTANCES if graph is None else vars(graph).setdefault("_gradwire", {})
    if make not in instances:
        instances[make] = make()
    instance: T = instances[make]
    return instance


def op_of(fetch: Union[tf.Operation, tf.Tensor]) -> tf.Operation:
    return getattr(fetch, "op", fetch)


def predecessors(op: tf.Operation) -> List[tf.Operation]:
    return [tensor.op for tensor in op.inputs] + list(op.control_inputs)


def upstream(
    ops: Iterable[tf.Operation], stop_at: Optional[Callable[[tf.Operation], bool]] = None
) -> Set[tf.Operation]:
    """The ops that run when `ops` do, without those that are only behind a `stop_at`."""
    return reached(ops, lambda op: [] if stop_at and stop_at(op) else predecessors(op))


def downstream(ops: Iterable[tf.Operation]) -> Set[tf.Operation]:
    """`ops` and every op that computes with their results."""
    return reached(ops, users_of)


def users_of(op: tf.Operation) -> List[tf.Operation]:
    return [user for tensor in op.outputs for user in tensor.consumers()]


def followers(ops: Iterable[tf.Operation], among: Iterable[tf.Operation]) -> Set[tf.Operation]:
    """As `downstream`, and with the ops that only wait for them."""
    successors: Dict[tf.Operation, List[tf.Operation]] = {}
    for op in among:
        for earlier in predecessors(op):
            successors.setdefault(earlier, []).append(op)
    return reached(ops, lambda op: successors.get(op, []))


def reached(
    ops: Iterable[tf.Operation], neighbours: Callable[[tf.Operation], List[tf.Operation]]
) -> Set[tf.Operation]:
    seen = set(ops)
    pending = list(seen)
    while pending:
        found = set(neighbours(pending.pop())) - seen
        seen |= found
        pending.extend(found)
    return seen


def is_reader(op: tf.Operation) -> bool:
    """Whether it may raise `OutOfRangeError`, when its input ends."""
    return bool(_READERS.fullmatch(op.type))


def is_write(op: tf.Operation) -> bool:
    """Whether it changes a variable."""
    return bool(_WRITES.fullmatch(op.type))


def written_by(write: tf.Operation) -> List[tf.Operation]:
    """The ops of its variables. An optimizer's op has the weight first, and then the slots."""
    pairs = zip(write.op_def.input_arg, write.inputs)
    return [root_of(each) for kind, each in pairs if kind.is_ref or each.dtype == tf.resource]


def root_of(reference: tf.Tensor) -> tf.Operation:
    """The op of the variable, through the switches of a `tf.cond`."""
    op = reference.op
    while op.inputs:
        op = op.inputs[0].op
    return op


def allow_bare_runs() -> None:
    """In the default graph, before it has a session."""
    graph = tf.get_default_graph()
    if _BARE not in vars(graph):
        with tf.name_scope(None), tf.control_dependencies(None), tf.device(HOST):
            vars(graph)[_BARE] = {tf.identity_n([0, 0], name="gradwire_bare")[1]: 0}


def bare_feed(graph: tf.Graph) -> Dict[tf.Tensor, Any]:
    """A run that feeds an op's second output is spared TensorFlow's graph optimisers.

    They go through the whole graph for each new kind of run, however little that does.
    """
    return dict(vars(graph).get(_BARE, {}))


def run_bare(session: tf.Session, fetches: Any, feeds: Optional[Dict[Any, Any]] = None) -> Any:
    """For a run that is small or rare."""
    return session.run(fetches, {**bare_feed(session.graph), **(feeds or {})})


def load_all(session: tf.Session, pairs: Iterable[Tuple[tf.Variable, ArrayLike]]) -> None:
    """`Variable.load` for many at once, since each new kind of run copies the whole graph."""
    runs: List[Dict[tf.Tensor, Tuple[tf.Operation, ArrayLike]]] = []
    uses: Counter[tf.Tensor] = Counter()
    for variable, value in pairs:
        initializer = op_of(variable.initializer)  # A warm start leaves a tensor there.
        initial = initializer.inputs[1]
        # Variables that start from one tensor cannot be given their values in one run.
        if uses[initial] == len(runs):
            runs.append({})
        runs[uses[initial]][initial] = initializer, value
        uses[initial] += 1
    for run in runs:
        feed = {initial: value for initial, (_, value) in run.items()}
        run_bare(session, [initializer for initializer, _ in run.values()], feed)


def edits_in(session: tf.Session) -> Dict[str, int]:
    """For variables that something other than training has written: after how many steps."""
    edits: Dict[str, int] = vars(session).setdefault("_gradwire_edits", {})
    return edits


@contextlib.contextmanager
def holding(
    session: tf.Session, variables: Sequence[tf.Variable], values: Sequence[ArrayLike]
) -> Iterator[None]:
    """Gives the variables these values, and afterwards their own again."""
    # A fetched value may share its memory with the variable.
    before = [np.copy(value) for value in session.run(variables)]
    edits = dict(edits_in(session))
    try:
        load_all(session, zip(variables, values))
        yield
    finally:
        load_all(session, zip(variables, before))
        edits_in(session).clear()
        edits_in(session).update(edits)


@contextlib.contextmanager
def recording_ops() -> Iterator[List[tf.Operation]]:
    """Yields a list that, once the block ends, holds the ops built in it."""
    graph = tf.get_default_graph()
    start = len(graph.get_operations())
    built: List[tf.Operation] = []
    yield built
    built.extend(graph.get_operations()[start:])
