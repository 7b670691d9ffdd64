"""A trainer's core and the fleet's, on a simulated clock, over a broker that cannot be trusted."""

import shutil
import sys
from random import Random

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from edge_pulse import EdgePulseError
from edge_pulse.bundle.release import pack, unpack
from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel
from edge_pulse.catalogue.releases import Releases
from edge_pulse.keys.enrolment import enroll_device, enroll_trainer, init_fleet
from edge_pulse.keys.folders import load_device, load_fleet
from edge_pulse.keys.key_files import TrainerKeyFile, read_key_file, replace_key_file
from edge_pulse.keys.rotation import revoke_device, rotate_keys
from edge_pulse.keys.trainers import load_trainer
from edge_pulse.protocol.actions import Notice, Publish
from edge_pulse.protocol.messages import Status
from edge_pulse.protocol.publisher.roll_call import Delivery
from edge_pulse.protocol.submissions import MAX_OUTCOME_BYTES, Outcome, TrainerPiece
from edge_pulse.protocol.wire import Wire, claims_to_be
from edge_pulse.publishing.core import PublisherCore
from edge_pulse.publishing.intake import MAX_WAITS, _with_delivery
from edge_pulse.publishing.trainer_core import TrainerCore
from fuzz.targets import TARGETS

SIZE = 40_000


def weights(step):
    """Incompressible, and each step changes a hundredth of it."""
    values = np.random.default_rng(0).integers(0, 256, SIZE, "u1")
    values[step % 100 :: 100] += 1
    return {"w": values, "step": np.array([step])}


class World:
    def __init__(self, tmp_path, seed=0, encrypt=True, channels=()):
        self.fleet, self.folder = tmp_path / "fleet", tmp_path / "gpu"
        init_fleet(self.fleet, encrypt)
        enroll_trainer(self.fleet, "gpu", self.folder, channels)
        self.rng, self.now = Random(seed), 0.0
        self.loss = self.replays = self.jitter_s = 0.0
        self.keeps = lambda payload: True
        self.flying, self.recorded, self.notices = [], [], []
        self.server, self.trainers = None, []
        self.start_server()

    def _options(self):
        return self.rng, lambda: 1e9 + self.now

    def start_server(self, **options):
        if self.server:
            self.server.close()
        self.server = PublisherCore(
            self.now,
            self.fleet,
            "default",
            *self._options(),
            holder="",
            chunk_bytes=1024,
            **options,
        )
        self.server.connected(self.now)

    def start_trainer(self, folder=None):
        folder = folder or self.folder
        core = TrainerCore(
            self.now, folder, "default", *self._options(), holder="", chunk_bytes=1024
        )
        core.connected(self.now)
        self.trainers.append(core)
        return core

    def stop(self, trainer):
        self.trainers.remove(trainer)
        trainer.close()

    def run(self, seconds, until=lambda: False):
        end = self.now + seconds
        while self.now < end and not until():
            self.now += 0.1
            for core in (self.server, *self.trainers):
                core.serve(self.now)
                for action in core.poll(self.now, 20, True, None):
                    self._perform(action)
                if job := core.job:
                    core.run(job)
            if self.recorded and self.rng.random() < self.replays:
                self.flying.append((0, self.rng.choice(self.recorded)))
            due = [message for at, message in self.flying if at <= self.now]
            self.flying = [each for each in self.flying if each[0] > self.now]
            for message in due:
                self.deliver(message)

    def deliver(self, message):
        for core in self.trainers if "/to/" in message.topic else [self.server]:
            core.receive(self.now, message.topic, message.payload)

    def _perform(self, action):
        if isinstance(action, Notice):
            self.notices.append(action)
        elif isinstance(action, Publish) and not action.topic.endswith("step"):
            self.recorded.append(action)
            if self.rng.random() >= self.loss and self.keeps(action.payload):
                self.flying.append((self.now + self.rng.uniform(0, self.jitter_s), action))

    @property
    def steps(self):
        with Catalogue.read_only(self.fleet) as catalogue:
            contents = Channel(catalogue, "default").releases.contents()
            return [int(unpack(0, content).weights["step"][0]) for _, content in contents]

    @property
    def piece_bytes(self):
        return sum(len(m.payload) for m in self.recorded if claims_to_be(TrainerPiece, m.payload))

    def said(self, event):
        return [notice.message for notice in self.notices if notice.event == event]

    def close(self):
        for core in (self.server, *self.trainers):
            core.close()


