"""GRACE's path to `U8bitCompressor`."""

from gradwire.compression import U8bitCompressor

__all__ = ["U8bitCompressor"]
