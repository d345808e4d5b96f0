"""The memories that belong to one compressor."""
