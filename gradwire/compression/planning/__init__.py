"""Predicts what an exchange costs, and picks a compressor by that."""
