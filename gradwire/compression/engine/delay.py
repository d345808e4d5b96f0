"""The transport of delayed updates, which uses an earlier exchange and so waits for no link."""

from typing import Dict, List, NamedTuple, Optional

import tensorflow.compat.v1 as tf

from gradwire import cc_ops
from gradwire.collectives.group import Group, collective_name
from gradwire.collectives.messages import DelayLine
from gradwire.compression.engine import state
from gradwire.compression.engine.codecs import Bucket, ByteCodec, Codec
from gradwire.compression.engine.transaction import Finished, Transaction, slot_of
from gradwire.compression.engine.transports import Gathered
from gradwire.graphs import HOST
from gradwire.rank_state import IN_FLIGHT, rank_state


class Arrival(NamedTuple):
    """What GradwireArrive, in cc_ops/ops/anchor_ops.cc, needs beside a bucket."""

    places: Dict[str, int]
    """For each key, its place among the `gains` and the `corrections`."""
    gains: tf.Tensor
    corrections: List[str]
    scale: float
    keeps_unsent: bool


class Delayed(Gathered):
    """Takes weights, with their anchors as the residuals. Its results are the next weights.

    Made for one exchange of a graph, which `key` names. `length` counts exchanges.
    """

    def __init__(self, key: str, length: int) -> None:
        self._length, self._kind = length, f"{length} {IN_FLIGHT}"
        self._slot = slot_of(self, key, self._kind)
        self._in_flight = tf.cast(state.read(self._slot, 0.0), tf.int64)
        self.has_arrived = self._in_flight >= length
        """False in the first exchanges, in which nothing is heard."""
        self.arrival: Optional[Arrival] = None
        """To be set before the exchange."""

    def gather(self, group: Group, vector: tf.Tensor, name: str) -> tf.Tensor:
        line = DelayLine(self._length, self._in_flight)
        rank_state().lines[f"{name}/{self._kind}"] = line
        return group.allgather(vector, name, line)

    def advance(self) -> tf.Operation:
        """To run after each exchange."""
        return state.assign(self._slot, tf.minimum(self._in_flight + 1, self._length))

    def exchange(self, codec: Codec, bucket: Bucket, transaction: Transaction) -> Finished:
        assert isinstance(codec, ByteCodec) and self.arrival

        def remembered(vector: tf.Tensor, what: str) -> tf.Tensor:
            with tf.control_dependencies([payload]):  # It must not run in a step that sends none.
                vector = tf.identity(vector)
            return self.gather(Group.alone(), vector, collective_name(*bucket.keys, what))

        only_read = bucket._replace(state={**bucket.state, "stages": False})
        payload, latest = codec.encode(only_read, tf.uint8, transaction)
        payloads = self.gather(transaction.group, payload, collective_name(*bucket.keys))
        params = remembered(latest.params, "parameters") if codec.schedule else latest.params
        streams = remembered(latest.streams, "streams") if codec.randomness else latest.streams
        divisor, factor = codec.scaling(transaction)
        places = [self.arrival.places[key] for key in bucket.keys]
        with tf.device(HOST):
            moved, finite = cc_ops.load().gradwire_arrive(
                weights=bucket.tensors,
                params=params,
                streams=streams,
                payloads=payloads,
                factor=factor,
                own=remembered(payload, "own"),
                has_arrived=self.has_arrived,
                sent_params=latest.params,
                sent_streams=latest.streams,
                sent=payload,
                gains=tf.gather(self.arrival.gains, places),
                codec=codec.name,
                count=transaction.group.size,
                divisor=divisor,
                anchors=bucket.state["residuals"],
                corrections=[self.arrival.corrections[place] for place in places],
                scale=self.arrival.scale,
                keeps_unsent=self.arrival.keeps_unsent,
            )
        return moved, finite
