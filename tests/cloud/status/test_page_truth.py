"""A real broker, `serve` and robots. `site.agreed` holds page, text, JSON and metrics together."""

import os
import re
import shutil
import signal
import subprocess
import sys
from datetime import datetime

import numpy as np
import pytest
from playwright.sync_api import expect
from safetensors.numpy import save_file

from edge_pulse import Broker, Publisher
from edge_pulse.catalogue.audit import operator
from edge_pulse.publishing.lease import lease_path
from edge_pulse_sims.brokers import LocalBroker
from support.paid_robot import publish_policy
from support.paths import ROOT
from support.snippets import Snippets
from support.waiting import wait_until

pytest_plugins = ["support.browser"]


def all_are(presence):
    return lambda status: {device["presence"] for device in status["devices"]} == {presence}


def all_run(version):
    return lambda status: all(
        (device["presence"], (device["running"] or {}).get("origin")) == ("online", version)
        for device in status["devices"]
    )


def rollout_is(version, state):
    return lambda status: (
        [(r["candidate"], r["state"]) for r in status["rollouts"][:1]] == [(version, state)]
    )


def held_back(version, state):
    wanted = {"version": version, "state": state}
    return lambda status: wanted.items() <= (status["held_back"] or {}).items()


def broker_has(**fields):
    return lambda status: fields.items() <= (status["broker"] or {}).items()


def shown_time(locator):
    written = locator.locator("time").get_attribute("datetime").replace("Z", "+00:00")
    return pytest.approx(datetime.fromisoformat(written).timestamp(), abs=0.002)


def test_a_stopped_broker_is_named_and_no_robot_is_blamed(site, page, broker):
    site.serve()
    site.publish(1)
    site.robot("left"), site.robot("right")
    site.agreed(all_run(1))
    expect(page.locator(".attention")).to_contain_text("No problems")

    broker.stop()
    views = site.agreed(broker_has(state="unreachable"), all_are("unknown"))
    since, alert = views.json["broker"]["since"], page.get_by_role("alert")
    expect(page.locator("#link")).to_have_text("Broker unreachable")
    expect(alert).to_contain_text("The broker is unreachable since")
    assert shown_time(alert) == since
    assert views.metric("broker_unreachable_since_timestamp_seconds", cause="network") == since
    assert f"unreachable since {datetime.fromtimestamp(int(since))}" in views.line("Serving")
    assert [device["problems"] for device in views.json["devices"]] == [[], []]
    expect(page.locator(".attention .note")).to_have_text("Cannot tell: broker unreachable")
    expect(page.locator(".online .figure")).to_have_text("? / 2")

    broker.start()
    site.agreed(all_run(1))
    expect(alert).to_be_hidden()


def test_a_refused_login_and_a_refused_certificate_are_named(
    site, page, mosquitto_binary, tmp_path
):
    secrets = tmp_path / "secrets"
    make = [sys.executable, ROOT / "cloud/make_secrets.py", "--out", secrets]
    subprocess.run(make, check=True, capture_output=True)
    config = f"""certfile {secrets}/broker/server.crt
keyfile {secrets}/broker/server.key
password_file {secrets}/broker/passwords
allow_anonymous false"""
    (wrong := tmp_path / "wrong.password").write_text("not the password")
    right, ca = secrets / "cloud/broker.password", secrets / "cloud/ca.crt"
    with LocalBroker("mosquitto", config) as broker:
        site.fleet, site.broker = secrets / "fleet", broker.url.replace("mqtt:", "mqtts:")
        login = f"--broker={site.broker}", "--username=@cloud"
        for cause, label, words, options in (
            ("login", "Login refused", "refused the login", [wrong, f"--ca-file={ca}"]),
            ("certificate", "Certificate refused", "a certificate was refused", [right]),
        ):
            serve = site.serve(*login, "--password-file", *options)
            views = site.agreed(broker_has(cause=cause))
            expect(page.locator("#link")).to_have_text(label)
            expect(page.get_by_role("alert")).to_contain_text(words)
            expect(page.get_by_role("alert")).to_contain_text(views.json["broker"]["problem"])
            assert views.json["broker"]["problem"] in views.line("Serving")
            assert views.metric("broker_unreachable_since_timestamp_seconds", cause=cause)
            assert "not the password" not in page.content() + views.text
            serve.stop()

        site.serve(*login, "--password-file", right, f"--ca-file={ca}")
        site.agreed(broker_has(state="connected"))
        expect(page.get_by_role("alert")).to_be_hidden()
        password = right.read_text().strip()
        site.broker = Broker(site.broker, username="@cloud", password=password, ca_file=ca)
        site.publish(1)
        site.agreed(lambda status: status["newest_version"] == 1)


