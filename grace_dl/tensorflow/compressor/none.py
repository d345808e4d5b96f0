"""GRACE's path to `NoneCompressor`."""

from gradwire.compression import NoneCompressor

__all__ = ["NoneCompressor"]
