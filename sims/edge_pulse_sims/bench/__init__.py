"""`edge-pulse bench`: records traces, measures them, and writes docs/results/performance.md."""
