"""GRACE's path to `grace_from_params`."""

from gradwire.compression import grace_from_params

__all__ = ["grace_from_params"]
