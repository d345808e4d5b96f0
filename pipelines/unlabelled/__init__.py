"""Images without labels, as 8-bit pixels of one shape, for models of their distribution."""
