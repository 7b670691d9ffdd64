"""The cloud's side: the Publisher, its lease and its service, and Uploads."""
