"""Rules that keep the ranks' models together in `apply_gradients`. Public in `gradwire.kungfu`."""
