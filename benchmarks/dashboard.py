"""Times the dashboard of one `serve` with 1,000 robots on five channels, in a real browser.

It prints how soon a robot's report is on the page, and whether an open page slows delivery. It
needs Mosquitto and Chromium.
"""

import argparse
import logging
import re
import resource
import shutil
import time
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import psutil
from playwright.sync_api import Browser, sync_playwright

from benchmarks import rig
from benchmarks.load.devices import Swarm
from benchmarks.load.fleet import Remote
from edge_pulse import Publisher, Receipt, Release, Subscriber
from edge_pulse.catalogue.report_writer import MAX_TOTALS_PER_DEVICE, ReportWriter
from edge_pulse.protocol.reports import EpisodeTotals, Report, ReportBody, tag_of
from edge_pulse_cloud.status.view import FleetView
from edge_pulse_sims.bench import tables
from edge_pulse_sims.brokers import LocalBroker
from edge_pulse_sims.processes import EDGE_PULSE, Child
from edge_pulse_sims.sites import new_site

CHANNELS = ["default", "arms", "legs", "wheels", "wings"]
MOST_LAG_S = 2.0
# It notes when each of the probe's reasons is first in the page's text.
_WATCH = """() => {
  window.seen = {};
  new MutationObserver(() => {
    for (const [, version] of document.body.textContent.matchAll(/probe refuses (\\d+)!/g))
      seen[version] ??= Date.now() / 1000;
  }).observe(document.body, { subtree: true, childList: true, characterData: true });
}"""


class Run:
    def __init__(self, devices: int, history: int, stack: ExitStack) -> None:
        site = stack.enter_context(new_site(devices, "robot-{:04d}", encrypt=True))
        broker = stack.enter_context(LocalBroker("mosquitto"))
        self._fleet, self._probe, self._rng = site.fleet, site.devices[0], np.random.default_rng(0)
        self._weights = self._rng.standard_normal(10_000).astype(np.float32)
        self.published_at: dict[tuple[str, int], float] = {}
        self.refused_at: dict[int, float] = {}
        groups = {name: site.devices[i :: len(CHANNELS)] for i, name in enumerate(CHANNELS)}
        self._publishers = {}
        for channel, folders in groups.items():
            self._publishers[channel] = publisher = Publisher(site.fleet, broker.url, channel)
            self._store_past(channel, folders, [self._publish(channel) for _ in range(history)])
            publisher.close(timeout=0)
        words = "serve", "--fleet", site.fleet, "--broker", broker.url, "--listen", "127.0.0.1:0"
        serve = stack.enter_context(Child([*EDGE_PULSE, *words], site.fleet.parent / "serve.log"))
        serve.wait(lambda: serve.log.read_text().count(" too") == len(CHANNELS) - 1)
        self.serve = psutil.Process(serve.process.pid)
        self._url = re.search(r"dashboard at (\S+)", serve.log.read_text())[1]
        self.swarms = {}
        for channel, folders in groups.items():
            self._publishers[channel] = Publisher(site.fleet, broker.url, channel)
            stack.callback(self._publishers[channel].close, timeout=0)
            folders = [folder for folder in folders if folder != self._probe]
            swarm = stack.enter_context(Remote(Swarm, folders, broker.url, False, channel))
            swarm.call("boot")
            self.swarms[channel] = swarm
        stack.enter_context(Subscriber(self._probe, broker.url, prepare=self._refuse))
        rig.wait_for(lambda: self.online == devices, "every robot", poll_s=2, timeout_s=300)

    @property
    def online(self) -> int:
        return sum(channel.online for channel in FleetView(self._fleet).status().channels)

    def stream(self, rounds: int, period_s: float) -> list[tuple[str, int]]:
        """A release on each channel in turn."""
        releases, started_at = [], time.monotonic()
        for index, channel in enumerate(CHANNELS * rounds, start=1):
            releases.append((channel, self._publish(channel).version))
            time.sleep(max(started_at + index * period_s - time.monotonic(), 0))
        return releases

    def watched_stream(self, browser: Browser, *shape: float) -> tuple[list, list[float]]:
        """Also returns how long each of the probe's rejections took to reach the page."""
        with closing(browser.new_page()) as page:
            page.goto(f"{self._url}#{urlencode({'robot': self._probe.name})}")
            page.get_by_text("probe refuses").first.wait_for()
            page.evaluate(_WATCH)
            releases = self.stream(*shape)
            own = [version for channel, version in releases if channel == CHANNELS[0]]
            rig.wait_for(lambda: page.evaluate(f"seen[{own[-1]}]"), "the last report")
            seen = page.evaluate("seen")
        return releases, [seen.get(str(v), np.inf) - self.refused_at[v] for v in own]

    def _refuse(self, release: Release) -> None:
        self.refused_at[release.version] = time.time()
        raise ValueError(f"probe refuses {release.version}!")

    def _publish(self, channel: str) -> Receipt:
        self._weights[self._rng.integers(0, len(self._weights), 200)] += 0.01
        started_at = time.monotonic()
        receipt = self._publishers[channel].publish({"w": self._weights})
        self.published_at[channel, receipt.version] = started_at
        return receipt

    def _store_past(self, channel: str, folders: list[Path], receipts: list[Receipt]) -> None:
        """Episodes on each earlier release, since reading those is most of a view's cost."""
        totals = tuple(
            EpisodeTotals(serial, tag_of(bytes.fromhex(receipt.digest)), False, 3, 1.0, 0.1, 0)
            for serial, receipt in enumerate(receipts)
        )
        with closing(ReportWriter(self._fleet, channel, time.time)) as reports:
            for folder in folders:
                last = Report(b"", b"earlier", 0, 1, 1, 1, False, True, b"")
                reports.record(folder.name, last, ReportBody(episode_totals=totals))
                reports.save()


