"""Opens zip archives, with a bound on what they may inflate to."""

import zipfile
from typing import IO

from edge_pulse.errors import EdgePulseError
from edge_pulse_cloud.checkpoints.contents import IncompleteError, cut_short, most_bytes_from

ZIP_MAGIC = b"PK\x03\x04"


class Archive:
    """Reads from `file`, which the caller keeps open."""

    def __init__(self, file: IO[bytes], label: object, most_bytes: int | None = None) -> None:
        self.label = label
        self._allowed_bytes = most_bytes or most_bytes_from(file.seek(0, 2))
        try:
            self._zip = zipfile.ZipFile(file)
        except (zipfile.BadZipFile, OSError):
            raise cut_short(label) from None
        members = self._zip.infolist()
        # An archive cut short just after a zip inside it looks like that inner zip.
        if not members or min(member.header_offset for member in members) != 0:
            raise cut_short(label)
        self.names = [member.filename for member in members if not member.is_dir()]

    def read(self, name: str) -> bytes:
        member = self._zip.getinfo(name)
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("it is compressed with something other than deflate")
        self._allowed_bytes -= member.file_size
        if self._allowed_bytes < 0:
            raise EdgePulseError(
                f"{self.label} inflates to too much for its size ({name!r} alone takes "
                f"{member.file_size} bytes); if it is sound, save it without compression"
            )
        try:
            with self._zip.open(member) as file:
                # With a size, zlib stops there, whatever the data would inflate to.
                return file.read(member.file_size)
        except (zipfile.BadZipFile, EOFError) as error:
            raise IncompleteError(
                f"{self.label} is damaged or incomplete ({error}); copy or save it again"
            ) from None
