"""GRACE's path to `AdapSparseCompressor`."""

from gradwire.compression import AdapSparseCompressor

__all__ = ["AdapSparseCompressor"]
