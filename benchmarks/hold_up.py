"""How long a small gradient exchange takes while photographs move as fast as they can.

Two ranks compute, and one scatters 224x224 images that cost nothing to load.
"""

import threading
import time
from typing import Dict, List, Optional

import numpy as np
import tensorflow.compat.v1 as tf

import gradwire.tensorflow as hvd
from gradwire.benchmarks.timing import print_table
from gradwire.collectives import roles
from gradwire.collectives.group import Group
from gradwire.collectives.host import allgather_value
from gradwire.pipelines import ExampleSource, Pipeline
from gradwire.pipelines.transport.feed import default_block_bytes, uses_network

SHAPE, BATCH_SIZE, EXCHANGES = (224, 224, 3), 32, 150
_PAUSE_SECONDS = 0.01


class _Blank(ExampleSource):
    def __init__(self) -> None:
        self.signature = {"image": (np.dtype(np.uint8), SHAPE)}
        self._example = {"image": np.zeros(SHAPE, np.uint8)}

    def __len__(self) -> int:
        return 10_000

    def load(self, index: int, seed: int) -> Dict[str, np.ndarray]:
        return self._example


def _exchange_seconds(block_bytes: Optional[int]) -> List[float]:
    """None moves no image."""
    pipeline = Pipeline(dataset=_Blank(), batch_size=BATCH_SIZE, num_pre=1, block_bytes=block_bytes)
    seconds = []
    if pipeline.take_role() == "compute":
        with tf.Graph().as_default():
            eater = pipeline.get_preprocessing_eater()
            exchange = Group().sum(tf.ones([1024]), "gradient").op
            with tf.train.SingularMonitoredSession() as monitored:
                session, done = monitored.raw_session(), threading.Event()

                def eat() -> None:
                    while block_bytes and not done.is_set():
                        session.run(eater)

                reader = threading.Thread(target=eat)
                reader.start()
                for _ in range(EXCHANGES):
                    time.sleep(_PAUSE_SECONDS)
                    started = time.perf_counter()
                    session.run(exchange)
                    seconds.append(time.perf_counter() - started)
                done.set()
                reader.join()
        allgather_value(Group(), None)
    pipeline._feed.close()
    allgather_value(Group.of_all_ranks(), None)
    roles.release()
    return seconds


def main() -> None:
    hvd.init()
    contenders = {
        "no images": None,
        f"our blocks, up to {default_block_bytes() >> 10} KiB": default_block_bytes(),
        "one block a step, 64 images": 1 << 30,
    }
    seconds = {name: _exchange_seconds(block_bytes) for name, block_bytes in contenders.items()}
    if hvd.rank() == 0:
        print_table(
            f"A 4 kB allreduce in ms, over {'TCP' if uses_network() else 'shared memory'}",
            ["beside", "median", "90th percentile"],
            [
                [name, *(f"{1000 * one:.1f}" for one in np.percentile(values, [50, 90]))]
                for name, values in seconds.items()
            ],
        )


if __name__ == "__main__":
    main()
