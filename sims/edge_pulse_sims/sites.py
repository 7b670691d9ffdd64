"""A temporary fleet with enrolled devices, for measurements."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from edge_pulse.keys.enrolment import enroll_device, init_fleet


class Site(NamedTuple):
    folder: Path
    fleet: Path
    devices: list[Path]  # Each folder has its device's name.

    @property
    def device(self) -> Path:
        return self.devices[0]


@contextmanager
def new_site(devices: int = 1, name: str = "robot-{}", encrypt: bool = False) -> Iterator[Site]:
    """`name` is a pattern for each device's number."""
    with TemporaryDirectory(prefix="edge-pulse-site-") as scratch:
        folders = [Path(scratch, name.format(number)) for number in range(devices)]
        site = Site(Path(scratch), Path(scratch, "fleet"), folders)
        init_fleet(site.fleet, encrypt=encrypt)
        for folder in folders:
            enroll_device(site.fleet, folder.name, folder)
        yield site
