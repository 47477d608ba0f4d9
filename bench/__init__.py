"""The Python behind benchmark.sh."""
