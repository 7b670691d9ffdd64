"""The fleet folder's two SQLite files. All SQL is in this package."""
