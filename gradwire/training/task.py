"""What a job needs to know about a model. docs/tasks.md explains how to write one."""

import abc
import dataclasses
from pathlib import Path
from typing import (
    Any,
    Callable,
    Collection,
    ContextManager,
    Dict,
    List,
    Mapping,
    NamedTuple,
    Optional,
    Sequence,
    Tuple,
    TypeVar,
)

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.pipelines.source import ExampleSource
from gradwire.training.params import Params, check

Item = TypeVar("Item")
Result = TypeVar("Result")
Metrics = Dict[str, Optional[float]]
"""None means undefined."""
Outputs = Dict[str, np.ndarray]
Weights = Dict[str, np.ndarray]
"""By the names of their variables."""


class Picture(NamedTuple):
    """One row of a report: a caption, and uint8 images by title."""

    caption: str
    panels: Dict[str, np.ndarray]


class Chart(NamedTuple):
    title: str
    unit: str
    """What runs across."""
    series: Mapping[str, Sequence[Tuple[float, Any]]]


class Evaluation(NamedTuple):
    """All but the metrics is taken from rank 0."""

    metrics: Metrics
    pictures: Sequence[Picture] = ()

    summary: Mapping[str, str] = {}
    """What the user reads first, already worded."""

    charts: Sequence[Chart] = ()

    tables: Mapping[str, Sequence[Sequence[Any]]] = {}
    """The rows of CSV files to write beside the result, by name."""

    advice: str = ""


class Constraints(NamedTuple):
    """What `choose_params` must work around."""

    names: Collection[str]
    """The parameters that the user has set."""

    ranks: int
    """Times `--accumulate`: the batches in one step."""

    epochs: Optional[int]

    start: Optional[Params]
    """The parameters of the `--init-from` job, as far as they are known. None without that flag."""


class Choice(NamedTuple):
    value: Any
    reason: str


@dataclasses.dataclass
class TaskData:
    """An opened data set. Nothing here knows about ranks."""

    training: ExampleSource

    held_out: Any = None
    """An `ExampleSource`; or anything, for a task with its own `evaluate`."""

    description: str = ""
    """One line for the user: the format, the counts, and whether the data is generated."""

    fingerprint: str = ""
    """Changes when the examples do, but not when they are moved. By default, from their files.

    Further digests go after a `+`, so that stored fingerprints can still be compared."""

    skipped: Sequence[str] = ()
    """One message for each record that was passed over."""

    derived_params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Parameters that follow from the data, such as the number of classes, in JSON's types. They
    join `params`, and are saved, so that the model can be built without the data."""

    validation: Any = None
    """Examples that are neither trained on nor reported, for `TrainedModel.calibrated`."""


class TrainedModel(abc.ABC):
    """A task with the weights of one checkpoint, or an ensemble of them.

    Every compute rank has one. All of them must call `map`, `map_batches` and `eval_metrics`.
    """

    params: Params

    is_first: bool
    """True on the one rank that should write what all ranks know."""

    is_thorough: bool
    """True under the command `evaluate`, and false in training, where time is short."""

    folder: Path
    """Its model directory, which only the first rank is sure to see."""

    out: Path
    """Where the command's results go."""

    options: Mapping[str, Any]
    """Those of the task's `OPTIONS` that the command was given."""

    @property
    @abc.abstractmethod
    def members(self) -> Sequence["TrainedModel"]:
        """The models of an ensemble, each by itself. A single model lists itself."""

    @property
    @abc.abstractmethod
    def step(self) -> int:
        """The step of the checkpoint."""

    @abc.abstractmethod
    def __call__(self, inputs: Any, signature: Optional[str] = None) -> Outputs:
        """The predictions for a batch of the serving inputs: an array, or a dict of them.

        A `signature` names one of `export_outputs`, and the receiver's alternative of that name.
        """

    @abc.abstractmethod
    def calibrated(self, choose: Callable[[TaskData], Params]) -> Params:
        """What `choose` makes of these weights and the job's own data, such as a threshold.

        It is saved, so that later commands need no data. All ranks call it.
        """

    @abc.abstractmethod
    def open_data(self) -> TaskData:
        """The job's data, or that of `--data`."""

    @abc.abstractmethod
    def restore(self) -> ContextManager[tf.Session]:
        """A session on the default graph, whose variables have the checkpoint's values."""

    @abc.abstractmethod
    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> List[Result]:
        """Shares the items out among the ranks, and gives each rank all results in order.

        An item that raises `DataError` ends the job, or under `--on-bad-record skip` is left out.
        """

    @abc.abstractmethod
    def map_batches(
        self,
        load: Callable[[Item], Any],
        function: Callable[[List[Any]], Sequence[Result]],
        items: Sequence[Item],
        batch_size: int,
    ) -> List[Result]:
        """As `map`, for a `function` of several loaded items, with one result for each.

        The batches are the same at any rank count, and so are the results, to the last bit.
        """

    @abc.abstractmethod
    def eval_metrics(self) -> Metrics:
        """`eval_metric_ops` and `loss` over all held-out examples. An ensemble's are the mean."""

    @abc.abstractmethod
    def write_predictions(self, out: Path) -> int:
        """A row of predictions.csv for each example of the input. Returns their number."""