def delays_s(run: Run, releases: list[tuple[str, int]]) -> np.ndarray:
    """By release: the median time until a robot held it, or a later one."""
    records = {channel: swarm.call("records") for channel, swarm in run.swarms.items()}
    medians = []
    for channel, version in releases:
        times = [
            next((at for head, at in record.arrivals if head.version >= version), np.inf)
            for record in records[channel]
        ]
        medians.append(np.median(times) - run.published_at[channel, version])
    return np.array(medians)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1000)
    parser.add_argument("--history", type=int, default=MAX_TOTALS_PER_DEVICE, help="releases")
    parser.add_argument("--pairs", type=int, default=4, help="of turns with and without a page")
    parser.add_argument("--rounds", type=int, default=4, help="releases a channel, in each turn")
    parser.add_argument("--period-s", type=float, default=1.0, help="between releases")
    args = parser.parse_args()
    logging.getLogger("edge_pulse").setLevel(logging.CRITICAL)  # the probe rejects every release
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # the broker inherits it

    releases, cores, lags = {False: [], True: []}, {False: [], True: []}, []
    with ExitStack() as stack, sync_playwright() as playwright:
        run, shape = Run(args.devices, args.history, stack), (args.rounds, args.period_s)
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        path = shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=path, args=[only_loopback])
        run.stream(2, args.period_s)  # until first boots are over
        for is_open in (False, True) * args.pairs:
            started_at, spent_s = time.monotonic(), sum(run.serve.cpu_times()[:2])
            turn, seen = (
                run.watched_stream(browser, *shape) if is_open else (run.stream(*shape), [])
            )
            spent_s = sum(run.serve.cpu_times()[:2]) - spent_s
            cores[is_open].append(spent_s / (time.monotonic() - started_at))
            releases[is_open] += turn
            lags += seen
        time.sleep(2 * args.period_s)
        delays = {is_open: 1000 * delays_s(run, each) for is_open, each in releases.items()}
        rig.require(run.online == args.devices, "robots went offline")

    rows = [
        [
            "open" if is_open else "closed",
            f"{each.mean():.0f} ± {1.96 * each.std(ddof=1) / np.sqrt(len(each)):.0f} ms",
            f"{each.max():.0f} ms",
            f"{np.mean(cores[is_open]):.2f}",
        ]
        for is_open, each in delays.items()
    ]
    print(tables.table(["the page is", "delivery", "worst release", "cores of `serve`"], rows))
    print(
        f"\n{len(lags)} reports reached the page in a median of {np.median(lags):.2f} s, and at "
        f"most {max(lags):.2f} s. Each row has {len(delays[True])} releases."
    )
    rig.require(max(lags) <= MOST_LAG_S, f"a report took over {MOST_LAG_S:g} s to reach the page")


if __name__ == "__main__":
    rig.run(main)
