"""Checks that are slow, or need a scheduler or another stack. pytest runs one if it is named."""
