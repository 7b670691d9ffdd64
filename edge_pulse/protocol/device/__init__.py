"""The state machines that a device runs."""
