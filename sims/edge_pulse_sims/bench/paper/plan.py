"""What the suite covers. It imports nothing heavy, so that `--help` can show the defaults."""

from dataclasses import dataclass

from edge_pulse_sims.bench.plan import OURS

STAGES = ("sparsity", "learning", "lockstep", "utilisation", "model")
PPO = "PPO"
ALGORITHMS = (PPO, "DDPG", "SAC")
PRECISIONS = ("float32", "BF16", "FP16")
GAPS = (1, 2, 4, 8, 16, 32)
ROBOT_RATE = 3e-4
PAPER_RATE = 1e-6
# By their labels in `formats`.
FORMATS = {"dense": "full snapshot", "paper's format": "paper's format", OURS: OURS}


@dataclass(frozen=True)
class PaperPlan:
    """The settings that every file in one output folder shares.

    A round is what one PPO update does: collect experience, then take `steps_per_round` optimiser
    steps.
    """

    seed: int = 0
    task: str = "HalfCheetah-v5"
    episodes: int = 16
    rollout_steps: int = 2048
    minibatch_size: int = 256
    epochs: int = 10
    width: int = 256
    other_widths: tuple[int, ...] = (64, 512)
    middle_rates: tuple[float, ...] = (3e-5, 3e-6)
    delays_rounds: tuple[int, ...] = (0, 1, 4)
    warm_up_rounds: int = 6
    measured_rounds: int = 2
    learning_rounds: int = 20
    lockstep_rounds: int = 10
    robots: int = 4
    settling_rounds: int = 10  # For the action budget, before the rounds that are replayed.
    replayed_rounds: int = 3
    publisher_warm_up_s: float = 7  # Until then it only announces a large release.
    links_mbit_per_s: tuple[float, ...] = (0.3, 1, 3, 10, 100)
    link_delay_s: float = 0.01  # One way.

    @property
    def steps_per_round(self) -> int:
        return self.epochs * (self.rollout_steps // self.minibatch_size)

    @property
    def rates(self) -> tuple[float, ...]:
        return ROBOT_RATE, *self.middle_rates, PAPER_RATE


def rate_label(rate: float) -> str:
    return f"{rate:.0e}".replace("e-0", "e-") if rate else "0"
