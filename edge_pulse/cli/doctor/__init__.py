"""The checks behind `edge-pulse doctor`."""
