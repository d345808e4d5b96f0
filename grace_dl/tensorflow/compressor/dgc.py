"""GRACE's path to `DgcCompressor`."""

from gradwire.compression import DgcCompressor

__all__ = ["DgcCompressor"]
