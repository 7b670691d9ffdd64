"""A trainer with a folder of its own, as users run it: commands, Mosquitto and a breaking link."""

import json
import shutil
from random import Random

import numpy as np
import pytest

from edge_pulse import Broker, EdgePulseError, Publisher, Subscriber
from edge_pulse.cli.main import main
from edge_pulse.keys.enrolment import enroll_device, init_fleet
from edge_pulse.keys.folders import load_publisher
from edge_pulse.keys.rotation import rotate_keys
from edge_pulse.keys.trainers import load_trainer
from edge_pulse.protocol.messages import Transfer
from edge_pulse.protocol.submissions import Outcome, Proposal, Ruling, Submission, TrainerPiece
from edge_pulse.protocol.wire import Wire
from edge_pulse.trust.cipher import as_trainer_sees
from edge_pulse.trust.credentials import TrainerCertificate, open_statement, public_half, unpack
from edge_pulse_sims.brokers import LocalBroker
from edge_pulse_sims.link_profiles import LinkProfile
from edge_pulse_sims.links import FaultyLink
from edge_pulse_sims.processes import Child, python_code
from support.commands import Command
from support.events import events_in
from support.models import model
from support.paths import GOLDEN_FILES
from support.waiting import wait_until

# Its hook fails the run if it so much as opens a file of the fleet folder.
TRAINING = """
import os, sys, time, numpy as np, edge_pulse
folder, url, fleet = sys.argv[1:]
def guard(event, args):
    if event in ("open", "sqlite3.connect", "os.listdir") and str(args[0]).startswith(fleet):
        raise SystemExit(f"it opened {args[0]}")
sys.addaudithook(guard)
rng = np.random.default_rng(0)
weights = rng.standard_normal(40_000).astype("f4")
with edge_pulse.Publisher(folder, url) as publisher:
    for step in range(1, 31):
        weights[rng.integers(0, len(weights), 2000)] += 0.01
        publisher.publish({"w": weights}, metadata={"step": step})
        time.sleep(0.1)
    while not os.path.exists(folder + "/go"):
        time.sleep(0.05)
    weights += 1
    print(publisher.publish({"w": weights}, metadata={"step": 31}).digest, flush=True)
"""


@pytest.fixture
def cli(capsys):
    def run(*words, status=0):
        assert main([str(word) for word in words]) == status
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def trainer(fleet, tmp_path, cli):
    cli("enroll", fleet, "gpu é", "--trainer", "--out", tmp_path / "le gpu")
    return tmp_path / "le gpu"


@pytest.fixture
def checkpoint(tmp_path):
    np.savez(tmp_path / "w.npz", **model(100))
    return tmp_path / "w.npz"


def test_the_last_release_reaches_a_robot_through_cuts_and_a_killed_serve(mosquitto, tmp_path, cli):
    fleet, folder = tmp_path / "fleet", tmp_path / "gpu"
    init_fleet(fleet, encrypt=True)
    enroll_device(fleet, "arm", tmp_path / "arm")
    cli("enroll", fleet, "gpu", "--trainer", "--channels", "default", "--out", folder)
    serve = ["serve", "--fleet", fleet, "--broker", mosquitto.url, "--no-dashboard"]
    profile = LinkProfile("bad", 2e6, 2e6, delay_s=0.02)
    with (
        FaultyLink("127.0.0.1", mosquitto.port, profile, cut_every_bytes=(50_000, 90_000)) as link,
        Subscriber(tmp_path / "arm", mosquitto.url) as robot,
        Child([*python_code(TRAINING), folder, link.url, fleet], tmp_path / "log") as training,
    ):
        with Command(serve, tmp_path) as first:
            first.wait(lambda: "from trainer gpu" in first.stderr)
            before = link.bytes_up
            (folder / "go").touch()
            wait_until(lambda: link.bytes_up > before + 30_000, 60)
            first.kill()
        assert training.exit_code is None
        with Command(serve, tmp_path):
            assert training.process.wait(150) == 0
            wait_until(lambda: robot.current and robot.current.metadata["step"] == 31, 60)
        assert robot.current.digest in training.log.read_text()
    assert "trainer gpu" in cli("audit", "--fleet", fleet)


def test_publish_tells_the_fleets_version_and_each_robots_fate(
    fleet, broker, enroll, trainer, checkpoint, cli, caplog
):
    caplog.set_level("INFO", "edge_pulse")
    enroll("off")
    with Publisher(fleet, broker.url) as served, Subscriber(enroll("arm"), broker.url) as robot:
        served.wait(served.publish(model(100, seed=1)))
        options = "--fleet", trainer, "--broker", broker.url
        out = cli("publish", checkpoint, *options, "--require", "online")
        assert "published version 2 " in out and robot.current.version == 2
        assert "running it (1): arm\noffline (1): off" in out
        cli("rollout", "enable", "--fleet", fleet)
        np.savez(checkpoint, **model(100, seed=2))
        assert "published version" in cli("publish", checkpoint, *options, "--wait", 0)
        wait_until(lambda: "rollout of version 3: started" in caplog.text)