@pytest.fixture
def make_world(tmp_path):
    worlds = []
    yield lambda **options: worlds.append(World(tmp_path, **options)) or worlds[-1]
    worlds[-1].close()


@pytest.fixture
def world(make_world):
    return make_world()


def publish(trainer, step):
    return trainer.add(pack(weights(step), {}, {}))


def outcome_of(world, trainer, entry):
    question = trainer.begin_wait(world.now, entry.version, entry.digest, "released")
    world.run(30, until=lambda: question.is_over)
    return trainer.end_wait(question)


@pytest.mark.parametrize("seed", range(6))
def test_the_last_release_arrives_once_and_none_goes_backwards(make_world, seed):
    world = make_world(seed=seed, encrypt=seed % 2 == 0)
    world.loss, world.replays, world.jitter_s = 0.2, 0.5, 1.0
    trainer, rng = world.start_trainer(), Random(seed)
    for step in range(1, 13):
        publish(trainer, step)
        world.run(rng.choice([0.2, 2, 15]))
        match rng.randrange(8):
            case 0:
                world.start_server()
            case 1:
                world.stop(trainer)
                trainer = world.start_trainer()
            case 2:
                rotate_keys(world.fleet, root=rng.random() < 0.5)
            case 3:
                trainer.disconnected()
                world.run(70)
                trainer.connected(world.now)
    world.run(400, until=lambda: trainer.leave(world.now, True) and not trainer._submitter.owed)
    world.run(20)
    assert world.steps[-1] == 12 and world.steps == sorted(set(world.steps))


def test_later_releases_travel_as_patches_also_after_restarts(world):
    trainer = world.start_trainer()
    assert outcome_of(world, trainer, publish(trainer, 1)).version == 1
    first = world.piece_bytes
    world.server.add(pack({"step": np.array([50])}, {}, {}))  # someone else publishes too
    world.start_server()
    world.stop(trainer)
    trainer = world.start_trainer()
    assert outcome_of(world, trainer, publish(trainer, 2)).version == 3
    assert world.steps == [1, 50, 2] and world.piece_bytes - first < first / 10


def test_a_trainer_that_falls_behind_skips_to_its_newest(world):
    trainer = world.start_trainer()
    entries = [publish(trainer, step) for step in range(1, 6)]
    assert "skipped" in outcome_of(world, trainer, entries[0]).problem
    assert world.steps == [5]


def test_a_transfer_resumes_after_a_long_cut(world):
    trainer = world.start_trainer()
    publish(trainer, 1)
    world.run(30, until=lambda: world.piece_bytes > SIZE / 2)
    trainer.disconnected()
    world.run(600)
    trainer.connected(world.now)
    world.run(30)
    pieces = sum(claims_to_be(TrainerPiece, message.payload) for message in world.recorded)
    assert world.steps == [1] and pieces == SIZE // 1024 + 1


def test_a_broker_cannot_release_what_it_has_held_back(world):
    trainer = world.start_trainer()
    world.keeps = lambda payload: (
        world.piece_bytes < SIZE or not claims_to_be(TrainerPiece, payload)
    )
    publish(trainer, 2)
    world.run(8)
    held = list(world.recorded)
    world.keeps = lambda payload: True
    world.stop(trainer)
    trainer = world.start_trainer()
    outcome_of(world, trainer, publish(trainer, 3))
    world.stop(trainer)
    for restarts in (False, True):
        if restarts:
            world.start_server()
        for message in held * 2:
            world.deliver(message)
            world.run(0.2)
    assert world.steps == [3]


def test_a_base_that_the_fleet_has_dropped_costs_a_snapshot(world):
    world.start_server(history=1)
    trainer = world.start_trainer()
    outcome_of(world, trainer, publish(trainer, 1))
    for step in (50, 51, 52):
        world.server.add(pack({"step": np.array([step])}, {}, {}))
    assert outcome_of(world, trainer, publish(trainer, 2)).version == 5
    assert world.steps[-1] == 2


