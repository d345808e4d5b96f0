"""What `gradwire bench` runs. Each benchmark measures its baselines in the same run."""
