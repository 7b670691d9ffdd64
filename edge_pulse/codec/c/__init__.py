"""The native codec's C sources, and how they are compiled."""
