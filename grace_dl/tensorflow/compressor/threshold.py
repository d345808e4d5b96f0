"""GRACE's path to `ThresholdCompressor`."""

from gradwire.compression import ThresholdCompressor

__all__ = ["ThresholdCompressor"]
