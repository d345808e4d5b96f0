"""GRACE's path to `SketchCompressor`."""

from gradwire.compression import SketchCompressor

__all__ = ["SketchCompressor"]
