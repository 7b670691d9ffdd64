"""A job's folder with a watcher on it, on a clock of their own."""

import logging
import os
from contextlib import contextmanager

from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel
from edge_pulse.names import DEFAULT_CHANNEL
from edge_pulse_cloud.checkpoints import ReadOptions
from edge_pulse_cloud.watch.folder import JobFolder
from edge_pulse_cloud.watch.watcher import Watcher


@contextmanager
def job_in(folder, fleet, publisher, caplog):
    with Catalogue.open(fleet) as catalogue:
        yield Job(folder, publisher, Channel(catalogue, DEFAULT_CHANNEL), caplog)


class Job:
    def __init__(self, folder, publisher, channel, caplog):
        self.folder, self.publisher, self._caplog = folder, publisher, caplog
        self.channel = channel
        self._now_s = 1_700_000_000

    def watch(self, options=None, folder=None, start_over=False, **more):
        options = options or ReadOptions()
        folder = folder or JobFolder(self.folder, None, options.files)
        self._watcher = Watcher(
            folder, options, self.publisher, self.channel, settle_s=1, start_over=start_over, **more
        )
        return self

    def write(self, name, data):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        os.utime(path, (self._now_s, self._now_s))
        return path

    def poll(self):
        self._watcher.poll(self._now_s)
        self._now_s += 1

    def run(self, seconds=15):
        """Return the names that are published meanwhile."""
        seen = len(self._records("checkpoint_published"))
        for _ in range(int(seconds)):
            self.poll()
        return [r.fields["checkpoint"] for r in self._records("checkpoint_published")[seen:]]

    def said(self, event):
        return [record.getMessage() for record in self._records(event)]

    def complaints(self):
        return [r.getMessage() for r in self._records("checkpoint_") if r.levelno > logging.INFO]

    def _records(self, start):
        return [r for r in self._caplog.records if getattr(r, "event", "").startswith(start)]
