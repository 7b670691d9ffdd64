"""Simulated robots, faulty links, the demo and benchmarks."""
