"""Keys, certificates and encryption."""
