"""The shapes of a model's trainable weights, which are those of its gradients."""

from typing import Dict, Iterable, List, Optional

import tensorflow.compat.v1 as tf

from gradwire.collectives import roles
from gradwire.collectives.group import Group
from gradwire.compression.planning.probes import Shape, Table
from gradwire.graphs import session_config, upstream
from gradwire.jobs.data import Data, open_data
from gradwire.jobs.spec import JobSpec
from gradwire.pipelines.layout import Split
from gradwire.pipelines.transport.feed import Feed
from gradwire.training import datasets
from gradwire.training.graph import TrainingGraph
from gradwire.training.input_fn import InputFn
from gradwire.training.serving import ServingGraph
from gradwire.training.task import Task

Shapes = Dict[str, Shape]

_LOOKUPS = ("ResourceGather", "GatherV2")


def of(spec: JobSpec, data: Optional[Data] = None) -> Shapes:
    """All ranks call it. A job that has been trained knows what follows from its data."""
    if spec.task_class.defines("input_fn"):
        return _from_a_batch(spec.task(trains=False))
    knows_its_inputs = spec.task_class.defines("serving_input_receiver_fn")
    if data is None and not (spec.data_fingerprint and knows_its_inputs):
        data = open_data(spec)
        spec = data.completing(spec)
    task = spec.task(trains=False)

    def features() -> object:
        assert data is not None and data.examples is not None
        return task.model_inputs(datasets.placeholders_for(data.examples.training)[1])[0]

    with tf.Graph().as_default() as graph:
        ServingGraph(task, features)
        counts = {
            name: task.params["batch_size"]
            * sum(each.shape[1:].num_elements() or 1 for each in ids)
            for name, ids in _looked_up(graph.get_operations()).items()
        }
        return _shapes(counts)


def _from_a_batch(task: Task) -> Shapes:
    """Only the data says how many rows a step looks up."""
    with roles.alone(), tf.Graph().as_default():
        split = Split(roles.size(), delivery="replicate")
        feed = Feed(InputFn(task, datasets.Modes.TRAIN, split).open(), split)
        graph = TrainingGraph(task, feed, Group())
        looked_up = _looked_up(upstream([graph.spec.loss.op]))
        sizes = {name: tf.add_n(list(map(tf.size, ids))) for name, ids in looked_up.items()}
        scaffold, config, counts = graph.spec.scaffold, session_config(), {}
        with tf.train.SingularMonitoredSession(scaffold=scaffold, config=config) as session:
            counts = session.run(sizes)
        return _shapes(counts)


def _looked_up(ops: Iterable[tf.Operation]) -> Dict[str, List[tf.Tensor]]:
    """The ids that are looked up in each variable."""
    found: Dict[str, List[tf.Tensor]] = {}
    for op in ops:
        if op.type in _LOOKUPS and op.graph.is_fetchable(op):
            source = op.inputs[0].op
            source = source.inputs[0].op if source.type == "Identity" else source
            found.setdefault(source.name, []).append(op.inputs[1])
    return found


def _shapes(lookups: Dict[str, int]) -> Shapes:
    shapes = {each.op.name: tuple(each.shape.as_list()) for each in tf.trainable_variables()}
    return {
        name: Table(shape, int(lookups[name])) if lookups.get(name) else shape
        for name, shape in shapes.items()
    }
