"""A real catalogue, report writer and rollout engine, with made-up reports and a made-up clock."""

import sqlite3
from collections import defaultdict
from pathlib import Path

import numpy as np

from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel
from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.report_writer import ReportWriter
from edge_pulse.catalogue.rollouts import Settings
from edge_pulse.catalogue.schema import REPORTS
from edge_pulse.codec import TensorSet
from edge_pulse.protocol.reports import Rejection, Report, ReportBody, tag_of
from edge_pulse.rollouts import controls
from edge_pulse.rollouts.engine import Engine
from edge_pulse.subscribing.telemetry import Telemetry

TICK_S = 10


class StagedFleet:
    """Version 1 scores 100, and is stable. Each tick, each robot reports five episodes."""

    def __init__(self, robots=10, folder=None, **settings):
        self.now, self.names = 1000.0, [f"robot-{number}" for number in range(robots)]
        self.silent, self.scores, self.rejections, self.episodes_per_tick = set(), {}, {}, 5
        self.old = set()  # robots that read only patch format 2
        self.episodes_of = {}  # by robot: a function from a score and falls to its own episodes
        self.ran, self._telemetry = defaultdict(set), defaultdict(Telemetry)
        self.connection = sqlite3.connect(":memory:")
        self.database = Database.open(folder) if folder else Database(self.connection, "catalogue")
        reports = Database(sqlite3.connect(":memory:"), "reports", REPORTS)
        self.reports = ReportWriter(Path(), "default", lambda: self.now, lambda *_: reports)
        self.notices = []
        self.restart()
        self.publish(100)
        self.control(controls.enable, Settings(**settings))

    def restart(self):
        self.channel = Channel(Catalogue(self.database, lambda: self.now), "default")
        self.engine = Engine(self.channel, self.reports, lambda: self.names)

    def control(self, control, *settings):
        self.channel.change(lambda: control(self.channel, "ada", *settings))

    def pin(self, kind, name, version):
        channel = self.channel
        channel.change(lambda: channel.assign(kind, [name], channel.content(version)))

    def publish(self, score, falls=False):
        """The same score makes the same content."""
        content = TensorSet.copy_of({"weights": np.array([score, falls], "f8")})
        self.scores[content.digest] = score, falls
        return self.channel.releases.add(lambda _: content)

    def score_of(self, name):
        return self.scores[self.channel.plan().of(name).digest][0]

    def running(self):
        return sorted(map(self.score_of, self.names))

    def tick(self, count=1):
        for _ in range(count):
            self.now += TICK_S
            plan = self.channel.plan()
            for name in set(self.names) - self.silent:
                self._report(name, plan.of(name))
            self.reports.save()
            self.notices += self.engine.turn(self.now)

    def until(self, condition, ticks=300):
        for _ in range(ticks):
            self.tick()
            if self.rollout and condition(self.rollout):
                return self.rollout
        raise AssertionError(f"still {self.rollout}")

    def finish(self):
        return self.until(lambda rollout: not rollout.is_open)

    def canaries(self):
        return self.until(lambda rollout: rollout.is_open and rollout.canaries).canaries

    @property
    def rollout(self):
        return next(iter(self.channel.rollouts.recent(1)), None)

    def audit(self):
        return self.database.rows(tuple, "SELECT who, action, version FROM audit ORDER BY id")

    def _report(self, name, assigned):
        (score, falls), tag = self.scores[assigned.digest], tag_of(assigned.digest)
        telemetry, version = self._telemetry[name], assigned.version
        self.ran[score].add(name)
        telemetry.add_episode(tag, True, -1e6, True, 0)  # mixed, so it must not count
        own = self.episodes_of.get(name, lambda *episode: [episode] * self.episodes_per_tick)
        for total, fell in own(score, falls):
            telemetry.add_episode(tag, False, total, fell, 0)
        reason = self.rejections.get(score)
        rejection = Rejection(version, tag, reason) if reason else None
        body = ReportBody(
            version, tag, version, tag, rejection=rejection, episode_totals=telemetry.episode_totals
        )
        report = Report(b"", b"", 0, 0, 0, 1, False, False, b"", 2 if name in self.old else 3)
        self.reports.record(name, report, body)
