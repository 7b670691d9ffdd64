"""A device's side: the Subscriber, and what it keeps on disk."""
