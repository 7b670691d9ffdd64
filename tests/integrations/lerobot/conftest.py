"""LeRobot needs Python 3.12, so `make test-integrations` gives it an environment of its own."""

import os

os.environ["HF_HUB_OFFLINE"] = "1"
