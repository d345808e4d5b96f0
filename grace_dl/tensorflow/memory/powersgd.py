"""GRACE's path to `PowerSGDMemory`."""

from gradwire.compression import PowerSGDMemory

__all__ = ["PowerSGDMemory"]
