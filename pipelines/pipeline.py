"""The input pipeline of a user's own job, and its arguments."""

import os
import sys
from pathlib import Path
from typing import Any, Callable, Dict, Mapping, NamedTuple, Optional, Sequence, Tuple, Union

import tensorflow.compat.v1 as tf

from gradwire.arguments import require_choice, whole
from gradwire.collectives import roles
from gradwire.collectives.group import Group
from gradwire.errors import UsageError, did_you_mean, warn
from gradwire.models.classifiers import inputs_of
from gradwire.pipelines.classification.preprocessing import PREPROCESSINGS
from gradwire.pipelines.datasets.input import AnyDataset, DatasetInput, Hints
from gradwire.pipelines.examples import ExampleInput
from gradwire.pipelines.factory import OpenedSource, open_source
from gradwire.pipelines.io.downloads import fetch
from gradwire.pipelines.io.public_sets import PUBLIC_SETS
from gradwire.pipelines.layout import Split, choose_split
from gradwire.pipelines.order import Order
from gradwire.pipelines.transport import distributor
from gradwire.pipelines.transport.feed import Delivered, Feed, FeedOptions, as_it_is, take_roles
from gradwire.pipelines.transport.runners import create_qr
from gradwire.pipelines.transport.stream import Input

_SLIM_PREPROCESSINGS = {"cifarnet": "cifar", "lenet": "none"}


class Arguments(NamedTuple):
    """docs/pipelines.md describes each."""

    dataset_dir: Union[None, str, "os.PathLike[str]"] = None
    dataset_name: Optional[str] = None
    dataset: object = None
    dataset_split_name: str = "train"
    on_bad_record: str = "fail"

    model_name: Optional[str] = None
    preprocessing_name: Optional[str] = None
    preprocessing_fn: Optional[Callable[..., object]] = None
    fast_mode: bool = True
    image_size: Optional[int] = None
    channels: Optional[int] = None

    batch_size: int = 32
    seed: int = 0
    num_epochs: Optional[int] = None
    training: bool = True

    arch: Optional[str] = None
    num_pre: Optional[int] = None
    num_workers: Optional[int] = None
    also_compute: Optional[bool] = None
    delivery: str = "shard"

    num_data_readers: Optional[int] = None
    num_batching_threads: int = 1
    batch_queue_size: int = 4
    block_bytes: Optional[int] = None
    train_dir: Union[None, str, "os.PathLike[str]"] = None


# A script's flags of these names usually mean something else.
_KEYWORD_ONLY = ("dataset", "training", "preprocessing_fn")
_LEAST = {
    **dict.fromkeys(("batch_size", "num_epochs", "image_size", "channels", "num_workers"), 1),
    **dict.fromkeys(("num_data_readers", "batch_queue_size", "block_bytes"), 1),
    **dict.fromkeys(("num_pre", "seed"), 0),
}


def _read_arguments(flags: object, keywords: Mapping[str, object]) -> Arguments:
    """Keywords win over flags. A flag that is missing or None has its default."""
    for name in keywords:
        if name not in Arguments._fields:
            hint = did_you_mean(name, Arguments._fields) or f" It has {Arguments._fields}."
            raise UsageError(f"Pipeline has no argument {name!r}.{hint}")
    given: Dict[str, Any] = {
        name: flags.get(name) if isinstance(flags, Mapping) else getattr(flags, name, None)
        for name in Arguments._fields
        if name not in _KEYWORD_ONLY
    }
    given = {name: value for name, value in {**given, **keywords}.items() if value is not None}
    for name, least in _LEAST.items():
        if name in given:
            given[name] = whole(name, given[name], least)
    arguments = Arguments(**given)
    require_choice("on_bad_record", arguments.on_bad_record, ("fail", "skip"))
    splits = "train", "validation", "val", "test"
    require_choice("dataset_split_name", arguments.dataset_split_name, splits)
    return arguments


