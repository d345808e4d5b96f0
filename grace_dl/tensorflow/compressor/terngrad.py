"""GRACE's path to `TernGradCompressor`."""

from gradwire.compression import TernGradCompressor

__all__ = ["TernGradCompressor"]
