"""GRACE's path to `RandomKCompressor`."""

from gradwire.compression import RandomKCompressor

__all__ = ["RandomKCompressor"]
