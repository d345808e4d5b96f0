"""One module for each compressor, named by its key in `grace_from_params`."""
