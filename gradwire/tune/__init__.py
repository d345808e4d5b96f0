"""Finds the fastest split of a job's ranks into preprocessors and compute ranks."""

from gradwire.tune.search import tune
from gradwire.tune.outcome import Tuning

__all__ = ["Tuning", "tune"]