def test_an_acl_that_lets_nothing_through_is_named_until_it_is_mended(
    site, page, mosquitto_binary, tmp_path, monkeypatch
):
    monkeypatch.setattr("edge_pulse.protocol.publisher.sender._ECHO_S", 0.2)
    monkeypatch.setattr("edge_pulse.protocol.publisher.sender.HEAD_EVERY_S", 0.5)
    (acl := tmp_path / "acl").write_text("topic write #\n")
    config = f"acl_file {acl}"
    with LocalBroker("mosquitto", config) as broker, Publisher(site.fleet, broker.url) as holder:
        site.broker = broker.url
        site.serve()
        holder.publish({"w": np.ones(100, np.float32)})
        views = site.agreed(broker_has(cause="access"))
        expect(page.locator("#link")).to_have_text("Access denied")
        assert "check its ACL" in views.line("Serving")

        acl.write_text("topic readwrite #\n")
        broker._child.process.send_signal(signal.SIGHUP)
        site.agreed(broker_has(state="connected"))


def test_a_suspended_holder_of_the_channel_is_named(site, page):
    holder = site.start(
        "serve", f"--fleet={site.fleet}", f"--broker={site.broker}", "--no-dashboard"
    )
    holder.wait(lambda: "stop with Ctrl-C" in holder.stderr)
    site.serve()
    site.publish(1)
    site.robot("robot-1")
    site.agreed(all_run(1))

    holder.process.send_signal(signal.SIGSTOP)
    os.waitpid(holder.process.pid, os.WUNTRACED)
    os.utime(lease_path(site.fleet, "default"), (10**9, 10**9))  # in place of waiting
    views = site.agreed(broker_has(state="stalled", since=10**9), all_are("unknown"))
    expect(page.locator("#link")).to_have_text("Stalled")
    expect(page.get_by_role("alert")).to_contain_text(f"process {holder.process.pid} holds")
    assert f"process {holder.process.pid} holds" in views.line("Serving")

    holder.process.send_signal(signal.SIGCONT)
    site.agreed(broker_has(state="connected"), all_run(1))


def test_a_robot_killed_while_serve_restarts_is_unknown_until_it_is_heard(site, page):
    agent, serve = site.agent("killed"), site.serve()
    site.publish(1)
    site.robot("spared")
    site.agreed(all_run(1))

    serve.stop()
    expect(page.get_by_role("alert")).to_contain_text("Lost the server")
    expect(page.locator("#robots .pill")).to_have_text(["Unknown", "Unknown"])
    expect(page.locator(".attention .note")).to_have_text("Cannot tell: not live")
    seen = page.locator("#robots td:last-child").first
    expect(seen).not_to_have_text(seen.inner_text())  # it goes on ageing
    agent.kill()
    site.serve()
    site.agreed(lambda s: [device["presence"] for device in s["devices"]] == ["unknown", "online"])
    expect(page.locator(".online .figure")).to_have_text("1 / 2")
    expect(page.locator(".attention .note")).to_have_text("Cannot tell: 1 not heard yet")

    site.robot("killed")
    site.agreed(all_run(1))
    expect(page.locator(".attention .note")).to_have_text("No problems")


