"""The input pipeline of a user's own job."""

import warnings
from pathlib import Path
from typing import Dict, Optional, Tuple

import tensorflow.compat.v1 as tf

from gradwire.collectives import roles
from gradwire.collectives.group import Group
from gradwire.errors import GradwireWarning, UsageError
from gradwire.models.classifiers import inputs_of
from gradwire.pipelines.arguments import Arguments, read_arguments
from gradwire.pipelines.classification.preprocessing import PREPROCESSINGS
from gradwire.pipelines.factory import OpenedSource, open_source
from gradwire.pipelines.io.downloads import fetch
from gradwire.pipelines.io.public_sets import PUBLIC_SETS
from gradwire.pipelines.layout import choose_split
from gradwire.pipelines.order import Order
from gradwire.pipelines.transport import distributor
from gradwire.pipelines.transport.feed import Delivered, Feed, FeedOptions
from gradwire.pipelines.transport.queues import create_qr

_SLIM_PREPROCESSINGS = {"cifarnet": "cifar", "lenet": "none"}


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
        num_examples: in an epoch.
        class_names: empty where the data has none.
        log_dir: `<train_dir>/rank_<r>`, or None. A preprocessor's queue summaries go there.
    """

    def __init__(self, FLAGS: object = None, **keywords: object) -> None:
        arguments = read_arguments(FLAGS, keywords)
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
        opened = _open(arguments)
        if everyone.rank == 0:
            for message in opened.skipped:
                _warn_of_skip(message)
        self.num_examples = len(opened.source)
        self.class_names = list(opened.class_names)
        self.log_dir = None
        if arguments.train_dir:
            self.log_dir = Path(arguments.train_dir) / f"rank_{everyone.rank}"
        training = arguments.training
        epochs = arguments.num_epochs or (None if training else 1)
        self._order = Order(
            arguments.seed,
            arguments.batch_size,
            epochs,
            keep_remainder=not training,
            shuffle=training,
        )
        self._options = FeedOptions(
            threads=arguments.num_data_readers,
            queued_batches=arguments.batch_queue_size,
            block_bytes=arguments.block_bytes,
            on_skip=_warn_of_skip if arguments.on_bad_record == "skip" else None,
            log_dir=self.log_dir,
        )
        self._source, self._training = opened.source, training
        self._feed = Feed(opened.source, self._order, split, self._options)

    def take_role(self) -> str:
        """Returns "compute" at once on a compute rank.

        On a dedicated preprocessor it serves all of the job's pipelines until the job ends, and
        then returns "preprocessor". The script should end there.
        """
        if self._feed.computes:
            return "compute"
        distributor.serve_all()
        return "preprocessor"

    def get_batch(self) -> Tuple[tf.Tensor, tf.Tensor]:
        """This rank's next (images, labels), or (images, masks). It serves as an `input_fn`."""
        return images_and_targets(self.get_examples())

    def get_examples(self) -> Dict[str, tf.Tensor]:
        """The next batch as all of the source's arrays by name, and each example's `position`."""
        return self._examples("position")

    def get_image_labels(self) -> Tuple[tf.Tensor, tf.Tensor]:
        """One (image, label), for a script that does its own batching.

        How many examples that has taken cannot be known. So a resumed job goes on from where
        `batch_size` of them for each global step would have led.
        """
        pair = images_and_targets(self._examples("step"))
        capacity = self._options.queued_batches * self._order.batch_size
        shapes, dtypes = [one.shape[1:] for one in pair], [one.dtype for one in pair]
        image, label = create_qr("to_batch", capacity, pair, shapes, dtypes, 1, True, False)
        return image, label

    def get_preprocessing_eater(self) -> tf.Operation:
        """An op that only takes a batch, to time the input side alone."""
        return tf.group(*self.get_examples().values())

    def _examples(self, resume: str) -> Dict[str, tf.Tensor]:
        return self._examples_in(self._feed.dequeue(resume if self._training else None))

    def _examples_in(self, delivered: Delivered) -> Dict[str, tf.Tensor]:
        return {"position": delivered.positions, **self._source.finish(delivered.arrays)}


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
    warnings.warn(f"skipped {message}", GradwireWarning, stacklevel=2)