def test_two_copies_of_a_trainers_folder_do_not_outbid_each_other(world, tmp_path):
    shutil.copytree(world.folder, tmp_path / "copy")
    publish(world.start_trainer(), 1)
    publish(world.start_trainer(tmp_path / "copy"), 2)
    world.run(120)
    assert sorted(world.steps) == [1, 2]


def test_a_second_process_of_a_folder_learns_its_version_and_sends_nothing_twice(world):
    holder = world.start_trainer()
    world.run(0.1)
    standby = world.start_trainer()
    assert outcome_of(world, standby, publish(standby, 1)).version == 1
    assert world.piece_bytes < 1.5 * SIZE
    world.stop(holder)
    assert outcome_of(world, standby, publish(standby, 2)).version == 2


def test_a_revoked_trainer_cannot_submit_or_finish_and_is_told(world):
    trainer = world.start_trainer()
    entry = publish(trainer, 1)
    world.run(30, until=lambda: world.piece_bytes > SIZE / 2)
    revoke_device(world.fleet, "gpu")
    assert "is revoked" in outcome_of(world, trainer, entry).problem
    world.run(30)
    assert world.steps == [] and world.said("trainer_denied")
    with pytest.raises(EdgePulseError, match="is revoked"):
        load_trainer(world.folder, "default")
    enroll_trainer(world.fleet, "gpu", world.folder.with_name("anew"))  # the name, not the key
    world.run(30)
    assert world.steps == []


def test_a_revoked_trainer_is_told_nothing_untrue_of_its_releases(world):
    outcome_of(world, first := world.start_trainer(), publish(first, 1))
    world.stop(first)
    revoke_device(world.fleet, "gpu")
    trainer = world.start_trainer()
    world.run(5)
    assert "1 may be waiting" in world.said("submission_waiting")[0] and not trainer.give_up()
    publish(trainer, 2)
    assert "sends it" not in trainer.give_up()[0].message


def test_a_revocation_stops_a_release_that_has_arrived_whole(world):
    publish(world.start_trainer(), 1)
    run = world.server.run
    world.server.run = lambda job: (revoke_device(world.fleet, "gpu"), run(job))
    world.run(30)
    assert world.steps == [] and world.piece_bytes > SIZE


def test_the_fleets_record_limits_the_channels_whatever_the_trainer_claims(make_world):
    world = make_world(channels=["legs"])
    with pytest.raises(EdgePulseError, match=r"may not publish on channel 'default'.*legs"):
        world.start_trainer()
    path = world.folder / "trainer.key"
    replace_key_file(path, replace(read_key_file(TrainerKeyFile, path, ""), channels=()))
    trainer = world.start_trainer()
    assert "may not publish" in outcome_of(world, trainer, publish(trainer, 1)).problem
    assert world.steps == []


def test_a_devices_key_cannot_submit_and_a_trainers_is_no_device(world, tmp_path, monkeypatch):
    enroll_device(world.fleet, "arm", tmp_path / "arm")
    device, identity = load_device(tmp_path / "arm"), load_trainer(world.folder, "default")
    monkeypatch.setattr("edge_pulse.publishing.trainer_core.load_trainer", lambda *_: device)
    publish(world.start_trainer(), 1)
    world.run(30)
    assert world.steps == [] and "TrainerCertificate is not signed" in world.said("dropped")[0]
    wire = Wire(identity.fleet, "default", identity.signing_key, Random(0))
    world.start_server()
    world.deliver(Publish("from", wire.seal(Status(identity.certificate, b"", b"", b"", True))))
    world.stop(world.trainers[0])
    world.run(0.1)
    assert "the Certificate is not signed" in world.said("dropped")[-1]


def test_a_trainer_has_no_key_of_the_fleet_and_the_broker_reads_nothing(world):
    rotate_keys(world.fleet)
    trainer = world.start_trainer()
    outcome_of(world, trainer, publish(trainer, 1))
    assert world.steps == [1]
    saved = load_trainer(world.folder, "default").fleet
    assert saved.trust.epoch == 2 and saved.content_key != load_fleet(world.fleet).content_key
    assert not any(weights(1)["w"][5002:5034].tobytes() in m.payload for m in world.recorded)


