"""Certificates, trust lists and ciphers. Nothing here does IO."""
