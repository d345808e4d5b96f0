"""What `python run.py bench NAME` runs in a checkout. docs/benchmarks.md has the figures."""
