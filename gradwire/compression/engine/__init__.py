"""Builds the graph of an exchange from a `Plan`. It knows no compressor, memory or communicator."""
