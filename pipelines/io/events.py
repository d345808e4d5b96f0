"""Writes and reads TensorBoard's event files."""

import contextlib
import os
import socket
import time
from pathlib import Path
from typing import Dict, Optional

import tensorflow.compat.v1 as tf


class EventFile:
    """No job depends on its events, so on a disk that refuses them they are dropped.

    `tf.summary.FileWriter` raises there, or waits for ever for its thread. And two of them that
    start in one second on one host write into the same file.
    """

    def __init__(self, directory: Path) -> None:
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{time.time_ns()}"
        self._writer: Optional[tf.io.TFRecordWriter] = None
        with contextlib.suppress(OSError, tf.errors.OpError):
            directory.mkdir(parents=True, exist_ok=True)
            self._writer = tf.io.TFRecordWriter(os.fsencode(directory / name))
        self.add(0, file_version="brain.Event:2")

    def add_summary(self, summary: bytes, step: int) -> None:
        self.add(step, summary=tf.Summary.FromString(summary))

    def add(self, step: int, **content: object) -> None:
        """`content` is one field of a `tf.Event`."""
        if self._writer is not None:
            event = tf.Event(wall_time=time.time(), step=step, **content)
            with contextlib.suppress(tf.errors.OpError):
                self._writer.write(event.SerializeToString())
                self._writer.flush()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            with contextlib.suppress(tf.errors.OpError):
                writer.close()


def read_scalars(directory: Path) -> Dict[int, Dict[str, Optional[float]]]:
    """The latest for each step, as far as the files are whole."""
    scalars: Dict[int, Dict[str, Optional[float]]] = {}
    for path in sorted(directory.glob("events.out.tfevents.*")):
        with contextlib.suppress(tf.errors.OpError):
            for event in tf.train.summary_iterator(os.fsencode(path)):
                if event.summary.value:
                    scalars[event.step] = {one.tag: one.simple_value for one in event.summary.value}
    return scalars
