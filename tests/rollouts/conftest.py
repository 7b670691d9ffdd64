import sys

from support.paths import ROOT

# Two of these tests are the rollout benchmark, made smaller.
sys.path.insert(0, str(ROOT / "benchmarks"))
