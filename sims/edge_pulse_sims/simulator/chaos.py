"""One run of a small fleet under faults that its seed chooses."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf

from edge_pulse.catalogue.channel import Channel, Kind
from edge_pulse.catalogue.rollouts import Settings
from edge_pulse.rollouts import controls
from edge_pulse_sims.link_profiles import PROFILES
from edge_pulse_sims.simulator.network import Faults
from edge_pulse_sims.simulator.parties import SimulatedDevice, SimulatedPublisher
from edge_pulse_sims.simulator.referee import Violation, Weights
from edge_pulse_sims.simulator.workload import Training
from edge_pulse_sims.simulator.world import SETTLE_S, World

# Models and chunks are tiny so that a run is quick, and links are narrowed to match.
_CHUNK_BYTES = 512
_NARROWING = 32
_LONGEST_FAULT_S = 80.0
_PLAY_EVERY_S = 5.0
_ROLLOUTS = Settings(min_episodes=10, confidence=0.9, stage_timeout_s=120.0)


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
            self._standby_publisher,
            self._publishers_closing_together,
            self._damaged_reports,
            self._full_publisher_disk,
            self._device_restart,
            self._change_of_software,
            self._slow_encoding,
            self._power_cut_in_a_write,
            self._power_cut_in_a_write,
            self._full_device_disk,
            rng.choice([self._rot, self._restore_from_backup]),
        ]
        for fault in rng.choices(faults, k=rng.randint(1, 12)):
            self._clock.at(rng.uniform(0, duration_s), self._logged(fault))
        commands = [self._pin, self._unpin, self._new_keys, self._new_keys, self._revocation]
        if has_rollouts := rng.random() < 0.3:
            self._clock.at(rng.uniform(0, duration_s / 2), self._logged(self._enabling_rollouts))
            commands += [self._end_of_rollout] * 2
        for command in rng.choices(commands, k=rng.choice([0, 0, 3, 10])):
            self._clock.at(rng.uniform(0, duration_s), self._logged(command))
        self._clock.run(duration_s)
        while self._clock.now <= self._calm_at:
            self._clock.run(self._calm_at - self._clock.now + 0.001)
        for device in world.devices:
            device.disk.writes_until_cut = inf
        world.converge()
        if has_rollouts:
            self._finish_rollouts()
        if world.folder.plan.channel and not world.referee.rotten and rng.random() < 0.1:
            self._logged(self._restore_of_old_keys)()
        for device in world.devices:  # what it runs must also be what it boots
            device.lose_power()
            device.start()
        world.converge()

    def _finish_rollouts(self) -> None:
        channel, give_up_at = self.world.folder.channel, self._clock.now + SETTLE_S
        while channel.rollouts.under_way() and not channel.rules("channel"):
            self._clock.run(_PLAY_EVERY_S)
            if self._clock.now > give_up_at:
                self.world.referee.fail(f"a rollout did not end within {SETTLE_S:g} s")
        if channel.rules("canary") and not channel.rollouts.under_way():
            self.world.referee.fail("canaries still have a candidate after its rollout ended")
        self.world.converge()

    def _restore_of_old_keys(self) -> None:
        """The operator waits for the folder to adopt the devices' keys, and then rotates."""
        world = self.world
        backup = world.folder.backup(with_keys=True)
        self._new_keys()
        world.converge()
        world.restore(backup)
        if not self._clock.run(SETTLE_S, until=lambda: world.folder.wire.epoch == world.epoch):
            world.referee.fail("a restored folder did not adopt its devices' trust list")
        self._clock.run(self._rng.uniform(0, 10))
        self._new_keys()

    def _add_device(self) -> None:
        profile = self._rng.choice(list(PROFILES.values()))
        narrowed = replace(profile, down_bits_per_s=profile.down_bits_per_s / _NARROWING)
        cap = 2000 if self._rng.random() < 0.1 else None
        device = self.world.add_device(
            narrowed, max_bytes_per_s=cap, is_old=self._rng.random() < 0.25
        )
        if self._rng.random() < 0.15:
            device.rejects = lambda version: version % 7 != 1

    def _publish(self, by: SimulatedPublisher | None = None) -> None:
        is_rollback = self._published and self._rng.random() < 0.1
        weights = self._rng.choice(self._published) if is_rollback else self._training.update()
        self._published.append(weights)
        running = [publisher for publisher in self.world.publishers if publisher.is_running]
        (by or self._rng.choice(running or self.world.publishers)).publish(weights)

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

    def _pin(self) -> None:
        (kind, name), is_earlier = self._rng.choice(self._pins), self._rng.random() < 0.5

        def pin(channel: Channel) -> None:
            if newest := channel.newest():
                earlier = channel.content_before(newest) if is_earlier else None
                channel.assign(kind, [name], earlier or newest)

        self.world.folder.command(pin)

    def _unpin(self) -> None:
        pin = self._rng.choice(self._pins)
        self.world.folder.command(lambda channel: channel.clear(*pin))

    @property
    def _pins(self) -> list[tuple[Kind, str]]:
        return [("channel", ""), *(("device", device.name) for device in self.world.devices)]

    def _enabling_rollouts(self) -> None:
        self.world.folder.command(lambda channel: controls.enable(channel, "chaos", _ROLLOUTS))
        self._play()

    def _play(self) -> None:
        for device in self.world.devices:
            device.play(episodes=10)
        self._clock.after(_PLAY_EVERY_S, self._play)

    def _end_of_rollout(self) -> None:
        control = self._rng.choice(
            [controls.promote, controls.abort, controls.retry, controls.disable]
        )
        self.world.folder.command(lambda channel: control(channel, "chaos"))

    def _revocation(self) -> None:
        if len(self.world.devices) > 1:
            self.world.revoke(self._device())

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

    def _standby_publisher(self) -> None:
        standby = self.world.add_publisher()
        self._lasting(self._rng.choice([standby.close, standby.kill]))

    def _publishers_closing_together(self) -> None:
        first, standby = self.world.publisher, self.world.add_publisher()

        def publish_and_close() -> None:
            self._publish(by=standby)
            standby.close()

        for event in (first.close, publish_and_close):
            self._clock.after(self._rng.uniform(0, 0.1), event)
        self._clock.after(0.1, lambda: self._lasting(first.start))
        self._calm_at = max(self._calm_at, self._clock.now + 0.1)

    def _damaged_reports(self) -> None:
        for publisher in self.world.publishers:
            publisher.kill()
        self.world.folder.damage_reports()
        self.world.publisher.start()

    def _full_publisher_disk(self) -> None:
        self.world.folder.is_full = True
        self._lasting(lambda: setattr(self.world.folder, "is_full", False))

    def _restore_from_backup(self) -> None:
        backup = self.world.folder.backup()
        self._lasting(lambda: self.world.restore(backup))

    def _device_restart(self) -> None:
        device = self._device()
        self._rng.choice([device.kill, device.lose_power])()
        self._lasting(device.start)

    def _change_of_software(self) -> None:
        device = self._device()
        device.kill()
        device.is_old = not device.is_old
        self._lasting(device.start)

    def _slow_encoding(self) -> None:
        self._rng.choice(self.world.publishers).encoding_s = self._rng.uniform(0, 6)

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
