import json
import statistics
import subprocess
import sys
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest

from edge_pulse import Publisher
from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.schema import CATALOGUE, REPORTS
from edge_pulse.cli.main import main
from edge_pulse.keys.rotation import revoke_device
from edge_pulse.protocol.reports import Rejection
from edge_pulse.publishing.lease import open_lease
from edge_pulse_cloud.status.view import FleetView
from support.paths import GOLDEN_FILES
from support.reporting import enroll_quickly, report, reports_of, tag, totals_of

GOLDEN = GOLDEN_FILES / "status-v1.json"


def devices_of(fleet):
    return {device.name: device for device in FleetView(fleet).status().devices}


def test_a_new_fleet_lists_its_devices_and_is_left_untouched(fleet, enroll, command):
    enroll("never heard")
    before = sorted(fleet.rglob("*"))
    status = command("status")
    assert "never heard  never seen" in status
    assert "nothing is published" in status
    assert "Serving  nobody" in status
    assert "Nothing is published" in command("history")
    assert sorted(fleet.rglob("*")) == before


def test_presence_follows_the_will_and_the_age_of_a_report(fleet, enroll, publish, served):
    expected = ["online", "offline", "stopped", "silent", "elsewhere", "never"]
    enroll_quickly(fleet, enroll, expected)
    [release] = publish(1)
    with reports_of(fleet) as reports:
        report(reports, "online", release)
        report(reports, "offline", release)
        reports.record_loss("offline")
        report(reports, "stopped", release, is_last=True)
    with reports_of(fleet, age_s=600) as reports:
        report(reports, "silent", release)
    with reports_of(fleet, "night") as reports:
        report(reports, "elsewhere", release)

    assert {devices_of(fleet)[name].presence for name in ("online", "silent")} == {"unknown"}
    served()
    devices = devices_of(fleet)
    assert [devices[name].presence for name in expected] == expected
    assert [name for name in expected if devices[name].problems] == ["offline", "silent"]


def test_pins_are_explained_and_reissued_versions_show_their_origin(
    fleet, enroll, publish, command
):
    enroll_quickly(fleet, enroll, ["a", "b", "c"])
    first, second = publish(1, 2)
    command("group", "add", "lab", "a", "b")
    command("pin", "1", "--group", "lab")
    command("pin", "2", "--device", "b")
    with reports_of(fleet) as reports:
        report(reports, "a", first, version=3)
        report(reports, "b", first, version=3)
        report(reports, "c", second)

    rows = {line[0]: line for line in command("status").splitlines() if line[1:2] == " "}
    assert "(as 3)" not in rows["a"] and devices_of(fleet)["a"].active.version == 3
    assert "v1 (pin of group lab)" in rows["a"]
    assert "v2 (device pin)" in rows["b"]
    assert "v2 (newest)" in rows["c"]
    assert [name for name, row in rows.items() if "behind" in row] == ["b"]
    assert [each["devices"] for each in json.loads(command("history", "--json"))["releases"]] == [
        1,
        2,
    ]
    command("rollback")
    assert "Release  v1 (" in command("status")


def test_returns_are_pooled_without_mixed_episodes_or_revoked_devices(fleet, enroll, publish):
    for name in ("a", "b", "stolen"):
        enroll(name)
    first, second = publish(1, 2)
    with reports_of(fleet) as reports:
        report(
            reports,
            "a",
            first,
            episode_totals=(totals_of(first, [1, 2, 6], falls=1),),
            bytes_received=5,
        )
        mixed = totals_of(first, [500], 1, is_mixed=True), totals_of(second, [7], 2, is_mixed=True)
        report(
            reports,
            "a",
            first,
            run=1,
            episode_totals=(totals_of(first, [9]), *mixed),
            bytes_received=7,
        )
        report(reports, "b", second, episode_totals=(totals_of(first, [20, 30], falls=2),))
        report(
            reports, "stolen", first, episode_totals=(totals_of(first, [1e9]),), bytes_received=1000
        )
    revoke_device(fleet, "stolen")

    status = FleetView(fleet).status()
    newer, older = (release.returns for release in status.releases)
    pooled = [1, 2, 6, 9, 20, 30]
    assert (older.episodes, older.falls, older.is_mixed) == (6, 3, False)
    assert older.mean == pytest.approx(statistics.mean(pooled))
    assert older.deviation == pytest.approx(statistics.stdev(pooled))
    assert (newer.mean, newer.deviation, newer.is_mixed) == (7, None, True)
    assert [(d.name, d.returns.origin, d.returns.mean, d.problems) for d in status.devices] == [
        ("a", 1, 4.5, ["old_keys"]),
        ("b", 1, 25, ["old_keys"]),
    ]
    assert status.totals.bytes_received == 12
    assert {event.device for event in status.events} == {"a", "b"}


def test_a_reason_cannot_drive_the_terminal(fleet, enroll, publish, command):
    enroll("a")
    first, second = publish(1, 2)
    reason = "\x1b[2J\x9b\nforged\u202e"
    with reports_of(fleet) as reports:
        report(reports, "a", first, rejection=Rejection(2, tag(second), reason), is_stale=True)

    text, line = command("status"), command("status", "--json")
    assert r"\x1b[2J\x9b\nforged\u202e" in text
    assert "rejected, stale, behind" in text
    assert (text.replace("\n", "") + line.strip()).isprintable()
    assert json.loads(line)["devices"][0]["rejection"]["reason"] == reason


def test_other_channels_are_shown_or_named(publish, command):
    publish(1, channel="night")
    publish(2, channel="yard")
    assert "Channel  night" in command("status")
    assert "--channel: yard" in command("history")
    assert "--channel: night (not served), yard (not served)" in command("status", "--channel=typo")


