"""GRACE's path to `SignSGDCompressor`."""

from gradwire.compression import SignSGDCompressor

__all__ = ["SignSGDCompressor"]
