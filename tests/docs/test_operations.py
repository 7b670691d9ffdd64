"""The operator's guide, run against a Mosquitto that has the guide's passwords and ACL."""

import json
from contextlib import suppress

from edge_pulse import Broker, Publisher, Subscriber
from edge_pulse.cli.main import main
from edge_pulse.cli.options import password_in
from edge_pulse.keys.folders import enrolled_names
from edge_pulse_sims.brokers import LocalBroker
from support.models import model
from support.paths import ROOT
from support.snippets import Snippets
from support.waiting import wait_until

GUIDE = ROOT / "docs/guides/operations.md"


def test_the_operators_guide_works(mosquitto_binary, tmp_path, capsys):
    for day in ("monday", "tuesday"):
        (tmp_path / "exports" / day).mkdir(parents=True)
        (tmp_path / "exports" / day / "policy.txt").write_text(day)
    access = tmp_path / "broker"
    broker = LocalBroker(
        "mosquitto",
        f"allow_anonymous false\npassword_file {access}/passwords\nacl_file {access}/acl",
    )

    def read(command):
        capsys.readouterr()
        assert main([*command.split(), "--json", "--fleet", str(tmp_path / "fleet")]) == 0
        return json.loads(capsys.readouterr().out)

    def devices():
        return {device["name"]: device for device in read("status")["devices"]}

    def policy_of(robot):
        with suppress(FileNotFoundError):
            return (tmp_path / robot / "current/policy.txt").read_text()

    def robots_run(*days):
        return lambda: wait_until(lambda: (policy_of("robot-1"), policy_of("robot-2")) == days, 60)

    def login(user):
        password = password_in(access / f"logins/{user}.password")
        return Broker(broker.url, username=user, password=password)

    def both_have_reported():
        wait_until(lambda: all(device["held"] for device in devices().values()), 60)

    def both_have_the_new_keys():
        wait_until(lambda: {device["epoch"] for device in devices().values()} == {2}, 60)

    def robot_2_is_shut_out():
        assert enrolled_names(tmp_path / "fleet") == ["robot-1"]
        assert "robot-2" not in (access / "passwords").read_text() + (access / "acl").read_text()

    def the_log_tells_it_all():
        shown = page.outputs["edge-pulse audit"]
        for words in ("enroll", "publish", "rollout_promoted", "customer demo", "limps", "yearly"):
            assert words in shown
        last = read("audit --action revoke")["entries"][-1]
        assert last["target"] == "robot-2" and "stolen" in last["detail"]
        page.stop()

    def the_restored_fleet_reaches_robot_1_alone():
        assert read("group list")["groups"][0]["devices"] == ["robot-1"]
        with Publisher("fleet", login("@cloud")) as publisher:
            digest = publisher.publish(model()).digest
        with (
            Subscriber("robot-1", login("robot-1")) as kept,
            Subscriber("robot-2", login("robot-1")) as revoked,  # even with a good login
        ):
            wait_until(lambda: kept.current.digest == digest, 60)
            wait_until(lambda: revoked.stats.dropped)
            assert revoked.current.digest != digest

    with Snippets(tmp_path, broker.url) as page:
        try:
            page.run(
                GUIDE,
                skip={"sudo": "the test starts a Mosquitto of its own"},
                replace={
                    "edge-pulse serve": "edge-pulse serve --listen 127.0.0.1:0",
                    "edge-pulse agent": "edge-pulse agent --report-every 0.5",
                },
                background={"edge-pulse serve": "serving", "edge-pulse agent": "connected"},
                before={"EDGE_PULSE_BROKER": broker.start, "pulse status": both_have_reported},
                after={
                    "exports/monday": robots_run("monday", "monday"),
                    "exports/tuesday": robots_run("tuesday", "monday"),
                    "rollout promote": robots_run("tuesday", "tuesday"),
                    "pulse rollback": robots_run("monday", "tuesday"),
                    "pulse unpin": robots_run("monday", "monday"),
                    "pulse rotate": both_have_the_new_keys,
                    "pulse revoke": robot_2_is_shut_out,
                    "pulse audit": the_log_tells_it_all,
                    "tar xzf": the_restored_fleet_reaches_robot_1_alone,
                },
            )
        finally:
            page.stop()
            broker.stop()
    assert "robot-2" in page.outputs["edge-pulse status"]
