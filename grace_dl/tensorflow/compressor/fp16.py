"""GRACE's path to `FP16Compressor`."""

from gradwire.compression import FP16Compressor

__all__ = ["FP16Compressor"]
