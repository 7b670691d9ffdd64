"""Hands releases to a runtime in another process, through `current/` and the user's commands."""
