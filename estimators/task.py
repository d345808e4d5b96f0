"""What the shared train / evaluate / predict / export loop needs to know about one model."""

import abc
from pathlib import Path
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from gradwire.pipelines.batches import ExampleSource

Params = Dict[str, Any]
Score = Dict[str, Any]
"""What evaluation keeps of one example: small, and made of JSON types."""

Predictor = Callable[[np.ndarray], Dict[str, np.ndarray]]
"""Runs the trained model_fn in PREDICT mode on a batch for `Task.serving_input`."""


class Picture(NamedTuple):
    """One row of a report: a caption, and uint8 images by title."""

    caption: str
    panels: Dict[str, np.ndarray]


class TaskData(abc.ABC):
    """A data set opened for one model. Nothing here knows about ranks."""

    description: str
    """One line for the user: the format, the counts, and whether the data is generated."""

    fingerprint: str
    """Changes when the examples do, but not when their folder is moved."""

    skipped: Sequence[str]
    """One message for each record that `--on-bad-record skip` passed over."""

    training: ExampleSource
    num_held_out: int

    @abc.abstractmethod
    def score(self, index: int, predictor: Predictor) -> Score:
        """Evaluates one held-out example."""

    @abc.abstractmethod
    def metrics(self, scores: Sequence[Score]) -> Dict[str, Optional[float]]:
        """Reduces the scores of all held-out examples, given in order. None means undefined."""

    @abc.abstractmethod
    def pictures(self, scores: Sequence[Score], predictor: Predictor) -> List[Picture]:
        """A few held-out examples for the report, good and bad ones among them."""


class Task(abc.ABC):
    """One model with its settings. The constructor refuses `params` that cannot work."""

    headline: Sequence[str]
    """The metrics to print at the end of a job, most important first."""

    input_params: Sequence[str]
    """The parameters that the examples depend on, which an ensemble's members must share."""

    def __init__(self, params: Params) -> None:
        self.params = params

    @staticmethod
    @abc.abstractmethod
    def presets() -> Dict[str, Params]:
        """Every parameter's value by preset name, `steps` and `batch_size` among them."""

    @abc.abstractmethod
    def open_data(self, path: Optional[Path], seed: int, skip_bad_records: bool) -> TaskData:
        """Opens and checks `--data`, or the model's default data."""

    @abc.abstractmethod
    def model_fn(
        self, features: Any, labels: Any, mode: str, params: Params
    ) -> tf.estimator.EstimatorSpec:
        """The Estimator model function."""

    @abc.abstractmethod
    def training_inputs(self, batch: Dict[str, tf.Tensor]) -> Tuple[Any, Any]:
        """Turns a batch of `TaskData.training` into the model function's features and labels."""

    @abc.abstractmethod
    def serving_input(self) -> Tuple[tf.Tensor, Any]:
        """A placeholder for raw inputs, and the features that PREDICT mode takes from it."""

    @abc.abstractmethod
    def vote(self, outputs: Sequence[Dict[str, np.ndarray]]) -> Dict[str, np.ndarray]:
        """The majority vote of an ensemble's members, in the form of one member's outputs."""

    @abc.abstractmethod
    def prediction_jobs(self, path: Path, out: Path) -> Sequence[Callable[[Predictor], None]]:
        """One job for each input under `path`, in a fixed order. It writes its result in `out`.

        A job whose input cannot be read raises `DataError`.
        """
