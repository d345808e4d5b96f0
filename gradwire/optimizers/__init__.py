"""Optimizer wrappers. They are public through `gradwire.tensorflow`."""
