"""Fetches what devices offer to upload."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from random import Random

from edge_pulse.errors import MessageError, OtherKeysError
from edge_pulse.protocol.actions import Action, Notice, Publish, Subscribe, notice_of_drop
from edge_pulse.protocol.download import Chunks, FetchWindow
from edge_pulse.protocol.messages import MAX_UPLOAD_BYTES, Package, Piece, Pull
from edge_pulse.protocol.publisher.roster import Roster
from edge_pulse.protocol.topics import Topics
from edge_pulse.protocol.wire import Wire
from edge_pulse.trust.credentials import Certificate, PublisherIdentity

MAX_OPEN_UPLOADS = 256
MAX_OPEN_BYTES = 256 * 2**20
MAX_REMEMBERED = 100_000
_ABANDON_S = 60.0


@dataclass
class _Open:
    chunks: Chunks
    window: FetchWindow
    version: int
    heard_at: float


class Gatherer:
    """Each package is handed over once, however often its pieces arrive."""

    def __init__(
        self,
        identity: PublisherIdentity,
        channel: str,
        rng: Random,
        *,
        finished: OrderedDict[tuple[str, bytes], None],
        is_wanted: Callable[[int], bool],
        has_room: Callable[[str], bool],
        hand_over: Callable[[Certificate, Package], None],
        on_declined: Callable[[], None] = lambda: None,
        kind: type[Piece] = Piece,
        max_bytes: int = MAX_UPLOAD_BYTES,
    ) -> None:
        """`finished` may outlive this, which a change of trust replaces. `has_room` gets a name."""
        self._wire = Wire(identity.fleet, channel, identity.signing_key, rng)
        self._topics, self._roster = Topics(identity.fleet.id, channel), Roster(identity)
        self._rng, self._finished = rng, finished
        self._is_wanted, self._has_room, self._hand_over = is_wanted, has_room, hand_over
        self._on_declined, self._kind, self._max_bytes = on_declined, kind, max_bytes
        self._open: dict[tuple[str, bytes], _Open] = {}
        self._to_confirm: dict[str, bytes] = {}
        self._actions: list[Action] = []
        self.dropped = 0

    def connected(self, now: float) -> None:
        self._actions.append(Subscribe((self._topics.up_from_any_device,)))

    def disconnected(self) -> None:
        self._actions = [action for action in self._actions if isinstance(action, Notice)]

    def receive(self, now: float, topic: str, payload: bytes) -> None:
        try:
            if payload:
                device, piece = self._wire.open_piece(payload, self._roster.certified, self._kind)
                self._on_piece(now, device, piece)
        except OtherKeysError:
            pass  # it is about to get the new key, and will be asked again
        except MessageError as error:
            self.dropped += 1
            self._actions += notice_of_drop(self.dropped, error)

    def poll(self, now: float, room: int) -> list[Action]:
        """Return what to do, with at most `room` messages to publish."""
        pulls = [
            Pull(*self._to_confirm.popitem(), ()) for _ in range(min(room, len(self._to_confirm)))
        ]
        for key, upload in list(self._open.items()):
            if now > upload.heard_at + _ABANDON_S:
                del self._open[key]
            elif len(pulls) < room and (indexes := upload.window.due(now)):
                pulls.append(Pull(*key, tuple(indexes)))
        actions, self._actions = self._actions, []
        return actions + [
            Publish(self._topics.to_device(p.device), self._wire.seal(p)) for p in pulls
        ]

    @property
    def deadline(self) -> float:
        windows = (upload.window.deadline for upload in self._open.values())
        return -inf if self._to_confirm else min(windows, default=inf)

    def _on_piece(self, now: float, device: Certificate, piece: Piece) -> None:
        name = device.name
        key = name, piece.transfer.id
        if key not in self._finished and not self._is_wanted(piece.version):
            self._finish(key)
            self._on_declined()
        if key in self._finished:
            self._to_confirm[name] = piece.transfer.id
            return
        upload = self._open.get(key) or self._begin(now, key, piece)
        if upload is None or (upload.chunks.transfer, upload.version) != (
            piece.transfer,
            piece.version,
        ):
            return
        upload.heard_at = now
        if not piece.data:
            upload.window.start(upload.chunks)  # it has reconnected, or heard nothing
        elif piece.index not in upload.chunks.chunks:
            upload.chunks.add(piece.index, piece.data)
            upload.window.arrived(now, piece.index)
        if not upload.chunks.missing_bytes:
            self._finish(key)
            self._to_confirm[name] = piece.transfer.id
            self._hand_over(
                device, Package(piece.transfer.id, piece.version, upload.chunks.assemble())
            )

    def _finish(self, key: tuple[str, bytes]) -> None:
        self._open.pop(key, None)
        self._finished[key] = None
        if len(self._finished) > MAX_REMEMBERED:
            self._finished.popitem(last=False)

    def _begin(self, now: float, key: tuple[str, bytes], piece: Piece) -> _Open | None:
        if piece.transfer.size > self._max_bytes:
            raise MessageError(f"{key[0]} offers more than the limit of {self._max_bytes} bytes")
        # One at a time for each device, so that none can take all the room.
        self._open = {k: upload for k, upload in self._open.items() if k[0] != key[0]}
        sizes = [piece.transfer.size, *(u.chunks.transfer.size for u in self._open.values())]
        if (
            len(sizes) > MAX_OPEN_UPLOADS
            or sum(sizes) > MAX_OPEN_BYTES
            or not self._has_room(key[0])
        ):
            return None  # it will offer again
        upload = _Open(Chunks(piece.transfer), FetchWindow(self._rng, None), piece.version, now)
        upload.window.start(upload.chunks)
        self._open[key] = upload
        return upload
