"""Runs the production state machines and stores on a simulated clock, network and disk."""
