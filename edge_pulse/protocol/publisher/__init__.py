"""The state machines that the cloud runs."""
