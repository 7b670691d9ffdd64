"""One run of a small fleet under faults that its seed chooses."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf

from edge_pulse.catalogue.channel import Change, Kind
from edge_pulse_sims.link_profiles import PROFILES
from edge_pulse_sims.simulator.network import Faults
from edge_pulse_sims.simulator.parties import SimulatedDevice
from edge_pulse_sims.simulator.referee import Violation, Weights
from edge_pulse_sims.simulator.workload import Training
from edge_pulse_sims.simulator.world import World

# Models and chunks are tiny so that a run is quick, and links are narrowed to match.
_CHUNK_BYTES = 512
_NARROWING = 32
_LONGEST_FAULT_S = 80.0


@dataclass(frozen=True)
class Outcome:
    seed: int
    violation: str | None
    trace: str
    counts: Counter[str]  # faults injected, and events that the parties reported
    log: list[str]


def run_seed(seed: int) -> Outcome:
    chaos = _Chaos(seed)
    violation = None
    with chaos.world as world:
        try:
            chaos.run()
        except Violation as error:
            violation = str(error)
        except Exception as error:  # a crash of the code under test is a finding too
            violation = f"at {world.clock.now:.3f} s, crashed with {error!r}"
    notices = world.referee.notices
    log = [(at, f"{party}: {notice.message}") for at, party, notice in notices] + chaos.faults
    counts = Counter(notice.event for _, _, notice in notices)
    counts.update(text for _, text in chaos.faults)
    lines = [f"{at:9.3f}  {text}" for at, text in sorted(log, key=lambda line: line[0])]
    return Outcome(seed, violation, world.referee.trace, counts, lines)


class _Chaos:
    def __init__(self, seed: int) -> None:
        self.world = World(
            seed, encrypt=seed % 2 == 1, history=(2, 5, 64)[seed % 3], chunk_bytes=_CHUNK_BYTES
        )
        self._rng, self._clock = self.world.rng, self.world.clock
        self._training = Training(
            seed, self._rng.choice([40, 150, 600]), self._rng.choice([0.01, 0.2, 1])
        )
        self._published: list[Weights] = []
        self._calm_at = 0.0
        self.faults: list[tuple[float, str]] = []

    def run(self) -> None:
        world, rng = self.world, self._rng
        for _ in range(rng.randint(1, 3)):
            self._add_device()
        duration_s = rng.choice([5, 20, 90])
        for _ in range(rng.randint(2, 20)):
            self._clock.at(rng.uniform(0, duration_s), self._publish)
        # A device cannot prove a head that has rotted to a publisher that has lost it.
        faults = [
            self._lossy_link,
            self._lossy_link,
            self._narrow_link,
            self._cut,
            self._partition,
            self._full_broker_queue,
            self._broker_restart,
            self._publisher_restart,
            self._full_publisher_disk,
            self._device_restart,
            self._power_cut_in_a_write,
            self._power_cut_in_a_write,
            self._full_device_disk,
            rng.choice([self._rot, self._restore_from_backup]),
        ]
        for fault in rng.choices(faults, k=rng.randint(1, 12)):
            self._clock.at(rng.uniform(0, duration_s), self._logged(fault))
        commands = [self._pin, self._unpin, self._canary, self._end_of_rollout, self._new_keys]
        for command in rng.choices(commands, k=rng.choice([0, 0, 3, 10])):
            self._clock.at(rng.uniform(0, duration_s), self._logged(command))
        self._clock.run(duration_s)
        self._clock.run(max(self._calm_at - self._clock.now, 0) + 0.001)
        for device in world.devices:
            device.disk.writes_until_cut = inf
        world.converge()
        for device in world.devices:  # what it runs must also be what it boots
            device.lose_power()
            device.start()
        world.converge()

    def _add_device(self) -> None:
        profile = self._rng.choice(list(PROFILES.values()))
        narrowed = replace(profile, down_bits_per_s=profile.down_bits_per_s / _NARROWING)
        cap = 2000 if self._rng.random() < 0.1 else None
        device = self.world.add_device(narrowed, max_bytes_per_s=cap)
        if self._rng.random() < 0.15:
            device.refuses = lambda version: version % 7 != 1

    def _publish(self) -> None:
        is_rollback = self._published and self._rng.random() < 0.1
        weights = self._rng.choice(self._published) if is_rollback else self._training.update()
        self._published.append(weights)
        self.world.publisher.publish(weights)

    def _logged(self, fault: Callable[[], None]) -> Callable[[], None]:
        def inject() -> None:
            self.faults.append((self._clock.now, fault.__name__.strip("_").replace("_", " ")))
            fault()

        return inject

    def _lasting(self, end: Callable[[], object] = lambda: None) -> float:
        """Choose how long a fault lasts, and call `end` then."""
        duration_s = _LONGEST_FAULT_S * self._rng.random() ** 3
        self._calm_at = max(self._calm_at, self._clock.now + duration_s)
        self._clock.after(duration_s, end)
        return duration_s

    def _device(self) -> SimulatedDevice:
        return self._rng.choice(self.world.devices)

    def _assign(self, kind: Kind, name: str) -> None:
        def assign(change: Change) -> None:
            if newest := change.newest_content():
                earlier = change.content_before(newest) if self._rng.random() < 0.5 else None
                change.assign(kind, [name], earlier or newest)

        self.world.publisher.steer(assign)

    def _pin(self) -> None:
        self._assign(*self._rng.choice(self._pins))

    def _unpin(self) -> None:
        self.world.publisher.steer(lambda change: change.clear(*self._rng.choice(self._pins)))

    @property
    def _pins(self) -> list[tuple[Kind, str]]:
        return [("channel", ""), *(("device", device.name) for device in self.world.devices)]

    def _canary(self) -> None:
        self._assign("canary", self._device().name)

    def _end_of_rollout(self) -> None:
        self._assign("stable", "")
        self.world.publisher.steer(lambda change: change.clear("canary"))

    def _new_keys(self) -> None:
        self.world.rotate_keys(root=self._rng.random() < 0.3)

    def _lossy_link(self) -> None:
        rng = self._rng
        link = rng.choice(self.world.broker.links)
        link.faults = Faults(
            rng.uniform(0, 0.6), rng.choice([1, 4]), rng.random() / 2, rng.random()
        )
        self._lasting(lambda: setattr(link, "faults", Faults()))

    def _narrow_link(self) -> None:
        link = self._rng.choice(self.world.broker.links)
        usual = link.profile
        if usual.name != "choked":
            link.profile = replace(usual, name="choked", down_bits_per_s=1500, up_bits_per_s=1500)
            self._lasting(lambda: setattr(link, "profile", usual))

    def _cut(self) -> None:
        self._rng.choice(self.world.broker.links).cut(self._lasting())

    def _partition(self) -> None:
        self._rng.choice(self.world.broker.links).partition(self._lasting())

    def _full_broker_queue(self) -> None:
        broker = self.world.broker
        broker.max_queued = self._rng.randint(1, 4)
        self._lasting(lambda: setattr(broker, "max_queued", 1000))

    def _broker_restart(self) -> None:
        self.world.broker.crash()
        self._lasting(lambda: setattr(self.world.broker, "is_up", True))

    def _publisher_restart(self) -> None:
        self.world.publisher.kill()
        self._lasting(self.world.publisher.start)

    def _full_publisher_disk(self) -> None:
        self.world.publisher.fill_disk()
        self._lasting(lambda: self.world.publisher.fill_disk(False))

    def _restore_from_backup(self) -> None:
        backup = self.world.publisher.backup()
        self._lasting(lambda: self.world.publisher.restore(backup))

    def _device_restart(self) -> None:
        device = self._device()
        self._rng.choice([device.kill, device.lose_power])()
        self._lasting(device.start)

    def _power_cut_in_a_write(self) -> None:
        self._device().disk.writes_until_cut = self._rng.randrange(16)

    def _full_device_disk(self) -> None:
        disk = self._device().disk
        disk.capacity_bytes = disk.used_bytes + self._rng.randrange(1000)
        self._lasting(lambda: setattr(disk, "capacity_bytes", inf))

    def _rot(self) -> None:
        device = self._device()
        if names := device.disk.names():
            self.world.referee.rotten.add(device.name)
            device.disk.rot(self._rng.choice(names))
            if self._rng.random() < 0.7:
                device.kill()
                self._lasting(device.start)
