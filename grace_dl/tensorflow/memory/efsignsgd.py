"""GRACE's path to `EFSignSGDMemory`."""

from gradwire.compression import EFSignSGDMemory

__all__ = ["EFSignSGDMemory"]
