"""Chooses the patch format in which a release is stored and pushed.

The choice only saves work. A device that cannot read a stored patch is encoded one that it can.
"""

from contextlib import closing, suppress
from pathlib import Path

from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.reports import Reports
from edge_pulse.catalogue.schema import REPORTS
from edge_pulse.codec import NEWEST_FORMAT
from edge_pulse.errors import StoreError
from edge_pulse.keys.folders import record_path

_REMEMBERED_S = 7 * 86_400  # a robot that is switched off over a weekend still counts


def fleet_format(folder: Path, channel: str, wall_time: float) -> int:
    """The newest that all of the channel's devices read, by their last reports."""
    with suppress(StoreError, OSError), closing(Database.read_only(folder, REPORTS)) as database:
        older = Reports(database, channel).formats_below(NEWEST_FORMAT, wall_time - _REMEMBERED_S)
        for number, name in older:
            if record_path(folder, name).exists():
                return number
    return NEWEST_FORMAT
