"""Where each release came from. It stays in the catalogue, so it changes no patch or digest."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

import msgspec

from edge_pulse.catalogue.database import Database
from edge_pulse.catalogue.schema import ADD_PROVENANCE
from edge_pulse.catalogue.versions import MAX_PUBLISHED_ENTRIES
from edge_pulse.errors import EdgePulseError
from edge_pulse.events import printable
from edge_pulse.names import checked_name

MAX_KEYS = 32
MAX_VALUE_CHARS = 200
MAX_BYTES = 8 * 1024
_KNOWN_KEYS = ("label", "file", "step", "run", "trainer")
_VERSION = re.compile(r"[vV]?([0-9][0-9,_]*)")
_STEP = re.compile(r"[0-9]{1,18}")


class Provenance(msgspec.Struct, frozen=True):
    label: str | None = None
    file: str | None = None
    step: int | None = None
    run: str | None = None
    trainer: str | None = None
    metadata: dict[str, str] = {}  # the user's other keys

    def to_json(self) -> bytes:
        return msgspec.json.encode(self)

    @staticmethod
    def checked(data: bytes) -> "Provenance":
        """From another machine, so it gets the checks that a user's would."""
        try:
            given = msgspec.json.decode(data or b"{}", type=Provenance)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise EdgePulseError(f"its provenance is malformed ({error})") from error
        fields = msgspec.structs.asdict(given)
        return provenance_of(fields.pop("metadata") | fields)

    def __str__(self) -> str:
        """Without the label."""
        step = None if self.step is None else f"step {self.step:,}"
        parts = self.file, step, self.run and f"run {self.run}", self.trainer
        pairs = (f"{key}={value}" for key, value in self.metadata.items())
        return ", ".join([*filter(None, parts), *pairs])


def version_in(text: str) -> int | None:
    found = _VERSION.fullmatch(text.strip())
    return int(re.sub("[,_]", "", found[1])[:20]) if found else None


def checked_label(label: str) -> str:
    label = checked_name("label", label)
    if version_in(label) is not None:
        raise EdgePulseError(f"the label {label!r} would pass for a version; add a letter or a dot")
    return label


def provenance_of(given: Mapping[str, object], label: str | None = None) -> Provenance:
    """Raises unless it is within bounds. None stands for what is not known."""
    if not isinstance(given, Mapping):
        raise EdgePulseError(f"provenance must map names to text or numbers, not be {given!r}")
    texts = {}
    for key, value in given.items():
        if value is not None:
            text = printable(str(value)) if isinstance(value, str | Real) else None
            if text is None or len(text) > MAX_VALUE_CHARS:
                raise EdgePulseError(
                    f"the value of {key!r} must be a number, or text of at most "
                    f"{MAX_VALUE_CHARS} characters"
                )
            texts[checked_name("metadata key", key)] = text
    own = {key: text for key, text in texts.items() if key not in _KNOWN_KEYS}
    if len(own) > MAX_KEYS or len(msgspec.json.encode(own)) > MAX_BYTES:
        raise EdgePulseError(
            f"a release's provenance takes at most {MAX_KEYS} keys and {MAX_BYTES} bytes; "
            "leave some out"
        )
    if (step := texts.pop("step", None)) is not None and not _STEP.fullmatch(step):
        raise EdgePulseError(f"the step is {step!r}; give a whole number, 0 or more")
    inherited = texts.pop("label", None)
    label = inherited if label is None else label
    file, run, trainer = (texts.pop(key, None) or None for key in ("file", "run", "trainer"))
    return Provenance(
        None if label is None else checked_label(label),
        file,
        None if step is None else int(step),
        run,
        trainer,
        texts,
    )


def guessed(facts: Mapping[str, Any]) -> dict[str, Any]:
    """Of what edge-pulse finds out by itself, the part that fits. It must never stop a release."""
    fitting: dict[str, object] = {}
    for key, value in facts.items():
        with suppress(EdgePulseError):
            value = printable(value)[-MAX_VALUE_CHARS:] if isinstance(value, str) else value
            if value is not None and provenance_of({key: value}):
                fitting[key] = value
    return fitting


class Provenances:
    """Of one channel. Release 0.1.0 records none."""

    def __init__(self, database: Database, channel: str) -> None:
        self._db, self._channel = database, channel

    def note(self, version: int, provenance: Provenance) -> None:
        if provenance == Provenance():
            return
        channel, data = self._channel, provenance.to_json().decode()
        self._db.run(ADD_PROVENANCE)
        row = channel, version, provenance.label, data
        self._db.run("REPLACE INTO provenance VALUES (?, ?, ?, ?)", *row)
        too_old = version - MAX_PUBLISHED_ENTRIES
        self._db.run("DELETE FROM provenance WHERE channel = ? AND version <= ?", channel, too_old)

    def of(self, versions: Iterable[int]) -> dict[int, Provenance]:
        found = {}
        if self._exists:
            query = (
                "SELECT version, data FROM provenance WHERE channel = ? "
                "AND version IN (SELECT value FROM json_each(?))"
            )
            listed = msgspec.json.encode(list(versions)).decode()
            for version, data in self._db.rows(tuple[int, str], query, self._channel, listed):
                with suppress(msgspec.DecodeError):  # damage must not hide the release itself
                    found[version] = msgspec.json.decode(data, type=Provenance)
        return found

    def labels(self) -> dict[str, int]:
        """Each with the newest version that has it."""
        query = """SELECT label, max(version) FROM provenance WHERE channel = ? AND label NOT NULL
            GROUP BY label"""
        return dict(self._db.rows(tuple[str, int], query, self._channel)) if self._exists else {}

    @property
    def _exists(self) -> bool:
        return self._db.exists("sqlite_master WHERE name = 'provenance'")
