"""The CPU time that a photograph costs, on its way from its file to a float32 batch.

Two ranks compare tf.data, `local`, and the arrangements with one rank preprocessing for the other.
Four ranks compare an ensemble that shares a pipeline with one that does not.

"Total" is the CPU time of all ranks. Horovod's thread spins on whatever is free, so "net" leaves
that thread out, and adds back what it needs to move the bytes, as timed on large blocks.
"""

import collections
import contextlib
import functools
import sys
import time
from pathlib import Path
from typing import Any, Callable, ContextManager, Dict, Iterator, List, NamedTuple, Optional

import numpy as np
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.benchmarks.tf_data_baseline import photo_batches
from gradwire.benchmarks.timing import print_table, print_target
from gradwire.collectives import roles
from gradwire.collectives.group import Group
from gradwire.collectives.host import HostChannel
from gradwire.errors import DataError
from gradwire.pipelines import Pipeline
from gradwire.pipelines.factory import open_source
from gradwire.pipelines.io.image_files import JPEG_SUFFIXES, list_files
from gradwire.pipelines.layout import ARRANGEMENTS
from gradwire.runtime import threads_per_rank
from gradwire.runtime.thread_times import horovod_seconds, horovod_thread, working_seconds

SIZE, BATCH_SIZE = 224, 32
IMAGE_BYTES = SIZE * SIZE * 3
ROUNDS, BATCHES, WARM_UP_BATCHES = 7, 15, 4
_LARGE_BLOCK, _LARGE_MOVES = 32 << 20, 15

TakeBatch = Optional[Callable[[], Any]]
"""None on a rank that takes none."""


class Contender(NamedTuple):
    open: Callable[[], ContextManager[TakeBatch]]
    copies_moved: int = 0
    """How many ranks receive each example from another."""


class Cost(NamedTuple):
    """Seconds per distinct example, summed over the ranks."""

    total: float
    net: float


@contextlib.contextmanager
def _taking(images: tf.Tensor) -> Iterator[TakeBatch]:
    pixel = images[0, 0, 0, 0]  # So the whole batch is computed, and none of it copied out.
    with tf.train.SingularMonitoredSession() as session:
        yield session.raw_session().make_callable(pixel)


@contextlib.contextmanager
def _tf_data(folder: Path) -> Iterator[TakeBatch]:
    training = folder / "train" if (folder / "train").is_dir() else folder
    paths = [str(one) for one in list_files(training).images if one.suffix.lower() in JPEG_SUFFIXES]
    if not paths:
        raise DataError(f"{training} holds no JPEG file.")
    with tf.Graph().as_default():
        batches = photo_batches(paths, [0] * len(paths), SIZE, BATCH_SIZE, threads_per_rank())
        with _taking(tf.data.make_one_shot_iterator(batches).get_next()[0]) as take:
            yield take


@contextlib.contextmanager
def _loading_alone(source: Any) -> Iterator[TakeBatch]:
    numbers = iter(range(hvd.rank() * 10**6, 10**9))

    def take() -> None:
        for _, number in zip(range(BATCH_SIZE), numbers):
            source.load(number % len(source), number)

    yield take


@contextlib.contextmanager
def _pipeline(source: Any, gather: Callable[[Any], Any], **arguments: Any) -> Iterator[TakeBatch]:
    pipeline = Pipeline(dataset=source, batch_size=BATCH_SIZE, **arguments)
    if pipeline._feed.computes:
        with tf.Graph().as_default(), _taking(pipeline.get_batch()[0]) as take:
            yield take
    else:
        yield None
    pipeline._feed.close()
    gather(None)
    roles.release()


def _time(
    contender: Contender, gather: Callable[[Any], Any], per_byte: float, shared: bool
) -> Cost:
    with contender.open() as take:

        def take_batches(count: int) -> None:
            if take is not None:
                for _ in range(count):
                    take()
            gather(None)

        take_batches(WARM_UP_BATCHES)
        total, working = time.process_time(), working_seconds()
        take_batches(BATCHES)
        mine = time.process_time() - total, working_seconds() - working, take is not None
        total, working, takers = np.sum(gather(mine), axis=0)
    examples = BATCHES * BATCH_SIZE * (1 if shared else takers)
    moving = contender.copies_moved * IMAGE_BYTES * per_byte
    return Cost(total / examples, working / examples + moving)


