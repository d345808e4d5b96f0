"""GRACE's path to `DgcMemory`."""

from gradwire.compression import DgcMemory

__all__ = ["DgcMemory"]
