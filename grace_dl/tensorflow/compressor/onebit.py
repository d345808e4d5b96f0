"""GRACE's path to `OneBitCompressor`."""

from gradwire.compression import OneBitCompressor

__all__ = ["OneBitCompressor"]
