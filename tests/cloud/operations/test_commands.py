"""What the operator's commands store, print and refuse."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from edge_pulse.catalogue.channel import Channel
from edge_pulse.catalogue.rollouts import Settings
from edge_pulse.errors import StoreError
from edge_pulse.keys.rotation import revoke_device
from edge_pulse_cloud.operations.folder import opened_channel
from support.paths import GOLDEN_FILES


@pytest.fixture(autouse=True)
def robots(enroll, monkeypatch):
    monkeypatch.setenv("EDGE_PULSE_OPERATOR", "ada")
    for name in "abc":
        enroll(f"robot-{name}")


def assign(fleet, kind, name, version):
    with opened_channel(fleet, "default") as channel:
        channel.change(lambda: channel.assign(kind, [name], channel.content(version)))


def origins(fleet):
    """The published versions that the sender would give robots a, b and c."""
    with opened_channel(fleet, "default") as channel:
        wanted = [channel.plan().of(f"robot-{name}") for name in "abc"]
        return [channel.versions.content_with(one.digest).origin for one in wanted]


def dump(fleet):
    with closing(sqlite3.connect(fleet / "catalogue.sqlite")) as sql:
        return [*sql.iterdump()], sorted(fleet.rglob("*"))


def log(command, filters=""):
    return json.loads(command(f"audit --json {filters}"))["entries"]


@pytest.fixture
def mid_rollout(fleet, store):
    """Version 1 was stable, 2 was passed over, 3 is stable, and robot-a tries 4."""
    store(1, 2, 3, 4)
    with opened_channel(fleet, "default") as channel:
        channel.rollouts.stage(Settings())
    assign(fleet, "stable", "", 1)
    assign(fleet, "stable", "", 3)
    assign(fleet, "canary", "robot-a", 4)


def test_stronger_pins_win_and_are_named(fleet, store, command):
    store(1, 2, 3, 4)
    command("group add lab robot-a robot-b")
    command("pin 1 --device robot-a")
    assert "Another pin decides for robot-a (pinned by name)" in command("pin v2 --group lab")
    said = command("pin 3")
    assert origins(fleet) == [1, 2, 3]
    assert [" ".join(line.split()) for line in said.splitlines() if line.startswith("  ")] == [
        "version 1 robot-a pinned by name",
        "version 2 robot-b the pin of group 'lab'",
        "version 3 every other device the channel's pin",
    ]
    assert "robot-a (the pin of group 'lab')" in command("unpin --device robot-a")
    assert "no pin on robot-c" in command("unpin --device robot-c")
    command("unpin --group lab")
    assert origins(fleet) == [3, 3, 3]
    assert "the newest release" in command("unpin")
    assert origins(fleet) == [4, 4, 4]


def test_a_pin_without_a_version_keeps_each_where_it_is(fleet, store, command, mid_rollout):
    command("group add lab robot-a robot-b")
    assert "on versions 3, 4; give VERSION" in command("pin --group lab", exit_code=1)
    command("pin --device robot-a --device robot-b")
    command("rollback --to 1")
    assert origins(fleet) == [4, 3, 1]


def test_a_rollback_lasts_until_the_next_publish_and_is_not_undone_by_the_next(
    fleet, store, command
):
    store(1, 2, 3)
    assert "until the next publish; to hold it, run: edge-pulse pin 2" in command("rollback")
    assert origins(fleet) == [2, 2, 2]
    store(4)
    assert origins(fleet) == [5, 5, 5]
    assert "from version 5 to 2" in command("rollback")
    command("rollback")
    assert origins(fleet) == [1, 1, 1]
    assert "keeps no release before version 1" in command("rollback", exit_code=1)
    assert "Nothing changed" in command("rollback --to 1")
    command("rollback --to 3")  # it was good after all
    store(5)
    command("rollback --device robot-a")
    assert origins(fleet)[0] == 3


def test_a_rollback_moves_the_channels_pin(fleet, store, command):
    store(1, 2, 3)
    command("pin")
    assert "its pin moved" in command("rollback")
    store(4)
    assert origins(fleet) == [2, 2, 2]


def test_a_rollback_in_mid_rollout_returns_only_the_canaries(fleet, command, mid_rollout):
    assert "version 4, and took it from its canaries: robot-a" in command("rollback")
    assert origins(fleet) == [3, 3, 3]
    assert "next publish" not in command("rollback")
    assert origins(fleet) == [1, 1, 1]


def test_devices_and_groups_roll_back_to_what_each_ran_before(fleet, command, mid_rollout):
    command("rollback --device robot-a robot-b")
    assert origins(fleet) == [3, 1, 3]
    command("group add lab robot-c")
    command("rollback --group lab")
    assert origins(fleet) == [3, 1, 1]


def test_a_groups_pin_is_listed_and_goes_with_the_group(fleet, store, command):
    store(1, 2)
    command("group add 'première ligne' robot-a robot-b")
    command("pin 1 --group 'première ligne'")
    assert json.loads(command("group list --json")) == json.loads(
        (GOLDEN_FILES / "groups-v1.json").read_text()
    )
    assert "1 on default  robot-a, robot-b" in command("group list")
    command("group remove 'première ligne' robot-a")
    revoke_device(fleet, "robot-b")
    assert "1 on default  -" in command("group list")
    assert "so are its pins" in command("group remove 'première ligne'")
    command("group add 'première ligne' robot-a")
    assert origins(fleet) == [2, 2, 2]


def test_mistakes_get_a_suggestion_and_change_nothing(fleet, store, command):
    store(1, 2)
    command("group add lab robot-a")
    before = dump(fleet)
    for line, remedy in {
        "pin --channel defualt": "did you mean 'default'?",
        "rollback --channel x": "choose from default",
        "unpin --channel ../../x": "has no releases",
        "audit --channel Default": "did you mean 'default'?",
        "audit --action pinn": "did you mean 'pin'?",
        "pin 1 --device robot-a Robot-B": "did you mean 'robot-b'?",
        "pin --device robot-a 1": "put VERSION before --device",
        "pin --device ''": "cannot name a device",
        "rollback --group ''": "cannot name a group",
        "rollback --group labs": "did you mean 'lab'?",
        "pin robot-a": "name devices with --device",
        "pin 9": "nearest that it keeps: 1, 2",
        "group add lab robot-b robot-cc": "did you mean 'robot-c'?",
        "group remove lab robot-a zed": "choose from robot-a",
    }.items():
        assert remedy in command(line, exit_code=1), line
    for line in ("pin 0", f"pin {2**63}", "pin --group lab --group x"):
        assert "error:" in command(line, exit_code=2)
    assert dump(fleet) == before


def test_a_fleet_without_releases_is_left_as_it_is(fleet, command):
    for file in fleet.glob("catalogue.sqlite*"):
        file.unlink()
    before = sorted(fleet.rglob("*"))
    assert "publish to it first" in command("pin", exit_code=1)
    assert "no group" in command("group remove lab", exit_code=1)
    assert "no groups" in command("group list")
    assert "no such entries" in command("audit")
    assert sorted(fleet.rglob("*")) == before
    shutil.rmtree(fleet)
    assert "edge-pulse init" in command("group add lab robot-a", exit_code=1)
    assert not fleet.exists()


def test_targets_are_not_inherited(fleet, store, command, monkeypatch, tmp_path):
    store(1, 2, 3)
    config = tmp_path / "options.toml"
    for text in ('group = "lab"', '[rollback]\ndevice = "robot-a"', "to = 1"):
        config.write_text(text)
        assert "only from the command line" in command(f"rollback --config {config}", exit_code=1)
    monkeypatch.setenv("EDGE_PULSE_DEVICE", "robot-a")
    assert "unset EDGE_PULSE_DEVICE" in command("pin 1", exit_code=1)
    assert origins(fleet) == [3, 3, 3]
    command("pin 1 --device robot-b")
    monkeypatch.setenv("EDGE_PULSE_DEVICE", "cuda:0")  # train's
    command("rollback")
    assert origins(fleet) == [2, 1, 2]


def test_a_change_that_cannot_be_audited_is_not_made(fleet, store, command, monkeypatch):
    def fail(*_):
        raise StoreError("the disk is full")

    store(1, 2)
    before = dump(fleet)
    monkeypatch.setattr(Channel, "audit", fail)
    assert command("rollback", exit_code=1) == "edge-pulse: the disk is full\n"
    assert dump(fleet) == before


def test_the_audit_log_merges_folds_and_filters(store, command):
    store(*range(60))
    command("group add lab robot-a")
    command("pin 7 --group lab --reason 'demo\x1b[2J day'")
    command("rollback --device robot-b --reason limps")
    store(1, channel="night", who="grace")
    command("unpin --group lab")

    golden = json.loads((GOLDEN_FILES / "audit-v1.json").read_text())
    found = json.loads(command("audit --json --limit 6"))
    assert [entry.pop("provenance") for entry in found["entries"]] == [None] * 6
    assert found | {"entries": [entry | {"at": 0} for entry in found["entries"]]} == golden
    shown = command("audit --without enroll")
    assert len(shown.splitlines()) == 7 and "60 releases, from version 1" in shown
    assert "\x1b" not in shown
    assert len(command("audit --action publish --limit 100").splitlines()) == 62
    assert [e["action"] for e in log(command, "--device robot-b --without enroll")] == ["rollback"]
    assert [e["channel"] for e in log(command, "--channel night --without enroll")] == [
        None,
        "night",
    ]
    assert [e["action"] for e in log(command, "--action group")] == ["group_add"]
    assert [e["who"] for e in log(command, "--who GRACE")] == ["grace"]


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE audit SET detail = 'reworded'",
        "DELETE FROM audit",
        "DROP TABLE rollbacks",  # as release 0.1.0 leaves a folder
        "DELETE FROM rollbacks WHERE from_version = 5",  # as it does while it shares one
    ],
)
def test_a_rollback_skips_what_was_rolled_back_from(fleet, store, command, statement):
    store(1, 2)
    command("rollback --reason 'from version 1'")
    store(3, 4)
    command("rollback")
    with closing(sqlite3.connect(fleet / "catalogue.sqlite")) as sql, sql:
        sql.execute(statement)
    store(5)
    for origin in (4, 1):  # each rollback took a version number too
        command("rollback")
        assert origins(fleet) == [origin] * 3
