"""What a process has of a channel in any folder: its stored releases, and a claim to the lease."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from math import inf
from pathlib import Path
from typing import Protocol

from edge_pulse.bundle.memory import Headroom
from edge_pulse.catalogue.audit import operator
from edge_pulse.catalogue.cache import ContentCache
from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel
from edge_pulse.catalogue.database import OpenDatabase
from edge_pulse.catalogue.provenance import Provenance
from edge_pulse.catalogue.room import NoRoomError
from edge_pulse.catalogue.schema import CATALOGUE
from edge_pulse.codec import TensorSet
from edge_pulse.codec.dtypes import Array
from edge_pulse.codec.tensors import Given
from edge_pulse.codec.threads import Background, usable_threads
from edge_pulse.protocol.publisher.plan import Entry
from edge_pulse.publishing.lease import HOLDER_MARK, open_lease

WAIT_S = 600.0  # for devices to answer, unless the caller says otherwise
LINGER_S = 10.0  # how long closing then waits for the broker
POLL_S = 0.1  # how soon a free lease, or another process's release, pin or keys, is picked up
_RETRY_RETENTION_S = 2.0


class Work(Protocol):
    """Something that may take seconds, and so runs on a thread of its own."""

    def run(self, channel: Channel, /) -> None: ...


class BaseCore:
    """One thread may add releases and wait, a second `run` jobs, and a third do the rest."""

    def __init__(
        self,
        now: float,
        folder: Path,
        channel: str,
        wall_clock: Callable[[], float],
        holder: str,
        retention: tuple[int | None, int | None],
        open_database: OpenDatabase,
    ) -> None:
        """`holder` is left in the lease for those who find it taken."""
        self._folder, self._holder, self._who = folder, holder + HOLDER_MARK, operator()
        self._patience_until = self.give_up_at = inf
        self._retention: tuple[int | None, int | None] | None = retention
        self._retain_at, cache = now, ContentCache()
        with ExitStack() as resources:

            def open_channel() -> Channel:
                catalogue = Catalogue(open_database(folder, CATALOGUE), wall_clock)
                return Channel(resources.enter_context(catalogue), channel, cache)

            # One for each thread, so that a long publish or encoding does not stop the sending.
            self._own, self._served, self._routed = open_channel(), open_channel(), open_channel()
            self.releases = self._own.releases
            self.lease = open_lease(folder, channel)
            resources.callback(self.lease.close)
            self._delivered_version = self._served.plan().top_version  # or another's to deliver
            self._resources = resources.pop_all()

    def run(self, job: Work) -> None:
        job.run(self._routed)

    def stop_jobs(self) -> None:
        """Any thread may call this, so that `run` returns soon."""
        self._routed.releases.stop()

    def begin_leaving(self, now: float, timeout_s: float) -> None:
        """`leave` waits this long for answers. Call `give_up` once `give_up_at` has passed."""
        self._patience_until, self.give_up_at = now + timeout_s, now + LINGER_S

    def close(self) -> None:
        self._resources.close()

    def _content_of(self, packed: Mapping[str, Array], previous: TensorSet) -> TensorSet:
        return self.releases.positions.as_before(_hashed_copy(packed, previous))

    def _noting(self, source: Provenance | None) -> Callable[[Entry], None]:
        return lambda entry: self._own.provenances.note(entry.version, source or Provenance())

    def _retain(self, channel: Channel) -> None:
        if retention := self._retention:
            channel.releases.retain(*retention)
            self._retention = None

    def _try_to_retain(self, now: float) -> None:
        if self._retention and now >= self._retain_at:
            self._retain_at = now + _RETRY_RETENTION_S
            with suppress(NoRoomError):  # what is stored can be served without it
                self._retain(self._served)


class _Watched(dict[str, Array]):
    """Looks for memory as each tensor is about to be copied, since Linux would kill instead."""

    def __init__(self, tensors: Mapping[str, Array]) -> None:
        super().__init__(tensors)
        self._headroom = Headroom()

    def __getitem__(self, name: str) -> Array:
        array = super().__getitem__(name)
        self._headroom.require(0 if isinstance(array, Given) else array.nbytes)
        return array


def _hashed_copy(tensors: Mapping[str, Array], previous: TensorSet) -> TensorSet:
    """The digest and the patch are both made from this, since a trainer may write at any time."""
    content = TensorSet.copy_of(_Watched(tensors), like=previous)
    with Background(usable_threads()) as background:
        content.start_hashing(background)
        background.finish()
    return content
