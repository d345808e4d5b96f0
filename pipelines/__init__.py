"""Data formats, preprocessing and the order in which examples reach the ranks."""
