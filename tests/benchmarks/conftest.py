import sys

from support.paths import ROOT

# These tests are the load benchmark, smaller and without its time limits.
sys.path.insert(0, str(ROOT / "benchmarks"))
