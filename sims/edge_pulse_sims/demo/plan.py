"""What a run will do, fixed before it starts."""

from dataclasses import dataclass

from edge_pulse_sims.link_profiles import PROFILES

TASK = "HalfCheetah-v5"
STEPS_PER_UPDATE = 2048
# With fewer, the outage could not begin after the first update and outlast the history.
MIN_STEPS = 6 * STEPS_PER_UPDATE
ROBOT_LINKS = {
    "robot-1": PROFILES["wifi"],
    "robot-2": PROFILES["lte"],
    "robot-3": PROFILES["satellite"],
}
OUTAGE_ROBOT = "robot-2"
_MAX_HISTORY = 8


@dataclass(frozen=True)
class Plan:
    steps: int
    seed: int
    precision: str
    speed: float
    """How many times faster than real time the robots run."""
    action_error: float | None = None

    @property
    def published_as(self) -> str:
        if self.action_error:
            return f"action error {self.action_error:g}"
        return "float32" if self.precision == "exact" else self.precision

    @property
    def updates(self) -> int:
        return self.steps // STEPS_PER_UPDATE

    @property
    def history(self) -> int:
        """Releases that the fleet keeps for catching up; it may keep up to twice as many."""
        return max(1, min(_MAX_HISTORY, self.updates // 10))

    @property
    def outage_starts_at_step(self) -> int:
        return max(1, self.updates * 3 // 10) * STEPS_PER_UPDATE

    @property
    def outage_releases(self) -> int:
        """Counted in releases, so that the robot needs a snapshot on a machine of any speed."""
        return 2 * self.history + 2