class Pipeline:
    """Reads and preprocesses examples, on this rank or on others, and queues them in order.

    Every rank makes it with the same arguments, after `hvd.init()` and before anything that
    depends on `hvd.size()`. From then on Horovod's functions cover the compute ranks only.

        pipeline = Pipeline(dataset_dir="photos", batch_size=32, arch="scatter", num_pre=1)
        if pipeline.take_role() == "preprocessor":
            return
        images, labels = pipeline.get_batch()

    Args:
        FLAGS: an object or a dict that holds any of the arguments; keywords win over it.
            docs/pipelines.md lists them.

    Attributes:
        num_examples: in an epoch. None for a `Dataset`.
        class_names: empty where the data has none.
    """

    num_examples: Optional[int] = None
    class_names: Sequence[str] = ()

    def __init__(self, FLAGS: object = None, **keywords: object) -> None:
        arguments = _read_arguments(FLAGS, keywords)
        everyone = Group.of_all_ranks()
        if arguments.num_workers not in (None, everyone.size):
            raise UsageError(
                f"num_workers is {arguments.num_workers}, but the job has {everyone.size} rank(s). "
                "It counts the preprocessors too, and may be left out."
            )
        split = choose_split(
            roles.world_size(),
            arguments.arch,
            arguments.num_pre if arguments.arch != "local" else None,
            arguments.also_compute,
            arguments.delivery,
        )
        log_dir = (
            Path(arguments.train_dir, f"rank_{everyone.rank}") if arguments.train_dir else None
        )
        self._arguments = arguments
        self._options = FeedOptions(arguments.batch_queue_size, arguments.block_bytes, log_dir)
        self._opened = None if isinstance(arguments.dataset, AnyDataset) else _open(arguments)
        if self._opened is not None:
            self.num_examples = len(self._opened.source)
            self.class_names = list(self._opened.class_names)
            for message in self._opened.skipped if everyone.rank == 0 else ():
                _warn_of_skip(message)
        epochs = arguments.num_epochs or (None if arguments.training else 1)
        self._feed = Feed(self._input_for(split, epochs), split, self._options)

    def take_role(self) -> str:
        """Returns "compute" at once on a compute rank.

        On a dedicated preprocessor it serves all of the job's pipelines until the job ends, and
        then returns "preprocessor". The script should end there.
        """
        if self._feed.computes:
            return "compute"
        distributor.serve_all()
        return "preprocessor"

    def get_batch(self) -> Any:
        """This rank's next (images, labels), (images, masks), or element of a `Dataset`.

        It serves as an `input_fn`.
        """
        return self._pair("position")

    def get_examples(self) -> Any:
        """The next batch as all of the source's arrays by name, and each example's `position`."""
        return self._next("position")

    def get_image_labels(self) -> Tuple[tf.Tensor, tf.Tensor]:
        """One (image, label), for a script that does its own batching.

        How many examples that has taken cannot be known. So a resumed job goes on from where
        `batch_size` of them for each global step would have led.
        """
        pair = self._pair("step")
        capacity = self._options.queued_batches * self._arguments.batch_size
        shapes, dtypes = [one.shape[1:] for one in pair], [one.dtype for one in pair]
        image, label = create_qr("to_batch", capacity, pair, shapes, dtypes, 1, True, False)
        return image, label

    def get_preprocessing_eater(self) -> tf.Operation:
        """An op that only takes a batch, to time the input side alone."""
        return tf.group(*tf.nest.flatten(self.get_examples(), expand_composites=True))

    def _input_for(self, split: Split, epochs: Optional[int]) -> Input:
        """With `epochs` of None a source is endless, and a `Dataset` is left as it is."""
        arguments, threads = self._arguments, self._arguments.num_data_readers
        training = arguments.training
        if self._opened is not None:
            order = Order(arguments.seed, arguments.batch_size, epochs, not training, training)
            on_skip = _warn_of_skip if arguments.on_bad_record == "skip" else None
            return ExampleInput(self._opened.source, order, on_skip, threads)
        take_roles(split, training)
        dataset: Any = arguments.dataset
        with tf.data.experimental.to_variant(dataset).graph.as_default():
            dataset = dataset if epochs in (None, 1) else dataset.repeat(epochs)
            hints = Hints(module=vars(sys.modules["__main__"]))
            input = DatasetInput(dataset, as_it_is(split), arguments.seed, hints, threads)
        if input.has_own_data and split.compute_ranks < split.ranks:
            raise UsageError(
                "The Dataset differs from rank to rank, so a preprocessor's part of the data would "
                "be lost. Give every rank the whole, and the pipeline shards it."
            )
        for place in input.unrepeatable if Group.of_all_ranks().rank == 0 else ():
            warn(f"Timing decides the Dataset's batches, in {place}. So a resume is not exact.")
        input.trains = training
        return input

    def _pair(self, resume: str) -> Any:
        batch = self._next(resume)
        return batch if self._opened is None else images_and_targets(batch)

    def _next(self, resume: str) -> Any:
        return self._examples_in(self._feed.dequeue(resume if self._arguments.training else None))

    def _examples_in(self, delivered: Delivered) -> Any:
        if self._opened is None:
            return delivered.arrays
        return {"position": delivered.positions, **self._opened.source.finish(delivered.arrays)}


def next_batch(dataset: tf.data.Dataset, **keywords: object) -> Any:
    """This rank's next element of a data set of batches, each of which is made once in the job.

    It takes the place of an iterator's `get_next()`, and the keywords of `Pipeline`. A dedicated
    preprocessor serves the others in this call, and then ends the script with `SystemExit`.
    """
    pipeline = Pipeline(dataset=dataset, **keywords)
    if pipeline.take_role() == "preprocessor":
        sys.exit()
    return pipeline.get_batch()


def images_and_targets(batch: Dict[str, tf.Tensor]) -> Tuple[tf.Tensor, tf.Tensor]:
    target = "mask" if "mask" in batch else "label"
    if "image" not in batch or target not in batch:
        raise UsageError(
            f"The source has the arrays {sorted(batch)}, and not an image with a label or a mask. "
            "Use get_examples()."
        )
    return batch["image"], batch[target]


def _open(arguments: Arguments) -> OpenedSource:
    data = arguments.dataset if arguments.dataset is not None else arguments.dataset_dir
    if data is None and arguments.dataset_name in PUBLIC_SETS:
        data = fetch(str(arguments.dataset_name))
    if data is None:
        raise UsageError(
            "Pipeline needs dataset_dir, the path of the data; dataset; or a dataset_name of "
            "mnist or cifar10."
        )
    model, size = arguments.model_name, arguments.image_size
    if size is None and model and arguments.preprocessing_fn is None:
        size = inputs_of(model).image_size
    return open_source(
        data,
        held_out=arguments.dataset_split_name != "train",
        training=arguments.training,
        preprocessing=arguments.preprocessing_fn
        or _preprocessing_named(arguments.preprocessing_name or model),
        image_size=size,
        channels=arguments.channels,
        fast_mode=arguments.fast_mode,
        skip_bad_records=arguments.on_bad_record == "skip",
    )


def _preprocessing_named(name: Optional[str]) -> Optional[str]:
    """As in tf-slim's scripts, a network's name stands for its preprocessing."""
    if name is None or name in PREPROCESSINGS:
        return name
    return _SLIM_PREPROCESSINGS.get(name) or inputs_of(name).preprocessing


def _warn_of_skip(message: str) -> None:
    warn(f"skipped {message}")
