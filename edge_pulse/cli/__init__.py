"""The `edge-pulse` command."""
