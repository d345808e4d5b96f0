"""GRACE's path to `SignumCompressor`."""

from gradwire.compression import SignumCompressor

__all__ = ["SignumCompressor"]
