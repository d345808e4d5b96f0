"""Checkpoints that hold every rank's state. The hook is public through `gradwire.tensorflow`."""
