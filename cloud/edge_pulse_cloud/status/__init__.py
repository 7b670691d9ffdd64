"""A read-only view of a fleet folder, for status, history, the dashboard and its metrics."""
