"""The bodies of the messages by which devices tell how they are, with the bound of every field."""

from typing import Annotated

from msgspec import Meta, Struct

from edge_pulse.protocol.messages import COMMON_FORMAT, MAX_VERSION, Id, Nested, PatchFormat
from edge_pulse.trust.credentials import Epoch, Name

TAG_BYTES = 8
MAX_REASON_BYTES = 600
MAX_EPISODE_TOTALS = 12
MAX_RETURN = 1e15

# The start of a digest, which names a content whatever version it travels under.
Tag = Annotated[bytes, Meta(max_length=TAG_BYTES)]
Count = Annotated[int, Meta(ge=0, le=2**52)]
_AnyVersion = Annotated[int, Meta(ge=0, le=MAX_VERSION)]  # 0 is none


class EpisodeTotals(Struct, frozen=True, array_like=True):
    """All episodes of one content so far in this run, so that a lost report loses none."""

    serial: Count
    tag: Tag
    is_mixed: bool  # they began under another content
    episodes: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    mean_return: Annotated[float, Meta(ge=-MAX_RETURN, le=MAX_RETURN)] = 0.0
    squared_deviations: Annotated[float, Meta(ge=0, le=1e45)] = 0.0
    falls: Annotated[int, Meta(ge=0, lt=2**32)] = 0


class Rejection(Struct, frozen=True, array_like=True):
    version: _AnyVersion
    tag: Tag  # empty if the fault is the device's, such as a full disk, and not the content's
    reason: Annotated[str, Meta(max_length=MAX_REASON_BYTES)]


class ReportBody(Struct, frozen=True, array_like=True):
    """Counts are those of this run."""

    held_version: _AnyVersion = 0
    held_tag: Tag = b""
    active_version: _AnyVersion = 0
    active_tag: Tag = b""
    is_stale: bool = False
    bytes_received: Count = 0
    bytes_sent: Count = 0
    whole_bytes: Count = 0  # what the stored releases would have taken, each sent whole
    missed_deadlines: Count = 0
    rejection: Rejection | None = None  # left out once the cloud has confirmed it
    episode_totals: Annotated[tuple[EpisodeTotals, ...], Meta(max_length=MAX_EPISODE_TOTALS)] = ()


class CalledBody(ReportBody, frozen=True):
    """What a device adds while a publisher waits for it."""

    download: tuple[Count, Count] = (0, 0)  # the bytes that it has of a transfer, and its size
    is_offered: bool = False  # what it holds has passed its check, whatever it rejected before


class Report(Struct, frozen=True, array_like=True):
    """Counts only if (run, sequence) is above the device's last, which defeats a replay."""

    certificate: Nested
    instance: Id
    run: Count
    sequence: Count
    connection: Count
    epoch: Epoch
    wants_answer: bool
    is_last: bool
    body: bytes  # encrypted on an encrypted fleet
    newest_format: PatchFormat = COMMON_FORMAT
    software: Annotated[str, Meta(max_length=32)] = "0.1.0"  # the only version that names none


class Farewell(Struct, frozen=True, array_like=True):
    """The MQTT will: the broker sends it when this connection of this instance is lost."""

    certificate: Nested
    instance: Id
    connection: Count


class Answer(Struct, frozen=True, array_like=True):
    """Names one report, so it cannot be older than that.

    If `run` is not the report's, the report was refused, and the device goes on under this one.
    One that names no report is a *call*: a publisher waits to hear what becomes of `version`.
    """

    device: Name
    instance: Id
    run: Count
    sequence: Count
    version: _AnyVersion  # what the device should hold by now


def call_to(device: str, version: int) -> Answer:
    """Sequences start at 1, so a device that knows no calls ignores it."""
    return Answer(device, b"", 0, 0, version)


def tag_of(digest: bytes) -> bytes:
    return digest[:TAG_BYTES]


def shortened(reason: str) -> str:
    return reason.encode(errors="replace")[:MAX_REASON_BYTES].decode(errors="ignore")
