"""Reads and writes the files that data comes in."""
