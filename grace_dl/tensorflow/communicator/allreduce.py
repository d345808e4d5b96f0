"""GRACE's path to `Allreduce`."""

from gradwire.compression import Allreduce

__all__ = ["Allreduce"]
