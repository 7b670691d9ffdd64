"""A pytest plugin: Chromium, and a fleet with a real broker and `serve` to look at in it."""

import io
import json
import os
import shutil
import time
from collections import Counter
from contextlib import ExitStack, redirect_stdout
from typing import NamedTuple
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from edge_pulse import Publisher, Subscriber
from edge_pulse.cli.main import main
from edge_pulse_sims.brokers import free_port
from support.commands import Command

PATIENCE_S = 60
REPORT_EVERY_S = 0.5
_PILLS = {"never": "Never seen", "duplicate": "Duplicate identity", "old_keys": "Old keys"}
_ROWS = """rows => Object.fromEntries(rows.map(row => [row.dataset.device, [
    [...row.querySelectorAll(".pill")].map(pill => pill.textContent).sort(),
    row.cells[2].firstChild.textContent]]))"""

expect.set_options(timeout=1000 * PATIENCE_S)


@pytest.fixture(scope="module")
def browser():
    """Not for the session, since Playwright keeps an event loop running in this thread."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        if os.environ.get("EDGE_PULSE_REQUIRE_TOOLS") == "1":
            pytest.fail("Chromium is required here, and is not on PATH")
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=path, args=[only_loopback])


@pytest.fixture
def page(browser):
    """Fails if a script fails, the policy blocks something, or a request goes elsewhere."""
    page, errors, requests = browser.new_page(), [], []
    page.set_default_timeout(1000 * PATIENCE_S)

    def note(line):
        if "Content Security" in line.text:
            errors.append(line.text)

    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", note)
    page.on("request", lambda request: requests.append(request.url))
    yield page
    origin = page.url.partition("#")[0]
    page.close()
    assert errors == []
    assert origin.startswith("http://127.0.0.1:")
    assert [url for url in requests if not url.startswith(origin)] == []


@pytest.fixture
def site(page, fleet, broker, tmp_path, enroll):
    with Site(page, fleet, broker.url, tmp_path, enroll) as site:
        yield site


class Views(NamedTuple):
    """Of one channel, besides the page."""

    json: dict
    text: str
    samples: list

    def device(self, name):
        return next(device for device in self.json["devices"] if device["name"] == name)

    def metric(self, name, **labels):
        """None if there is no such series."""
        named = (each for each in self.samples if each.name == f"edge_pulse_{name}")
        return next((each.value for each in named if labels.items() <= each.labels.items()), None)

    def line(self, start):
        return next(line for line in self.text.splitlines() if line.startswith(start))


class Site(ExitStack):
    def __init__(self, page, fleet, broker, folder, enroll):
        super().__init__()
        self.page, self.fleet, self.broker, self.folder = page, fleet, broker, folder
        self._enroll, self._listen, self._started = enroll, f"127.0.0.1:{free_port()}", 0
        self.url = f"http://{self._listen}/"

    def start(self, *arguments, **options):
        self._started += 1
        (folder := self.folder / f"process-{self._started}").mkdir()
        process = Command(arguments, folder, **options)
        self.callback(process.kill)
        return process

    def serve(self, *options):
        """Always at the same address, so that an open page finds it again."""
        options = options or [f"--broker={self.broker}"]
        process = self.start("serve", f"--fleet={self.fleet}", f"--listen={self._listen}", *options)
        process.wait(lambda: "stop with Ctrl-C" in process.stderr)
        if self.page.url == "about:blank":
            self.page.goto(self.url)
        return process

    def identity(self, name):
        return self.folder / name if (self.folder / name).exists() else self._enroll(name)

    def agent(self, name, *options, **child):
        where = f"--identity={self.identity(name)}", f"--broker={self.broker}"
        return self.start("agent", *where, f"--report-every={REPORT_EVERY_S}", *options, **child)

    def robot(self, name, channel="default"):
        robot = Subscriber(self.identity(name), self.broker, channel, report_every_s=REPORT_EVERY_S)
        return self.enter_context(robot)

    def publish(self, value, channel="default", **options):
        with Publisher(self.fleet, self.broker, channel) as publisher:
            return publisher.publish({"w": np.full(100, value, np.float32)}, **options)

    def command(self, *arguments):
        with redirect_stdout(io.StringIO()) as output:
            assert main([*arguments, f"--fleet={self.fleet}"]) == 0
        return output.getvalue()

    def agreed(self, *conditions, channel="default"):
        """Waits until the JSON meets the conditions, and the other three views say the same."""
        give_up_at = time.monotonic() + PATIENCE_S
        while True:
            try:
                status = json.loads(self.command("status", "--json", f"--channel={channel}"))
                assert all(holds(status) for holds in conditions), status
                views = Views(
                    status, self.command("status", f"--channel={channel}"), self._samples(channel)
                )
                _check_text(views)
                _check_metrics(views)
                self._check_page(status)
                return views
            except AssertionError:
                if time.monotonic() > give_up_at:
                    raise
                self.page.wait_for_timeout(150)

    def _samples(self, channel):
        with build_opener(ProxyHandler({})).open(f"{self.url}metrics", timeout=PATIENCE_S) as reply:
            families = text_string_to_metric_families(reply.read().decode())
        samples = (sample for family in families for sample in family.samples)
        return [sample for sample in samples if sample.labels["channel"] == channel]

    def _check_page(self, status):
        def text_of(selector):
            return " ".join(self.page.locator(selector).all_text_contents())

        wanted = {}
        for device in status["devices"]:
            states = {*device["problems"], device["presence"]} - {"online"}
            if device["is_behind"] and device["presence"] == "online" and "rejected" not in states:
                states.add("behind")
            pills = sorted(_PILLS.get(state, state.title()) for state in states or ["online"])
            idle = "nothing" if device["seen_at"] else "\N{EN DASH}"
            if device["presence"] != "elsewhere":
                wanted[device["name"]] = [pills, _named(device["running"]) or idle]
        assert self.page.locator("#robots tbody tr").evaluate_all(_ROWS) == wanted
        assert (text_of("#link") == "Live") == _is_connected(status)
        assert text_of(".release .figure").startswith(_named(status["release"]) or "")
        troubled = sum(each["troubled"] for each in status["channels"])
        assert text_of(".attention .figure")[:1] in (str(troubled) if troubled else "0?")
        assert _NEXT[status["next_release"]] in text_of("#rollout .next")
        if held := status["held_back"]:
            assert held["reason"] in text_of("#rollout")
        if status["rollouts"]:
            state = status["rollouts"][0]["state"].replace("_", " ").capitalize()
            assert text_of("#rollout .headline .pill") == state
        for moment in status["timeline"]:
            assert moment["text"] + moment["detail"] in text_of("#timeline")


_NEXT = {"everyone": "goes to everyone", "canaries": "goes to canaries", "nobody": "waits until"}


def _named(release):
    return release and f"v{release['origin']}"


def _is_connected(status):
    return bool(status["broker"]) and status["broker"]["state"] == "connected"


def _check_text(views):
    status = views.json
    assert (views.line("Serving") == "Serving  yes") == _is_connected(status)
    assert (_named(status["release"]) or "nothing") in views.line("Release")
    assert _NEXT[status["next_release"]] in views.line("Next")
    for device in status["devices"]:
        presence = f"on channel {device['channel']}" if device["channel"] else device["presence"]
        assert all(word in views.line(device["name"]) for word in (presence, *device["problems"]))


def _check_metrics(views):
    status, metric = views.json, views.metric
    assert bool(metric("broker_connected")) == _is_connected(status)
    link = status["broker"] or {}
    since = link["since"] if link.get("cause") else None
    assert metric("broker_unreachable_since_timestamp_seconds", cause=link.get("cause")) == since
    canaries = [name for r in status["rollouts"] if r["is_open"] for name in r["canaries"]]
    assert metric("rollout_canaries") == len(canaries)
    assert metric("release_version", role="channel") == (status["release"] or {}).get("origin")
    assert metric("held_back_version") == (status["held_back"] or {}).get("version")
    assert metric("next_release", to=status["next_release"]) == 1
    if ended := [each["state"] for each in status["rollouts"] if not each["is_open"]]:
        assert metric("last_rollout", state=ended[0]) == 1
    devices = status["devices"]
    for name, label, values in (
        ("devices", "presence", [each["presence"] for each in devices]),
        ("devices_with_problem", "problem", [p for each in devices for p in each["problems"]]),
    ):
        series = (each for each in views.samples if each.name == f"edge_pulse_{name}")
        assert {each.labels[label]: each.value for each in series if each.value} == Counter(values)
    for device in devices:
        origin = (device["running"] or {}).get("origin")
        assert metric("device_version", device=device["name"]) == origin
