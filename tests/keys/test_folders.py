import json
import shutil
import stat

import pytest

from edge_pulse import EdgePulseError, Publisher, Subscriber
from edge_pulse.cli.main import main
from edge_pulse.keys.enrolment import init_fleet
from edge_pulse.keys.folders import load_device, load_fleet


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_keys_are_for_their_owner_alone(tmp_path):
    fleet, robot = tmp_path / "la flotte é", tmp_path / "my robot"
    assert main(["init", str(fleet), "--encrypt"]) == 0
    assert main(["enroll", str(fleet), "robot/#1 é", "--out", str(robot)]) == 0
    assert {stat.S_IMODE(path.stat().st_mode) for path in contents(tmp_path)} == {0o600}
    assert load_device(robot).name == "robot/#1 é"
    assert load_device(robot).fleet == load_fleet(fleet)


def test_a_device_gets_no_key_that_signs_releases(fleet, enroll):
    device = (enroll("r") / "device.key").read_text()
    assert json.loads((fleet / "root.key").read_text())["root_key"] not in device
    assert json.loads((fleet / "publisher.key").read_text())["signing_key"] not in device


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("init fleet", "never overwritten"),
        ("enroll fleet other --out r", "never overwritten"),
        ("enroll fleet r --out elsewhere", "already enrolled"),
        ("enroll nowhere r2 --out r2", "edge-pulse init"),
        ("enroll fleet \x1b[2J --out r2", "printable"),
        ("enroll fleet r2 --out r2 --root-key fleet/publisher.key", "damaged"),
    ],
)
def test_a_refused_command_changes_nothing(
    tmp_path, enroll, monkeypatch, capsys, command, complaint
):
    enroll("r")
    monkeypatch.chdir(tmp_path)
    before = contents(tmp_path)
    assert main(command.split()) == 1
    error = capsys.readouterr().err
    assert complaint in error
    assert "\x1b" not in error
    assert contents(tmp_path) == before


def test_the_root_key_may_be_kept_elsewhere(fleet, tmp_path, capsys, no_broker):
    shutil.move(fleet / "root.key", tmp_path / "vault.key")
    init_fleet(tmp_path / "other", encrypt=True)
    command = ["enroll", str(fleet), "r", "--out", str(tmp_path / "r")]
    assert main(command) == 1
    assert "--root-key" in capsys.readouterr().err
    assert main([*command, "--root-key", str(tmp_path / "other" / "root.key")]) == 1
    assert "another fleet" in capsys.readouterr().err
    assert main([*command, "--root-key", str(tmp_path / "vault.key")]) == 0
    assert main(["init", str(fleet)]) == 1
    assert not (fleet / "root.key").exists()
    Publisher(fleet, no_broker).close()


def test_a_key_file_saved_on_windows_still_opens(enroll):
    key = enroll("r") / "device.key"
    key.write_bytes(b"\xef\xbb\xbf" + key.read_bytes().replace(b"\n", b"\r\n"))
    assert load_device(key.parent).name == "r"


def test_wrong_folders_and_keys_are_explained(fleet, enroll, tmp_path, no_broker):
    robot = enroll("r")
    with pytest.raises(EdgePulseError, match="edge-pulse init"):
        Publisher(robot, no_broker)
    with pytest.raises(EdgePulseError, match="edge-pulse enroll"):
        Subscriber(fleet, no_broker)
    init_fleet(tmp_path / "other", encrypt=True)
    shutil.copy(tmp_path / "other" / "publisher.key", fleet)
    with pytest.raises(EdgePulseError, match="not this fleet's key"):
        Publisher(fleet, no_broker)
    key = robot / "device.key"
    key.write_text(key.read_text().replace('"format": 1', '"format": 2', 1))
    with pytest.raises(EdgePulseError, match="upgrade"):
        Subscriber(robot, no_broker)
    key.write_text(key.read_text()[:100])
    with pytest.raises(EdgePulseError, match="damaged"):
        Subscriber(robot, no_broker)
