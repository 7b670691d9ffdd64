"""One publisher under the load of a large fleet: `python -m benchmarks.load`."""