def test_publish_fails_if_the_fleet_never_gets_it_and_the_next_publisher_sends_it(
    fleet, broker, trainer, checkpoint, cli, monkeypatch, caplog
):
    monkeypatch.setattr("edge_pulse.publishing.base_core.LINGER_S", 0)
    options = "--fleet", trainer, "--broker", broker.url, "--wait", 1
    out = cli("publish", checkpoint, *options, status=1)
    assert "published version" not in out and "run edge-pulse serve" in out + caplog.text
    assert events_in(caplog, "unsent")
    with Publisher(fleet, broker.url) as served, Publisher(trainer, broker.url):
        wait_until(lambda: served.latest)


def test_watch_and_train_work_from_a_trainers_folder(fleet, broker, trainer, checkpoint, tmp_path):
    (job := tmp_path / "job").mkdir()
    shutil.copy(checkpoint, job / "model_5.npz")
    options = "--fleet", trainer, "--broker", broker.url
    with Publisher(fleet, broker.url) as served:
        with Command(["watch", job, "--settle", 0, *options], tmp_path) as watch:
            watch.wait(lambda: "released submission 1 as version 1" in watch.stderr)
        served.publish(model(100, seed=3))
        resume = ["train", "InvertedPendulum-v5", "--steps", 1, "--resume", *options]
        assert main([*map(str, resume)]) == 1 and served.latest.version == 2
        small = "--steps", 128, "--rollout-steps", 64, "--minibatch-size", 32, "--envs", 1
        with Command(
            ["train", "InvertedPendulum-v5", *small, *options, "--json"], tmp_path
        ) as train:
            done = train.wait_for("done")
        assert (served.latest.version, served.latest.digest) == (done["version"], done["digest"])


def test_what_needs_the_fleet_folder_says_so(trainer, no_broker, checkpoint, fleet, tmp_path, cli):
    options = "--fleet", trainer, "--broker", no_broker
    for words in (
        ["serve", "--no-dashboard", *options],
        ["status", "--fleet", trainer],
        ["rotate", trainer],
        ["agent", "--identity", trainer, "--broker", no_broker],
        ["train", "Hopper-v5", "--steps", 1, "--from-fleet", *options],
        ["publish", checkpoint, "--action-error", 0.01, *options],
    ):
        assert "trainer" in cli(*words, status=1).replace(str(tmp_path), "")
    assert "already enrolled" in cli("enroll", fleet, "gpu é", "--out", tmp_path / "x", status=1)
    assert "add --trainer" in cli("enroll", fleet, "x", "--out", "x", "--channels", "a", status=1)
    assert "gpu é" not in cli("status", "--fleet", fleet)


def test_a_trainers_folder_holds_no_other_keys(fleet, trainer, enroll, cli):
    assert "trainer's folder" in cli("init", trainer, status=1)
    assert "trainer's folder" in cli("enroll", fleet, "arm", "--out", trainer, status=1)
    assert "device's" in cli("enroll", fleet, "x", "--trainer", "--out", enroll("leg"), status=1)
    assert "trainer's folder" in cli("keygen", trainer, status=1)
    assert "edge-pulse init" not in cli("status", "--fleet", trainer, status=1)
    assert [path.name for path in trainer.iterdir()] == ["trainer.key"]


def test_a_folder_that_cannot_be_looked_into_gives_a_clear_error(tmp_path, no_broker):
    with pytest.raises(EdgePulseError):
        Publisher(tmp_path / ("x" * 300), no_broker)


def test_doctor_asks_the_fleet_and_submits_nothing(
    fleet, mosquitto, trainer, cli, monkeypatch, caplog
):
    doctor = "doctor", "--fleet", trainer, "--broker", mosquitto.url
    with monkeypatch.context() as patch:
        patch.setattr("edge_pulse.cli.doctor.trainer.ANSWER_S", 0.2)
        assert "FAIL fleet        the fleet does not answer" in cli(*doctor, status=1)
    rotate_keys(fleet)
    before = (trainer / "trainer.key").read_bytes()
    with Publisher(fleet, mosquitto.url) as served:
        out = cli(*doctor)
        assert "is trainer 'gpu é'" in out and "takes this trainer's releases" in out
        assert "takes our largest message" in out
        (record,) = (fleet / "trainers").iterdir()
        whole = record.read_bytes()
        record.write_text("{")
        assert "cannot read its record" in cli(*doctor, status=1)
        assert f"{record} is damaged" in cli(*doctor[:2], fleet, *doctor[3:], status=1)
        record.write_bytes(whole)
        cli("revoke", fleet, "gpu é")
        assert "FAIL fleet        this trainer is revoked" in cli(*doctor, status=1)
        assert served.latest is None and not events_in(caplog, "dropped")
    assert [path.read_bytes() for path in trainer.iterdir()] == [before]


