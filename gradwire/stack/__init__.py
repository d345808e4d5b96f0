"""Finds or sets up the Python, TensorFlow, Horovod and MPI that jobs run in.

Only the standard library is imported here: this code runs before any of them exists.
"""

from gradwire.stack.choice import ensure_stack, run_in_stack
from gradwire.stack.interpreter import Stack

__all__ = ["Stack", "ensure_stack", "run_in_stack"]
