"""Checks against real schedulers and other stacks. pytest runs one only if it is named."""
