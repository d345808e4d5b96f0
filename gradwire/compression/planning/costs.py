"""The cost model: what an exchange adds to a step, from a codec's figures and a link's.

    added = codec + rounds x latency x log2(ranks) + received bytes / bandwidth

It assumes that no part hides behind the backward pass, so on a host with cores to spare it errs on
the high side. `--compressor auto`, `estimate` and `tune` all use it.
"""

import math
from typing import Any, Dict, NamedTuple, Optional

from gradwire.compression.engine.transports import Transport
from gradwire.compression.params import COMMUNICATORS


class Link(NamedTuple):
    bytes_per_second: float
    """The rate at which each rank receives, while all ranks do."""
    latency: float
    """The seconds of an empty collective between two ranks."""


class CodecCost(NamedTuple):
    """One compressor's figures for all gradients of one model."""

    params: Dict[str, Any]
    """For `grace_from_params`."""
    payload_bytes: float
    seconds: float
    """To encode the gradients and decode one payload."""
    seconds_per_payload: float
    """For each further payload that is decoded with the first."""

    @property
    def name(self) -> str:
        ratio, compressor = self.params.get("compress_ratio"), self.params["compressor"]
        return str(getattr(compressor, "__name__", compressor)) + (
            f" at {ratio:g}" if ratio else ""
        )


class ExchangeCost(NamedTuple):
    """What one exchange costs one rank."""

    codec_seconds: float
    latency_seconds: float
    received_bytes: float
    wire_seconds: float

    @property
    def seconds(self) -> float:
        return self.codec_seconds + self.latency_seconds + self.wire_seconds


def received_bytes(communicator: str, payload_bytes: float, ranks: int) -> float:
    return payload_bytes * _transport(communicator).received_share(ranks)


def _transport(communicator: str) -> Transport:
    transport = COMMUNICATORS[communicator].fused_transport
    assert transport is not None
    return transport


def cost_of(codec: CodecCost, communicator: str, link: Link, ranks: int) -> ExchangeCost:
    transport = _transport(communicator)
    rounds = 2 if codec.params["compressor"] == "powersgd" else transport.rounds(ranks)
    received = received_bytes(communicator, codec.payload_bytes, ranks)
    return ExchangeCost(
        codec.seconds + transport.further_payloads(ranks) * codec.seconds_per_payload,
        rounds * link.latency * math.log2(ranks),
        received,
        received / link.bytes_per_second,
    )


def break_even(cost: ExchangeCost, dense: ExchangeCost) -> Optional[float]:
    """The bytes per second below which `cost` is the smaller. None if it saves no bytes."""
    saved = dense.received_bytes - cost.received_bytes
    spent = cost.codec_seconds + cost.latency_seconds - dense.codec_seconds - dense.latency_seconds
    if saved <= 0:
        return None
    return saved / spent if spent > 0 else math.inf


def describe_rate(bytes_per_second: float) -> str:
    megabits = bytes_per_second * 8 / 1e6
    return f"{megabits:.3g} Mb/s" if megabits < 999.5 else f"{megabits / 1000:,.3g} Gb/s"