@pytest.mark.parametrize(
    ("packed", "limit", "problem"),
    [
        ({"x/unknown": np.ones(3)}, 2**20, "unknown part"),
        (pack(weights(1), {}, {}), 10_000, "takes at most 10,000"),
        ({"w/zeros": np.zeros(10**5)}, 10_000, "10000"),
    ],
)
def test_a_refusal_names_its_cause_and_holds_up_no_later_release(world, packed, limit, problem):
    world.start_server(max_release_bytes=limit)
    trainer = world.start_trainer()
    delivery = outcome_of(world, trainer, trainer.add(packed))
    assert delivery.version == 0 and problem in delivery.problem
    small = trainer.add(pack({"step": np.array([7])}, {}, {}))
    assert outcome_of(world, trainer, small).version == 1 and world.steps == [7]


def test_a_full_disk_at_the_fleet_only_delays_a_release(world, monkeypatch):
    trainer = world.start_trainer()
    with monkeypatch.context() as patch:
        patch.setattr("edge_pulse.publishing.admission.has_ample_room", lambda *_: False)
        assert "lacks room" in outcome_of(world, trainer, publish(trainer, 1)).problem
    world.run(60)
    assert world.steps == [1] and "lacks room" in world.said("submission_waiting")[0]


def test_a_release_that_the_fleet_has_no_memory_for_holds_up_no_later_one(world, monkeypatch):
    patched = Releases.patched

    def only_small(self, base, transfer, max_bytes):
        if len(transfer) > SIZE:
            raise MemoryError
        return patched(self, base, transfer, max_bytes)

    monkeypatch.setattr(Releases, "patched", only_small)
    trainer = world.start_trainer()
    assert "memory" in outcome_of(world, trainer, publish(trainer, 1)).problem
    trainer.add(pack({"step": np.array([7])}, {}, {}))
    world.run(120)
    assert world.steps == [7]


def test_chunks_that_outlast_their_ticket_on_the_way_still_count(world):
    trainer, perform, queue = world.start_trainer(), world._perform, [0.0]

    def slowly(action):
        """A chunk takes 70 s, and all else waits behind it."""
        if isinstance(action, Publish) and "/from/" in action.topic:
            takes_s = 70 if claims_to_be(TrainerPiece, action.payload) else 0
            queue.append(max(queue[-1], world.now) + takes_s)
            world.flying.append((queue[-1], action))
        else:
            perform(action)

    world._perform = slowly
    trainer.add(pack({"step": np.array([7])}, {}, {}))
    world.run(1500, until=lambda: world.said("submission_released"))
    assert world.steps == [7]


def test_a_trainer_may_wait_for_each_of_many_releases(world):
    trainer = world.start_trainer()
    for step in range(1, MAX_WAITS + 3):
        entry = publish(trainer, step)
        question = trainer.begin_wait(world.now, entry.version, entry.digest, "stored")
        world.run(8, until=lambda question=question: question.is_over)
        assert question.is_over and trainer.end_wait(question).version == step


@pytest.fixture
def awaited(world, monkeypatch):
    """Starts a wait for a released submission, which the robots never end."""
    monkeypatch.setattr("edge_pulse.protocol.publisher.roll_call.RollCall.is_over", False)
    trainer = world.start_trainer()
    outcome_of(world, trainer, entry := publish(trainer, 1))
    return lambda: trainer.begin_wait(world.now, entry.version, entry.digest, "stored")


def test_a_wait_too_many_says_so_and_gets_the_place_of_one_that_was_given_up(world, awaited):
    (trainer,), first = world.trainers, [awaited() for _ in range(MAX_WAITS)]
    extra = awaited()
    world.run(10)
    assert "at most 4 waits" in trainer.end_wait(extra).problem
    assert trainer.end_wait(first[0]).problem is None
    later = awaited()
    world.run(10)
    assert trainer.end_wait(later).problem is None and len(world.server.waits) == MAX_WAITS


def test_a_wait_says_so_if_the_fleet_has_fallen_silent(world, awaited):
    question = awaited()
    world.run(5)
    world.loss = 1
    world.run(30)
    delivery = world.trainers[0].end_wait(question)
    assert delivery.version == 1 and "does not answer" in delivery.problem


