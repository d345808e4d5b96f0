"""One module for each memory, named by its key in `grace_from_params`."""
