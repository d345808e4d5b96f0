"""GRACE's path to `INCEPTIONNCompressor`."""

from gradwire.compression import INCEPTIONNCompressor

__all__ = ["INCEPTIONNCompressor"]
