"""GRACE's path to `AdaqCompressor`."""

from gradwire.compression import AdaqCompressor

__all__ = ["AdaqCompressor"]
