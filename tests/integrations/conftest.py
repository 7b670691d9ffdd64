"""Tests against trainers' real packages, for `make test-integrations`. `make test` skips them."""

import os

os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
