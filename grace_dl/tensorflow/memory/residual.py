"""GRACE's path to `ResidualMemory`."""

from gradwire.compression import ResidualMemory

__all__ = ["ResidualMemory"]