class Task:
    """A model and its data. It needs `model_fn`, and either `input_fn` or `open_data`."""

    PARAMS: Mapping[str, Any] = {}
    """The parameters that `--set` reaches, with defaults or `Setting`s."""

    PRESETS: Mapping[str, Mapping[str, Any]] = {}
    """For each name of `--preset`, the values that differ from the defaults."""

    METRICS: Mapping[str, str] = {}
    """The metrics to print, each with "max" or "min". The first picks the best checkpoint."""

    TITLES: Mapping[str, str] = {}
    """Plain names of metrics, for the report."""

    OPTIONS: Collection[str] = ()
    """Which it understands of `--probabilities`, `--overlays` and `--user`."""

    model_dir: Optional[Path] = None
    """Set by a job that has one, for `config.model_dir`."""

    accumulate = 1
    """Set by a job: the batches in a rank's step."""

    prefers_own_grace = False
    """Set by a job without `--compressor`, in which a `grace=` of `model_fn` holds."""

    def __init__(self, params: Params) -> None:
        """Refuses `params` that cannot work. They also hold the job's `data`, `seed` and so on."""
        check(self.PARAMS, params)
        self.params = params

    @classmethod
    def defines(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Task, method)

    def model_fn(
        self, features: Any, labels: Any, mode: str, params: Params
    ) -> tf.estimator.EstimatorSpec:
        """An Estimator's model function."""
        raise NotImplementedError

    def training_hooks(self) -> Sequence[tf.train.SessionRunHook]:
        """Built in the training graph. They run on every rank, after those of `model_fn`."""
        return ()

    def input_fn(self, mode: str, params: Params) -> tf.data.Dataset:
        """Batches of (features, labels). With an `input_context`, it shards them itself."""
        raise NotImplementedError

    def open_data(self, path: Optional[Path], skip_bad_records: bool) -> TaskData:
        """Opens `--data` as examples that any rank can load, in any order."""
        raise NotImplementedError

    def choose_params(
        self, path: Optional[Path], skip_bad_records: bool, given: Constraints
    ) -> Mapping[str, Choice]:
        """Under the preset `auto`, looks at a new job's data. The job saves what it finds."""
        return {}

    def model_inputs(self, batch: Dict[str, tf.Tensor]) -> Tuple[Any, Any]:
        """The features and labels in a batch of `open_data`'s examples."""
        return {key: batch[key] for key in batch if key != "label"}, batch.get("label")

    def serving_input_receiver_fn(self) -> Any:
        """The inputs of the export. Without it, they are the features."""
        raise NotImplementedError

    def pretrained_weights(self, drawn: Weights) -> Weights:
        """Those to put in place of some `drawn` ones, in a new job without `--init-from`."""
        return {}

    def match_weights(
        self, saved: Weights, drawn: Weights, data: Optional[TaskData], folder: Path
    ) -> str:
        """Edits what `--init-from` has read in `folder` to suit this job, and may say how."""
        return ""

    def keep(self, data: Optional[TaskData], folder: Path) -> None:
        """Writes what prediction needs of the data into the model directory, as each run starts."""

    def before_export(self, model: TrainedModel) -> None:
        """Runs on every compute rank, and gathers what the export needs beside the weights."""

    def start(self, session: tf.Session, data: Optional[TaskData], has_weights: bool) -> None:
        """Runs on every rank before a job's first step, and never when the job resumes.

        The training graph is the default one. `has_weights` says that `--init-from` gave some.
        """

    def evaluate(self, model: TrainedModel) -> Evaluation:
        """Runs on every compute rank."""
        return Evaluation(model.eval_metrics())

    def on_evaluation(self, step: int, metrics: Metrics) -> None:
        """Runs on the first rank each time that a checkpoint has been scored."""

    def predict(self, model: TrainedModel, path: Optional[Path], out: Path) -> int:
        """Runs on every compute rank, writes predictions into `out`, and returns their number."""
        return model.write_predictions(out)

    def vote(self, outputs: Sequence[Outputs]) -> Outputs:
        """An ensemble's predictions: the mean of floats, and of other values the most frequent."""
        voted = {}
        for name in outputs[0]:
            values = np.array([each[name] for each in outputs])
            if values.dtype.kind == "f":
                voted[name] = values.mean(0)
            else:
                backing = np.array([np.sum(values == each, 0) for each in values])
                voted[name] = np.take_along_axis(values, backing.argmax(0)[None], 0)[0]
        return voted

    def sample(self, model: TrainedModel, count: int, seed: int) -> np.ndarray:
        """Generates uint8 NHWC images. It runs on every compute rank."""
        raise NotImplementedError

    def learning_rate_factor(self) -> float:
        """What `model_fn` multiplies its learning rate by for the compressor, for the report."""
        return 1.0
