"""GRACE's path to `NaturalCompressor`."""

from gradwire.compression import NaturalCompressor

__all__ = ["NaturalCompressor"]
