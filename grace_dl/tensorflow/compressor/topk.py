"""GRACE's path to `TopKCompressor`."""

from gradwire.compression import TopKCompressor

__all__ = ["TopKCompressor"]
