"""A real file system that a test can fill."""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress

import pytest


class SmallDisk:
    def __init__(self, path):
        self.path, self._ballast = path, path / "ballast"

    def fill(self, files=False):
        """Take every byte and, with `files`, every inode."""
        self._ballast.mkdir(exist_ok=True)
        with suppress(OSError), (self._ballast / "bytes").open("ab", buffering=0) as file:
            while True:
                file.write(bytes(4096))
        with suppress(OSError):
            while files:
                (self._ballast / os.urandom(8).hex()).touch()

    def free(self):
        for file in self._ballast.iterdir():
            file.unlink()


@contextmanager
def small_disk(path):
    if not shutil.which("mount"):
        pytest.skip("there is no mount command")
    path.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m,nr_inodes=64", "tmpfs", path]
    if (mounted := subprocess.run(mount, capture_output=True, text=True)).returncode:
        pytest.skip(f"this user may not mount a tmpfs: {mounted.stderr.strip()}")
    try:
        yield SmallDisk(path)
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)
