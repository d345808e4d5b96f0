"""One module for each communicator, named by its key in `grace_from_params`."""
