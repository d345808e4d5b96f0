"""GRACE's path to `Allgather`."""

from gradwire.compression import Allgather

__all__ = ["Allgather"]
