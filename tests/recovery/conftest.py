import sys
from pathlib import Path

# These tests are the reliability benchmarks, smaller and without their time limits.
sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
