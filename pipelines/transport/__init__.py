"""Takes examples from a source into the graphs of the compute ranks."""
