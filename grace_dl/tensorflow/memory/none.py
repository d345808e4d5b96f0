"""GRACE's path to `NoneMemory`."""

from gradwire.compression import NoneMemory

__all__ = ["NoneMemory"]