@pytest.mark.parametrize(
    ("command", "headline", "words"),
    [
        (["rollback"], "Rolled back from v2 to v1", "rolled back from v2 to v1"),
        (["pin", "good"], "Pinned to v1", "pinned the channel to v1"),
    ],
)
def test_a_promotion_that_was_undone_says_who_when_and_why(site, page, command, headline, words):
    site.serve()
    site.publish(1, label="good")
    site.robot("robot-1")
    site.command("rollout", "enable")
    site.publish(2)
    site.agreed(rollout_is(2, "running"))
    site.command("rollout", "promote")
    site.agreed(rollout_is(2, "promoted"), all_run(2))

    site.command(*command, "--reason=it limps")
    views = site.agreed(rollout_is(2, "rolled_back"), all_run(1))
    card, change = page.locator("#rollout"), views.json["rollouts"][0]["undone_by"]
    told = f"{operator()} {words}: it limps"
    expect(card).to_contain_text(told)
    expect(card).not_to_contain_text("Promoted")
    assert shown_time(card) == change["at"]
    assert told in views.line("Rollout")
    expect(page.locator(".release .notice")).to_contain_text(headline)
    expect(page.locator("#timeline li").first).to_contain_text("it limps")


def test_a_plain_rollback_and_a_robots_pin_say_from_where_and_when(site, page):
    site.serve()
    for value in (1, 2, 3):
        site.publish(value, provenance={"file": f"model_{value}.pt", "step": 1000 * value})
    site.robot("robot-1")
    site.agreed(all_run(3))

    site.command("rollback", "--to=1", "--reason=it drifts")
    views = site.agreed(all_run(1))
    notice = page.locator(".release .notice")
    ago = r"(just now|\d+ \w+ ago)"
    expect(notice).to_have_text(re.compile(f"Rolled back from v3 to v1, {ago}, by .+: it drifts"))
    assert shown_time(notice) == views.json["release"]["change"]["at"]
    assert views.json["release"]["change"]["at"] > views.json["releases"][0]["at"]
    assert "rolled back from v3 to v1: it drifts" in views.line("Change")
    expect(page.locator("#robots tbody")).to_contain_text("model_1.pt")
    assert "(as " not in page.inner_text("main") + views.text

    site.command("pin", "2", "--device=robot-1", "--reason=to compare")
    views = site.agreed(all_run(2))
    page.locator("#robots .name").click()
    notice, device = page.locator("#side .notice"), views.device("robot-1")
    expect(notice).to_have_text(re.compile(f"Pinned to v2, {ago}, by .+: to compare"))
    assert shown_time(notice) == device["target"]["change"]["at"]
    assert "to compare" in views.line("robot-1")
    expect(page.locator("#side")).to_contain_text(f"sent as {device['running']['version']}")


def test_a_new_robot_that_rejects_its_first_release_runs_nothing(site, page):
    site.agent("robot-1", "--robot=support.paid_robot:PaidRobot", cwd=ROOT / "tests")
    site.serve()
    site.publish(1)  # which is no policy
    robot = site.robot("robot-2")
    robot.reject(wait_until(robot.take), "the wrong legs")

    views = site.agreed(lambda s: [d["problems"] for d in s["devices"]] == [["rejected"]] * 2)
    for name in ("robot-1", "robot-2"):
        assert views.device(name)["running"] is None
        assert "runs nothing" in views.line(name)
        page.locator("#robots").get_by_role("button", name=name).click()
        expect(page.locator("#side h3")).to_have_text(name)
        expect(page.locator("#side dd").first).to_have_text("nothing")
    expect(page.locator(".current .figure")).to_have_text("0 / 2")


