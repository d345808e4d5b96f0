"""The built-in compressors by family, each with the memory that only it can use."""
