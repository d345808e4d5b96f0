"""Horovod's collectives, named by what they carry. Internal."""
