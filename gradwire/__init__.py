"""Gradient compression and distributed training for TensorFlow 1.15 on Horovod.

This module imports only the standard library, so that the command line can start under a Python
that lacks the stack. The library is in `gradwire.tensorflow` and `gradwire.compression`.
"""

__version__ = "0.2.0"