def test_a_release_that_is_held_back_says_why_and_gets_no_episodes(site, page):
    site.serve()
    site.publish(1)
    robot = site.robot("robot-1")
    stable = wait_until(robot.take)
    for _ in range(5):
        robot.report_episode(stable, 100)
    site.command("rollout", "enable", "--soak=1h", "--min-devices=1")
    site.publish(2)
    robot.report_episode(wait_until(robot.take), 90)
    dots = page.locator("#chart title")
    expect(dots).to_have_count(2)

    third = site.publish(3).version
    views = site.agreed(held_back(third, "waiting"))
    told = f"v{third} is waiting: the rollout of v2 must end first"
    expect(page.locator("#rollout .notice")).to_have_text(told)
    assert told in views.line("Newest")
    assert views.metric("held_back_version", state="waiting") == third

    again = site.publish(2).version
    site.command("rollout", "abort")
    views = site.agreed(held_back(again, "withheld"), rollout_is(2, "aborted"))
    told = f"v{again} is withheld: its content was withdrawn as v2"
    expect(page.locator("#rollout .notice")).to_contain_text(told)
    assert told in views.line("Newest")
    assert views.json["releases"][0]["returns"] is None
    assert views.metric("release_episodes", role="newest") is None
    expect(dots).to_have_text([re.compile("^v1: 100 .* 5 episodes"), re.compile("^v2: 90 ")])

    # Once it serves, the same content shares the one dot, under both versions.
    site.command("rollout", "disable")
    both = f"v2 = v{site.publish(2).version}"
    expect(dots).to_have_text([re.compile("^v1: "), re.compile(f"^{both}: 90 .* 1 episode,")])


def test_the_rollout_card_says_who_gets_the_next_release(site, page):
    site.serve()
    site.publish(1)
    site.command("rollout", "enable")
    site.publish(2)
    site.agreed(rollout_is(2, "running"))
    site.command("rollout", "promote")
    site.agreed(lambda status: status["next_release"] == "canaries")
    expect(page.locator("#rollout")).to_contain_text("The next release goes to canaries first.")

    site.command("rollout", "disable")
    site.agreed(lambda status: status["next_release"] == "everyone")
    expect(page.locator("#rollout")).to_contain_text("The next release goes to everyone")
    expect(page.locator("#timeline li").first).to_contain_text("Disabled rollouts")
    newest = site.publish(3).version
    site.agreed(lambda status: status["release"]["origin"] == newest)


def test_two_robots_from_one_cloned_card_need_attention(site, page):
    site.serve()
    site.publish(1)
    with site.robot("robot-1"):
        site.agreed(all_run(1))
    shutil.copytree(site.identity("robot-1"), site.folder / "clone")
    site.robot("robot-1"), site.robot("clone")

    views = site.agreed(lambda status: "duplicate" in status["devices"][0]["problems"])
    assert "Duplicate identity: robot-1" in views.text
    assert views.metric("devices_with_problem", problem="duplicate") == 1
    expect(page.locator(".attention")).to_contain_text("1 duplicate identity")
    page.locator("#robots .name").click()
    expect(page.locator("#side")).to_contain_text("Two agents report under this name")
    expect(page.locator(".events")).to_contain_text("is run by two agents at once")


