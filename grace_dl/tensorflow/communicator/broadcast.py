"""GRACE's path to `Broadcast`."""

from gradwire.compression import Broadcast

__all__ = ["Broadcast"]
