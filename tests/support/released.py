"""Runs the code of release 0.1.0, from this repository's history."""

import io
import os
import subprocess
import sys
import tarfile

import numpy as np
import pytest

from edge_pulse_sims.processes import Child, python_code
from support.paths import ROOT

COMMIT = "d76fbe1"

_ROBOT = """
import json, sys, time
from edge_pulse import Subscriber
with Subscriber(*sys.argv[1:]) as robot:
    version = 0
    while release := robot.wait(version, 120):
        version, counts = release.version, {"snapshots": robot.stats.snapshots}
        print(json.dumps({"event": "holds", "version": version, **counts}), flush=True)
"""
_SERVE = """
import json, sys, time
from edge_pulse import Publisher
with Publisher(*sys.argv[1:]):
    print(json.dumps({"event": "open"}), flush=True)
    time.sleep(120)
"""
_PUBLISH = """
import json, sys, numpy
from edge_pulse import Publisher
with Publisher(*sys.argv[1:3]) as publisher:
    version = publisher.publish(dict(numpy.load(sys.argv[3]))).version
print(json.dumps({"event": "published", "version": version}), flush=True)
"""


class Released:
    def __init__(self, folder):
        if sys.version_info < (3, 11):
            pytest.skip("release 0.1.0 needs Python 3.11")
        command = ["git", "archive", COMMIT, "edge_pulse"]
        try:
            archive = subprocess.check_output(command, cwd=ROOT, stderr=subprocess.DEVNULL)
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("this checkout lacks the history that holds release 0.1.0")
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            for member in filter(tarfile.TarInfo.isfile, files):
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                (folder / member.name).write_bytes(files.extractfile(member).read())
        self._folder = folder

    def robot(self, identity, url):
        return self._start(_ROBOT, identity, url)

    def serve(self, fleet, url):
        return self._start(_SERVE, fleet, url)

    def publish(self, fleet, url, weights):
        np.savez(path := self._folder / "weights.npz", **weights)
        with self._start(_PUBLISH, fleet, url, path) as trainer:
            return trainer.wait_for("published")["version"]

    def _start(self, code, *arguments):
        log = self._folder / f"{len(list(self._folder.glob('*.log')))}.log"
        environment = os.environ | {"PYTHONPATH": str(self._folder)}
        return Child([*python_code(code), *arguments], log, env=environment)
