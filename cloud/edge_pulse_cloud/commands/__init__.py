"""Subcommands that run in the cloud."""
