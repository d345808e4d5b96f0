"""GRACE's path to `PowerSGDCompressor`."""

from gradwire.compression import PowerSGDCompressor

__all__ = ["PowerSGDCompressor"]