def test_history_outlasts_the_releases_that_are_kept(publish, command, monkeypatch):
    monkeypatch.setenv("EDGE_PULSE_OPERATOR", "ann")
    receipts = publish(*range(6), history=1)
    history = json.loads(command("history", "--json", "--limit=5"))
    releases = history["releases"]
    assert (history["total"], [each["version"] for each in releases]) == (6, [6, 5, 4, 3, 2])
    assert (releases[0]["who"], releases[0]["patch_bytes"]) == ("ann", receipts[-1].patch_bytes)
    assert (releases[0]["is_kept"], releases[-1]["is_kept"]) == (True, False)
    assert "6 of 6 releases" in command("history")


def test_it_reads_while_another_writes(fleet, publish, command):
    publish(1)
    with closing(Database.open(fleet)) as database, database.writing():
        database.run("DELETE FROM releases")
        assert "Release  v1 (newest)" in command("status")


def test_a_wrong_or_damaged_folder_is_explained(fleet, tmp_path, capsys):
    assert main(["status", f"--fleet={tmp_path / 'nowhere'}"]) == 1
    assert "edge-pulse init" in capsys.readouterr().err
    (fleet / "reports.sqlite").write_bytes(b"not a database" * 100)
    assert main(["history", f"--fleet={fleet}"]) == 1
    assert "reports.sqlite" in capsys.readouterr().err


def test_watch_follows_the_fleet_until_a_signal(fleet, enroll):
    watch = [sys.executable, "-m", "edge_pulse", "status", f"--fleet={fleet}", "--watch", "--json"]
    with subprocess.Popen(watch, stdout=subprocess.PIPE) as process:
        try:
            assert json.loads(process.stdout.readline())["devices"] == []
            enroll("a")
            assert any(json.loads(line)["devices"] for line in process.stdout)
        finally:
            process.terminate()
    assert process.returncode == 0


def has_fields(found, golden):
    if isinstance(golden, dict):
        return all(key in found and has_fields(found[key], golden[key]) for key in golden)
    if isinstance(golden, list) and golden:
        return has_fields(found[0], golden[0])
    return golden is None or type(found) is type(golden)


def test_the_json_keeps_every_field_of_format_1(fleet, enroll, publish, command):
    enroll("a")
    first, second = publish(1, 2)
    rejection, tallies = Rejection(2, tag(second), "why"), (totals_of(first, [1, 2]),)
    with reports_of(fleet) as reports:
        report(reports, "a", first, rejection=rejection, episode_totals=tallies)
    found = {name: json.loads(command(name, "--json")) for name in ("status", "history")}
    assert found["status"]["format"] == found["history"]["format"] == 1
    assert has_fields(found, json.loads(GOLDEN.read_text()))


def test_the_tables_of_provenance_runs_and_links_are_still_read(
    fleet, enroll, publish, command, monkeypatch
):
    golden = json.loads((GOLDEN_FILES / "status-v1-fleet.json").read_text())
    enroll("a")
    first, _ = publish(1, 2)
    with reports_of(fleet) as reports:
        report(reports, "a", first)
    command("rollback", "--reason", "it limps")
    for schema in (CATALOGUE, REPORTS):
        with closing(Database.open(fleet, schema)) as database:
            for statement in golden[schema.file]:
                database.run(statement)
    with closing(open_lease(fleet, "default")) as lease:
        assert lease.acquire("1 mqtt://broker")
        monkeypatch.setattr("edge_pulse_cloud.status.devices.STALLED_AFTER_S", 10**6)
        status = json.loads(command("status", "--json"))
    assert has_fields(status, golden["status"])
    assert status["broker"] == golden["status"]["broker"]
    assert status["releases"][1]["provenance"] == golden["status"]["channels"][0]["provenance"]
    assert status["devices"][0]["problems"] == ["duplicate"]


def test_serving_is_not_a_plain_yes_while_the_broker_is_unknown(
    fleet, served, command, monkeypatch
):
    with closing(open_lease(fleet, "old")) as lease:
        assert lease.acquire("1 mqtt://broker")  # as by release 0.1.0
        assert "has not said whether" in command("status", "--channel=old")
    served()
    assert "Serving  yes\n" in command("status")
    monkeypatch.setattr("edge_pulse.catalogue.room.LEAST_ROOM_BYTES", 2**80)
    assert "has not said whether" in command("status")


def test_rollout_status_says_who_gets_the_next_release(publish, command):
    publish(1)
    for verb, whom in (("enable", "canaries"), ("disable", "everyone")):
        command("rollout", verb)
        assert f"The next release goes to {whom}" in command("rollout", "status")
        assert json.loads(command("rollout", "status", "--json"))["next_release"] == whom


def test_software_is_shown_with_the_remedy_for_a_release_that_it_cannot_read(
    fleet, enroll, publish, no_broker, command
):
    enroll("old")
    [first] = publish(1)
    with reports_of(fleet) as reports:
        report(reports, "old", first)
    assert "upgrade" not in command("status")
    with Publisher(fleet, no_broker) as publisher:
        publisher.publish({"w": np.ones(4, ml_dtypes.float8_e5m2)})
    text, [device] = command("status"), json.loads(command("status", "--json"))["devices"]
    assert " 0.1.0 " in text and "Needs upgrade: old" in text and "upgrade it, or pin it" in text
    assert (device["software"], device["problems"]) == ("0.1.0", ["needs_upgrade"])

    with closing(Database.open(fleet, REPORTS)) as database:  # as a publisher of 0.1.0 would
        database.run("UPDATE devices SET instance = x'01'")
    assert devices_of(fleet)["old"].software is None