def test_one_serve_shows_every_channel_and_follows_a_robot_that_moves(site, page):
    agent = site.agent("owl", "--channel=night")
    site.serve()
    site.publish(1)
    site.robot("lark")
    source = {"file": "model_900.pt", "step": 9000, "run": "dark", "trainer": "ppo", "seed": 7}
    site.publish(2, "night", label="quiet", provenance=source)
    night = page.locator("#channels a", has_text="night")
    expect(night).to_contain_text("1 of 1 online")
    views = site.agreed(lambda s: [d["presence"] for d in s["devices"]] == ["online", "elsewhere"])
    expect(page.locator(".online .figure")).to_have_text("1 / 1")
    expect(page.locator("[data-filter='Not online']")).to_have_text("Not online0")

    page.locator("#search").fill("owl")
    page.locator("#robots tr", has_text="On night").click()
    facts = ["v1", "quiet", "model_900.pt", "9,000", "dark", "ppo", "seed=7"]
    expect(page.locator("#side dd:nth-of-type(-n+7)")).to_have_text(facts)
    assert "model_900.pt, step 9,000" in site.command("status", "--channel=night")

    page.goto(f"{site.url}#channel=default")
    agent.kill()
    views = site.agreed(lambda status: status["channels"][1]["troubled"] == 1)
    expect(page.locator(".attention .note")).to_have_text("night: 1 offline")
    expect(night).to_contain_text("1 needs attention")
    assert "night (1 in need of attention)" in views.text
    assert page.title() == "(1) default · edge-pulse"

    site.robot("owl")
    site.agreed(all_run(1))
    expect(page.locator(".attention .note")).to_have_text("No problems")
    night.click()
    site.agreed(all_are("elsewhere"), channel="night")


def test_a_rollout_is_followed_on_real_agents(site, page):
    names, work = ["ant", "bee", "cat"], site.folder / "work"
    work.touch()
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests")]))
    child = {"cwd": site.folder, "env": os.environ | {"PYTHONPATH": paths}}
    for name in names:
        site.agent(name, "--robot=support.paid_robot:PaidRobot", **child)
    site.serve()
    publisher = site.enter_context(Publisher(site.fleet, site.broker))
    publish_policy(publisher, 1.0)
    site.agreed(lambda s: all((d["returns"] or {}).get("episodes", 0) > 20 for d in s["devices"]))
    site.command("rollout", "enable", "--canary-share=0.3", "--min-devices=1", "--stages")

    work.unlink()  # so the rollout stands still while it is looked at
    publish_policy(publisher, 0.2, label="worse")
    views = site.agreed(lambda s: any(d["running"]["origin"] == 2 for d in s["devices"]))
    [canary] = views.json["rollouts"][0]["canaries"]
    assert views.metric("rollout_canaries") == 1
    assert canary in views.line("Rollout")
    expect(page.locator("#rollout .canaries")).to_have_text(f"Canaries: {canary}")
    expect(page.locator("#robots tr", has_text="canary")).to_contain_text(canary)
    expect(page.locator("#timeline li", has_text="Gave v2 (worse)")).to_contain_text(canary)

    work.touch()
    views = site.agreed(rollout_is(2, "rolled_back"), all_run(1))
    reason = views.json["rollouts"][0]["reason"]
    expect(page.locator("#timeline li", has_text="Withdrew v2 (worse)")).to_contain_text(reason)
    expect(page.locator("#chart .mark.bad")).to_contain_text("v2: 0.2")

    better = publish_policy(publisher, 1.5).version
    site.agreed(rollout_is(better, "promoted"), all_run(better))
    expect(page.locator("#chart .mark.good")).to_contain_text(f"v{better}: 1.5")


def test_the_empty_pages_commands_lead_to_a_first_release(site, page):
    channel = "--channel=it's night"
    site.serve(f"--broker={site.broker}", channel)
    save_file({"w": np.ones(100, np.float32)}, site.folder / "policy.safetensors")
    commands = page.locator("#start code")
    expect(commands).to_have_count(3)
    enroll, agent, publish = commands.all_inner_texts()
    assert site.broker in agent and site.broker in publish
    (site.folder / "steps.md").write_text(f"```sh\n{enroll}\n{agent}\n```\n")
    (site.folder / "last.md").write_text(f"```sh\n{publish}\n```\n")

    with Snippets(site.folder, site.broker) as shell:
        shell.run(site.folder / "steps.md", background={"edge-pulse agent": "."})
        expect(page.locator("#start .pill")).to_have_text(["✓", "✓", "3"])
        shell.run(site.folder / "last.md")
        expect(page.locator("#robots tbody")).to_contain_text("policy.safetensors")
        expect(page.locator("#start")).to_be_hidden()
