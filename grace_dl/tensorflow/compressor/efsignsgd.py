"""GRACE's path to `EFSignSGDCompressor`."""

from gradwire.compression import EFSignSGDCompressor

__all__ = ["EFSignSGDCompressor"]
