"""What publishers and devices keep on disk."""
