"""What the shared train / evaluate / predict / export loop needs to know about one model."""

import abc
from pathlib import Path
from typing import (
    Any,
    Callable,
    Dict,
    List,
    Mapping,
    NamedTuple,
    Optional,
    Sequence,
    Tuple,
    Type,
    Union,
)

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.errors import UsageError
from gradwire.pipelines.source import ExampleSource

Params = Dict[str, Any]
Score = Dict[str, Any]
"""What evaluation keeps of one example: small, and made of JSON types."""

Predictor = Callable[[np.ndarray], Dict[str, np.ndarray]]
"""Runs the trained model_fn in PREDICT mode on a batch for `Task.serving_input`."""


class Picture(NamedTuple):
    """One row of a report: a caption, and uint8 images by title."""

    caption: str
    panels: Dict[str, np.ndarray]


class Findings(NamedTuple):
    metrics: Dict[str, Optional[float]]
    pictures: List[Picture]


class TaskData(abc.ABC):
    """A data set opened for one model. Nothing here knows about ranks."""

    description: str
    """One line for the user: the format, the counts, and whether the data is generated."""

    fingerprint: str
    """Changes when the examples do, but not when their folder is moved.

    Further digests are added after a `+`, so that stored fingerprints can still be compared."""

    skipped: Sequence[str]
    """One message for each record that `--on-bad-record skip` passed over."""

    training: ExampleSource
    num_held_out: int

    chunk_size = 1
    """How many held-out examples are scored together. Arithmetic may depend on what else is in a
    batch, so the chunks are the same at any rank count."""

    derived_params: Mapping[str, Any] = {}
    """Parameters of the model that follow from the data, made of JSON types. Training saves them
    with the others, so that the model can be built without the data."""

    @abc.abstractmethod
    def score_chunk(self, indices: range, predictor: Predictor) -> Sequence[Union[Score, str]]:
        """Evaluates each of these held-out examples.

        A bad record raises `DataError`, or gives its message if the data was opened to skip it.
        """

    @abc.abstractmethod
    def metrics(self, scores: Sequence[Score]) -> Dict[str, Optional[float]]:
        """Reduces the scores of all good held-out examples, in order. None means undefined."""

    @abc.abstractmethod
    def pictures(self, scores: Sequence[Score], predictor: Predictor) -> List[Picture]:
        """A few held-out examples for the report, good and bad ones among them."""

    def prediction_jobs(self, out: Path) -> Sequence[Callable[[Predictor], Any]]:
        """Like `Task.prediction_jobs`, for a task that `predicts_for_its_data`."""
        return ()


class Task(abc.ABC):
    """One model with its settings. The constructor refuses `params` that cannot work."""

    headline: Sequence[str]
    """The metrics to print at the end of a job, most important first, where they were measured."""

    input_params: Sequence[str]
    """The parameters that the examples depend on, which an ensemble's members must share."""

    predicts_for_its_data = False
    """Whether `predict` works on the data that the model was trained on, and not on new inputs."""

    def __init__(self, params: Params) -> None:
        self.params = params

    @classmethod
    def for_model(cls, model: str) -> Type["Task"]:
        """The class for one name, where several models share this one."""
        return cls

    @classmethod
    @abc.abstractmethod
    def presets(cls) -> Dict[str, Params]:
        """Every parameter's value by preset name, `steps` and `batch_size` among them."""

    @abc.abstractmethod
    def open_data(self, path: Optional[Path], seed: int, skip_bad_records: bool) -> TaskData:
        """Opens and checks `--data`, or the model's default data."""

    @abc.abstractmethod
    def model_fn(
        self, features: Any, labels: Any, mode: str, params: Params
    ) -> tf.estimator.EstimatorSpec:
        """The Estimator model function."""

    def start(self, session: tf.Session, source: ExampleSource, has_weights: bool) -> None:  # noqa: B027
        """Runs on every rank before a job's first step, and never when the job resumes.

        The training graph is the default one. `has_weights` says that `--init-from` gave some.
        """

    def examine(
        self,
        data: TaskData,
        scores: Sequence[Score],
        members: Sequence[Tuple["Task", Path]],
        is_thorough: bool,
    ) -> Findings:
        """What an evaluation adds to the scores, with the help of all compute ranks.

        `members` are this model and any that vote with it. `is_thorough` holds under `evaluate`,
        and not at the end of training.
        """
        return Findings({}, [])

    def sample(self, model_dir: Path, count: int, seed: int) -> np.ndarray:
        """Generates uint8 images. All compute ranks call it, and all get them."""
        raise UsageError(
            f"{model_dir} holds a model that generates no images. `sample` is for --model flow."
        )

    @abc.abstractmethod
    def training_inputs(self, batch: Dict[str, tf.Tensor]) -> Tuple[Any, Any]:
        """Turns a batch of `TaskData.training` into the model function's features and labels."""

    @abc.abstractmethod
    def serving_input(self) -> Tuple[tf.Tensor, Any]:
        """A placeholder for raw inputs, and the features that PREDICT mode takes from it."""

    @abc.abstractmethod
    def vote(self, outputs: Sequence[Dict[str, np.ndarray]]) -> Dict[str, np.ndarray]:
        """The majority vote of an ensemble's members, in the form of one member's outputs."""

    def prediction_jobs(self, path: Path, out: Path) -> Sequence[Callable[[Predictor], Any]]:
        """One job for each input under `path`, in a fixed order.

        A job writes its result in `out`, or returns it, made of JSON types, for
        `write_predictions`. One whose input cannot be read raises `DataError`.
        """
        raise NotImplementedError("A task defines this, unless it `predicts_for_its_data`.")

    def write_predictions(self, results: Sequence[Any], out: Path) -> None:  # noqa: B027
        """Runs on one rank, with what the jobs that succeeded have returned, in their order."""
