"""The agent that runs on a robot."""
