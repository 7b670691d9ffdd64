"""What a benchmark run covers. It imports nothing heavy, so that `--help` can show the defaults."""

from dataclasses import dataclass

OURS = "edge-pulse"
TASKS = ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")
MODEL = "distilbert/distilgpt2"
MAX_ERROR = 0.01
BUDGET_LABEL = f"budget {MAX_ERROR}"
BUDGETS = (0.003, MAX_ERROR, 0.03, 0.1)
RATES_MBIT_PER_S = (0.1, 1, 10, 100)
STAGES = ("tradeoff", "wire", "timing")


@dataclass(frozen=True)
class Plan:
    """The settings that every file in one output folder shares."""

    seed: int = 0
    skipped_updates: int = 90
    settling_updates: int = 10  # Published, but left out of every mean.
    updates: int = 40
    episodes: int = 120
    rollout_steps: int = 2048
    release_interval_s: float = 1.0
    model_warm_up_steps: int = 10
    model_steps: int = 3
