"""Finds the fastest split of a job's ranks into preprocessors and compute ranks."""

from gradwire.tune.outcome import Tuning
from gradwire.tune.search import tune

__all__ = ["Tuning", "tune"]
