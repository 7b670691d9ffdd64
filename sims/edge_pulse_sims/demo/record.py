"""What happened in a run, for the terminal and the report. Times are seconds from its start."""

from dataclasses import dataclass, field
from typing import NamedTuple

from edge_pulse_sims.demo.plan import Plan
from edge_pulse_sims.link_profiles import LinkProfile
from edge_pulse_sims.processes import Event


class Update(NamedTuple):
    at_s: float
    version: int
    digest: str
    step: int
    training_return: float | None
    patch_bytes: int


class Arrival(NamedTuple):
    at_s: float
    version: int
    is_snapshot: bool


class Episode(NamedTuple):
    at_s: float
    version: int
    total_return: float


class Cost(NamedTuple):
    """Bytes of one update in each format, at the published precision unless named otherwise."""

    patch: int
    pulse: int
    compressed_snapshot: int
    dense: int
    dense_float32: int

    def by_format(self, plan: Plan) -> list[tuple[str, int]]:
        """Each format's name, with its precision, and its bytes. The patch comes first."""
        rows = [
            (f"edge-pulse patch, {plan.published_as}", self.patch),
            (f"PULSE paper's format, {plan.published_as}", self.pulse),
            (f"compressed snapshot, {plan.published_as}", self.compressed_snapshot),
        ]
        if plan.precision != "exact":
            rows.append((f"raw snapshot, {plan.precision}", self.dense))
        return [*rows, ("raw snapshot, float32", self.dense_float32)]


@dataclass
class Outage:
    start_s: float
    end_s: float


@dataclass
class RobotRecord:
    name: str
    profile: LinkProfile
    link_up: bool = True
    connected: bool = False
    running_version: int | None = None
    bytes_down: int = 0
    bytes_up: int = 0
    arrivals: list[Arrival] = field(default_factory=list)
    episodes: list[Episode] = field(default_factory=list)
    outages: list[Outage] = field(default_factory=list)
    stored_digest: str | None = None
    """Read from the device's folder after its agent has stopped."""

    @property
    def snapshots(self) -> int:
        return sum(arrival.is_snapshot for arrival in self.arrivals)

    @property
    def patches(self) -> int:
        return len(self.arrivals) - self.snapshots

    def has_run(self, version: int) -> bool:
        """Whether a whole episode has been run on `version` or a later one."""
        return bool(self.episodes) and self.episodes[-1].version >= version

    def note_event(self, event: Event, at_s: float) -> None:
        match event["event"]:
            case "connected" | "disconnected":
                self.connected = event["event"] == "connected"
            case "received":
                self.arrivals.append(Arrival(at_s, event["version"], event["kind"] == "snapshot"))
            case "activated":
                self.running_version = event["version"]
            case "episode":
                self.episodes.append(Episode(at_s, event["version"], event["return"]))

    def note_link(self, up: bool, at_s: float) -> None:
        if not self.link_up:
            self.outages[-1].end_s = at_s
        elif not up:
            self.outages.append(Outage(at_s, at_s))
        self.link_up = up


@dataclass
class RunRecord:
    plan: Plan
    broker: str
    robots: list[RobotRecord]
    phase: str = "starting"
    elapsed_s: float = 0.0
    updates: list[Update] = field(default_factory=list)
    costs: list[Cost] = field(default_factory=list)

    @property
    def version(self) -> int:
        return self.updates[-1].version if self.updates else 0

    @property
    def step(self) -> int:
        return self.updates[-1].step if self.updates else 0

    @property
    def digest(self) -> str:
        """Of the last release, as the learner printed it."""
        return self.updates[-1].digest

    @property
    def differing(self) -> list[RobotRecord]:
        """The robots whose stored release is not the learner's last."""
        return [robot for robot in self.robots if robot.stored_digest != self.digest]

    @property
    def mean_cost(self) -> Cost | None:
        if not self.costs:
            return None
        return Cost(*(round(sum(sizes) / len(sizes)) for sizes in zip(*self.costs, strict=True)))

    @property
    def verdict(self) -> str:
        if names := ", ".join(robot.name for robot in self.differing):
            return f"FAILED: the learner's last release, version {self.version}, is not on {names}."
        return (
            f"All {len(self.robots)} robots hold version {self.version}, "
            "bit for bit as the learner published it."
        )

    def note_learner_event(self, event: Event, at_s: float) -> None:
        if event["event"] == "update":
            self.updates.append(
                Update(
                    at_s,
                    event["version"],
                    event["digest"],
                    event["step"],
                    event["return"],
                    event["patch_bytes"],
                )
            )


def size(byte_count: float) -> str:
    return f"{byte_count / 1e6:.1f} MB" if byte_count >= 1e6 else f"{byte_count / 1e3:.1f} kB"


def whole(number: float | None) -> str:
    return "-" if number is None else f"{round(number):,}"
