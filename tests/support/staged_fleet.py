"""A real catalogue, ledger and rollout engine, with made-up reports and a made-up clock."""

import sqlite3
from collections import defaultdict

import numpy as np

from edge_pulse.catalogue.cache import ContentCache
from edge_pulse.catalogue.channel import Steering
from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.releases import Catalogue, History
from edge_pulse.catalogue.reports import REPORTS, ReportWriter
from edge_pulse.catalogue.rollouts import recent_rollouts
from edge_pulse.codec import TensorSet
from edge_pulse.protocol.reports import Rejection, Report, ReportBody, tag_of
from edge_pulse.rollouts.controls import Controls
from edge_pulse.rollouts.engine import Engine
from edge_pulse.rollouts.settings import Settings
from edge_pulse.subscribing.telemetry import Telemetry

TICK_S = 10


class StagedFleet:
    """Version 1 scores 100, and is stable. Each tick, each robot reports five episodes."""

    def __init__(self, robots=10, folder=None, **settings):
        self.now, self.names = 1000.0, [f"robot-{number}" for number in range(robots)]
        self.silent, self.scores, self.rejections, self.episodes_per_tick = set(), {}, {}, 5
        self.ran, self._telemetry = defaultdict(set), defaultdict(Telemetry)
        self.connection = sqlite3.connect(":memory:")
        self.database = Database.open(folder) if folder else Database(self.connection, "catalogue")
        self._reports = Database(sqlite3.connect(":memory:"), "reports", REPORTS)
        self._ledger = ReportWriter(self._reports, "default", lambda: self.now)
        self.restart()
        self.publish(100)
        self.controls.enable(Settings(**settings))

    def restart(self):
        catalogue = Catalogue(self.database, "default", History(), ContentCache(), lambda: self.now)
        self.steering = Steering(catalogue)
        self.controls = Controls(self.steering, "ada")
        self.engine = Engine(self.steering, self._reports, lambda: self.names)

    def publish(self, score, falls=False):
        """The same score makes the same content."""
        content = TensorSet.copy_of({"weights": np.array([score, falls], "f8")})
        self.scores[content.digest] = score, falls
        return self.steering.catalogue.add(lambda _: content)

    def score_of(self, name):
        return self.scores[self.steering.plan().of(name).digest][0]

    def running(self):
        return sorted(map(self.score_of, self.names))

    def tick(self, count=1):
        for _ in range(count):
            self.now += TICK_S
            plan = self.steering.plan()
            for name in set(self.names) - self.silent:
                self._report(name, plan.of(name))
            self._ledger.save()
            self.engine.turn(self.now)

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
        with self.database.reading() as sql:
            return next(iter(recent_rollouts(sql, "default", 1)), None)

    def audit(self):
        with self.database.reading() as sql:
            return sql.execute("SELECT who, action, version FROM audit ORDER BY id").fetchall()

    def _report(self, name, assigned):
        (score, falls), tag = self.scores[assigned.digest], tag_of(assigned.digest)
        telemetry, version = self._telemetry[name], assigned.version
        self.ran[score].add(name)
        telemetry.add_episode(tag, True, -1e6, True, 0)  # mixed, so it must not count
        for _ in range(self.episodes_per_tick):
            telemetry.add_episode(tag, False, score, falls, 0)
        reason = self.rejections.get(score)
        rejection = Rejection(version, tag, reason) if reason else None
        body = ReportBody(
            version, tag, version, tag, rejection=rejection, episode_totals=telemetry.episode_totals
        )
        self._ledger.record(name, Report(b"", b"", 0, 0, 0, 1, False, False, b""), body)
