"""GRACE's base classes. Importing this adds `grace=` to Horovod's functions, in memory."""

from gradwire import drop_in
from gradwire.compression import Communicator, Compressor, Memory

__all__ = ["Communicator", "Compressor", "Memory"]

drop_in.install()