def _seconds_per_byte_moved(gather: Callable[[Any], Any]) -> float:
    """In Horovod's threads, at both ends. Spinning only adds to it, so the least time is taken."""
    pair = roles.process_set_of([0, 1])
    seconds = [0.0] * _LARGE_MOVES
    if hvd.rank() < 2:
        with tf.Graph().as_default(), tf.Session() as session:
            block = tf.ones([_LARGE_BLOCK * hvd.rank()], tf.uint8)
            move = Group(pair).allgather(block, "large_block").op
            for turn in range(_LARGE_MOVES):
                started = horovod_seconds()
                session.run(move)
                seconds[turn] = horovod_seconds() - started
    total = np.sum(gather(seconds), axis=0).min()
    roles.release()
    return float(total / _LARGE_BLOCK)


def main() -> None:
    hvd.init()
    horovod_thread()
    folder, is_ensemble = Path(sys.argv[1]), hvd.size() > 2
    source = open_source(folder, preprocessing="inception", image_size=SIZE).source
    gather = functools.partial(HostChannel(Group.of_all_ranks()).allgather, tf.Session())

    def ours(copies_moved: int = 0, **arguments: Any) -> Contender:
        return Contender(functools.partial(_pipeline, source, gather, **arguments), copies_moved)

    if is_ensemble:
        members = {"delivery": "replicate", "also_compute": True}
        contenders = {"four separate pipelines": ours(arch="local", delivery="replicate")}
        contenders.update({name: ours(3, arch=name, **members) for name in ARRANGEMENTS[1:]})
    else:
        contenders = {
            "decoding and augmenting alone": Contender(functools.partial(_loading_alone, source)),
            "tf.data": Contender(functools.partial(_tf_data, folder)),
            "local": ours(),
            **{name: ours(1, arch=name, num_pre=1) for name in ARRANGEMENTS[1:]},
        }
    per_byte = _seconds_per_byte_moved(gather)
    costs: Dict[str, List[Cost]] = collections.defaultdict(list)
    for _ in range(ROUNDS):
        for name, contender in contenders.items():
            costs[name].append(_time(contender, gather, per_byte, is_ensemble))
    if hvd.rank() == 0:
        _report(costs, is_ensemble, per_byte)


def _report(costs: Dict[str, List[Cost]], is_ensemble: bool, per_byte: float) -> None:
    """Ratios are taken within a round, since the machine's speed drifts between rounds."""
    nets = {name: np.array([cost.net for cost in rounds]) for name, rounds in costs.items()}
    print_table(
        f"CPU ms per {SIZE}x{SIZE} photograph, over {hvd.size()} ranks"
        + " that all get it" * is_ensemble
        + f" (net includes {1000 * per_byte * IMAGE_BYTES:.3f} for each copy that Horovod moves)",
        ["", "total", "net"],
        [[name, *(f"{1000 * one:.2f}" for one in np.median(costs[name], 0))] for name in costs],
    )
    if not is_ensemble:
        ratio = np.median(nets["local"] / nets["tf.data"])
        print_target("local within 1.15x of tf.data", f"{ratio:.2f}x", ratio <= 1.15)
    for name in ARRANGEMENTS[1:]:
        if is_ensemble:
            share = np.median(nets[name] / nets["four separate pipelines"])
            print_target(f"{name} spends at most 40% of that", f"{share:.0%}", share <= 0.4)
        else:
            share = np.median((nets[name] - nets["local"]) / nets["decoding and augmenting alone"])
            print_target(f"moving by {name} adds at most 15%", f"{share:.0%}", share <= 0.15)


if __name__ == "__main__":
    main()
