"""Opens a fleet folder for an operator's command, without making anything for a mistyped name."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel
from edge_pulse.catalogue.schema import CATALOGUE
from edge_pulse.keys.folders import enrolled_names, load_fleet, path_of
from edge_pulse.names import checked_name
from edge_pulse_cloud.operations.wording import unknown


def fleet_folder(given: Path) -> Path:
    load_fleet(given)
    return path_of(given)


def has_catalogue(folder: Path) -> bool:
    return (folder / CATALOGUE.file).exists()


@contextmanager
def opened_channel(folder: Path, name: str) -> Iterator[Channel]:
    if not has_catalogue(folder):
        known_channel(name, [])
    with Catalogue.open(folder) as catalogue:
        yield Channel(catalogue, known_channel(name, catalogue.channels()))


def known_channel(name: str, channels: list[str]) -> str:
    name = checked_name("channel", name)
    if name not in channels:
        raise unknown(f"channel {name!r} has no releases", name, channels, "publish to it first")
    return name


def known_group(name: str, groups: Iterable[str]) -> str:
    name, groups = checked_name("group", name), set(groups)
    if name not in groups:
        remedy = "make it with: edge-pulse group add GROUP DEVICE..."
        raise unknown(f"there is no group {name!r}", name, groups, remedy)
    return name


def known_devices(folder: Path, names: list[str], also: Iterable[str] = ()) -> list[str]:
    """`also` are names that count even if their devices were revoked."""
    known = {*enrolled_names(folder), *also}
    names = list(dict.fromkeys(checked_name("device", name) for name in names))
    for name in names:
        if name not in known:
            remedy = "put VERSION before --device" if name.isdigit() else "enroll it first"
            raise unknown(f"no device {name!r} is enrolled", name, known, remedy)
    return names