def test_doctor_finds_a_broker_that_refuses_a_trainers_chunks(
    mosquitto_binary, fleet, trainer, cli
):
    with LocalBroker("mosquitto", "allow_anonymous true\nmax_packet_size 9000") as broker:
        doctor = "doctor", "--fleet", trainer, "--broker", broker.url
        with Publisher(fleet, broker.url):
            assert "FAIL packet size" in cli(*doctor, status=1)
            cli(*doctor, "--chunk-bytes", 8192)


def test_the_acl_keeps_a_trainer_to_its_own_topics(mosquitto_binary, fleet, tmp_path, cli):
    out, folder = tmp_path / "broker", tmp_path / "gpu"
    cli("enroll", fleet, "gpu", "--trainer", "--channels", "legs", "--out", folder)
    cli("mosquitto", fleet, "--out", out)
    prefix = f"ep/{load_publisher(fleet).fleet.id}/legs"
    rights = f"topic read {prefix}/to/gpu\ntopic write {prefix}/from/gpu\n"
    assert (out / "acl").read_text().endswith(f"user gpu\n{rights}")

    def login(user):
        password = (out / f"logins/{user}.password").read_text().strip()
        return Broker(broker.url, username=user, password=password)

    config = f"allow_anonymous false\npassword_file {out}/passwords\nacl_file {out}/acl"
    with (
        LocalBroker("mosquitto", config) as broker,
        Publisher(fleet, login("@cloud"), "legs"),
        Publisher(folder, login("gpu"), "legs") as publisher,
    ):
        assert publisher.version_of(publisher.publish(model(100)), 60) == 1
        password = out / "logins/gpu.password"
        doctor = "doctor", "--fleet", folder, "--broker", broker.url, "--password-file", password
        cli(*doctor, "--username", "gpu", "--channel", "legs")
        assert "may not publish" in cli(*doctor, "--username", "gpu", status=1)
        cloud = "--username", "@cloud", "--password-file", out / "logins/@cloud.password"
        assert "the trainer cannot" in cli(*doctor, *cloud, "--channel", "legs", status=1)
        assert "can publish no more" in cli("revoke", fleet, "gpu")
        with pytest.raises(EdgePulseError, match="is revoked"):
            publisher.version_of(publisher.publish(model(100, seed=1)), 60)
    assert "1 removed (gpu)" in cli("mosquitto", fleet, "--out", out)


def golden_messages(identity):
    transfer = Transfer(b"0123456789ab", b"", b"", 5, 64)
    proposal = Proposal(b"ticket", transfer, bytes(range(32)), 1)
    keys = 1, identity.fleet.content_key_id
    return (
        Submission(identity.certificate, b"asker", *keys, b"id", "stored", proposal),
        TrainerPiece(identity.certificate, transfer, 1, 0, b"hello"),
        Outcome(b"ticket", b"", b"", 3, 4, "", True, (("rejected", "fell", ("arm",)),)),
    )


def test_format_1_folders_and_messages_open(tmp_path, broker):
    folders = shutil.copytree(GOLDEN_FILES / "trainer-v1", tmp_path / "copy")
    identity, owner = (
        load_trainer(folders / "trainer", "default"),
        load_publisher(folders / "fleet"),
    )
    fleet = as_trainer_sees(owner.fleet, public_half(identity.signing_key))
    wire = Wire(fleet, "default", owner.signing_key, Random(0))
    stored = json.loads((folders / "messages.json").read_text())
    submission, piece, ruling = (bytes.fromhex(text) for text in stored.values())

    def certified(signed):
        return open_statement(TrainerCertificate, signed, fleet.id, fleet.root_keys)

    assert golden_messages(identity) == (
        wire.open_from_trainer(submission, certified)[1],
        wire.readable(wire.open_from_trainer(piece, certified)[1]),
        unpack(Outcome, wire.decrypted(wire.open_signed(Ruling, ruling).outcome)),
    )
    with (
        Publisher(folders / "fleet", broker.url),
        Publisher(folders / "trainer", broker.url) as publisher,
    ):
        assert publisher.version_of(publisher.publish(model(10)), 60) == 1