def test_a_fleet_that_was_not_asked_is_not_called_silent(world):
    trainer = world.start_trainer()
    outcome_of(world, trainer, publish(trainer, 1))
    world.run(60)
    entry = publish(trainer, 2)
    question = trainer.begin_wait(world.now, entry.version, entry.digest, "released")
    assert trainer.end_wait(question).problem == "it is still on its way"
    with pytest.raises(EdgePulseError, match="its own Receipt"):
        trainer.begin_wait(world.now, entry.version, bytes(32), "released")


def test_a_trainer_that_cannot_encode_says_why(world, monkeypatch):
    def no_memory(*_):
        raise MemoryError

    trainer = world.start_trainer()
    monkeypatch.setattr(Releases, "route", no_memory)
    entry = publish(trainer, 1)
    for _ in range(3):
        assert "memory" in outcome_of(world, trainer, entry).problem
    monkeypatch.undo()
    assert outcome_of(world, trainer, entry).version == 1


def leaves_within(world, trainer, seconds, patience_s=600):
    """As `Publisher.close` does it."""
    trainer.begin_leaving(start := world.now, patience_s)

    def is_over():
        has_left = trainer.leave(world.now, True)
        return has_left or (world.now >= trainer.give_up_at and not trainer.is_patient)

    world.run(seconds + 1, until=is_over)
    return world.now < start + seconds


def test_closing_sends_what_an_earlier_process_left_but_waits_for_no_silent_fleet(world):
    publish(first := world.start_trainer(), 1)
    world.stop(first)
    world.loss = 1
    second = world.start_trainer()
    assert leaves_within(world, second, 11) and not second.give_up()
    world.stop(second)
    world.loss = 0.3
    assert leaves_within(world, world.start_trainer(), 300) and world.steps == [1]


def test_an_interrupted_trainer_does_not_linger_for_a_fleet_that_has_long_been_silent(world):
    world.loss = 1
    publish(trainer := world.start_trainer(), 1)
    assert not leaves_within(world, trainer, 20)
    assert leaves_within(world, trainer, 1, patience_s=0)
    assert "does not answer" in trainer.give_up()[0].message


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the fuzzers serialise SQLite databases")
@pytest.mark.parametrize(
    ("name", "events"),
    [
        ("intake", [["submission_released"], ["submission_refused"], []]),
        ("submitter", [["released"], ["submission_refused"], ["trust_changed"]]),
    ],
)
def test_the_fuzzers_seeds_get_past_the_signatures(name, events, tmp_path):
    target = TARGETS[name](tmp_path)
    results = map(target.run, target.seeds)
    assert [[a.event for a in each if isinstance(a, Notice)] for each in results] == events


def test_a_large_fleets_delivery_fits_a_message_and_hides_no_state():
    states = {f"robot-{n:058}": "running" for n in range(5000)} | {"last": "rejected"}
    delivery = Delivery(1, states, {"last": "it fell"}, None)
    outcome = _with_delivery(Outcome(b"", b"", b"", 3, 1), delivery, is_over=True)
    assert len(msgspec.msgpack.encode(outcome)) <= MAX_OUTCOME_BYTES
    assert ("rejected", "it fell", ("last",)) in outcome.devices


def test_busy_trainers_leave_the_encoder_time_for_a_robots_transfer(world, tmp_path):
    enroll_trainer(world.fleet, "other", tmp_path / "other")
    enroll_device(world.fleet, "arm", tmp_path / "arm")
    trainers = [world.start_trainer(), world.start_trainer(tmp_path / "other")]
    outcome_of(world, trainers[0], publish(trainers[0], 0))
    arm = load_device(tmp_path / "arm")
    status = Wire(arm.fleet, "default", arm.signing_key, Random(0)).seal(
        Status(arm.certificate, b"run", b"", b"", True, 1, arm.fleet.content_key_id)
    )
    run, world.server.run, kinds = world.server.run, lambda job: None, []
    for step in range(1, 9):
        job = world.server.job
        for trainer in trainers:
            publish(trainer, step)
        if step > 2:
            world.deliver(Publish("from", status))
        world.run(4)  # while the encoder's thread is busy with the job
        if job:
            kinds.append(type(job).__name__)
            run(job)
        world.run(0.1)
    assert len(set(kinds)) == 2 and kinds.count("Admission") > 2
