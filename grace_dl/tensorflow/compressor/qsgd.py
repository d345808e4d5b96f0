"""GRACE's path to `QSGDCompressor`."""

from gradwire.compression import QSGDCompressor

__all__ = ["QSGDCompressor"]
