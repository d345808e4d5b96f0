"""The built-in compressors, one to a module."""
