"""Holds a trainer's transfer on disk as it arrives, and then verifies and releases it."""

import os
from collections.abc import Callable
from pathlib import Path
from weakref import finalize

from edge_pulse.bundle.release import unpack
from edge_pulse.catalogue.blobs import HeldFile, has_ample_room, nameless_file
from edge_pulse.catalogue.channel import Channel
from edge_pulse.catalogue.provenance import Provenance
from edge_pulse.catalogue.room import unwritable
from edge_pulse.catalogue.versions import Content
from edge_pulse.codec import TensorSet
from edge_pulse.errors import EdgePulseError, PatchError, StoreError, TooLargeError, out_of_memory
from edge_pulse.keys.folders import load_fleet
from edge_pulse.keys.trainers import denial_of
from edge_pulse.protocol.download import Chunks
from edge_pulse.protocol.messages import Transfer
from edge_pulse.protocol.publisher.plan import Data, Entry
from edge_pulse.protocol.submissions import Submission
from edge_pulse.trust.credentials import TrainerCertificate

# Stores a content on a channel, in someone's name, and then calls back within the transaction.
Add = Callable[[Channel, Callable[[TensorSet], TensorSet], str, Callable[[Entry], None]], Entry]


class SpooledChunks(Chunks):
    """In a file without a name, so that nothing is left after a crash."""

    def __init__(self, folder: Path, transfer: Transfer) -> None:
        super().__init__(transfer)
        try:
            if not has_ample_room(folder, transfer.size):
                raise StoreError(
                    f"the fleet folder's disk lacks room for a release of {transfer.size:,} "
                    "bytes; free four times that"
                )
            self.folder, self._file = folder, nameless_file(folder)
        except OSError as error:
            raise unwritable(folder, error) from error
        finalize(self, self._file.close)

    def add(self, index: int, data: bytes) -> None:
        start, left = self.transfer.span(index).start, memoryview(data)
        try:
            while left:
                written = os.pwrite(self._file.fileno(), left, start)
                start, left = start + written, left[written:]
        except OSError as error:
            raise unwritable(self.folder, error) from error
        self.chunks[index] = b""
        self.missing_bytes -= len(data)

    def data(self) -> Data:
        return HeldFile(self.folder, self._file)


class Admission:
    """A job for the encoder's thread."""

    def __init__(
        self,
        add: Add,
        trainer: TrainerCertificate,
        submission: Submission,
        chunks: SpooledChunks,
        max_bytes: int,
        decrypt: Callable[[bytes], bytes],
    ) -> None:
        self._decrypt, self._source = decrypt, Provenance()
        self._add, self._trainer, self.submission = add, trainer, submission
        self._chunks, self._max_bytes = chunks, max_bytes
        self.entry: Entry | None = None
        self.error: EdgePulseError | None = None
        self.may_pass = False  # the error is this machine's, so the same chunks may do later
        self.needs_snapshot = self.is_done = False

    def run(self, channel: Channel) -> None:
        try:
            content = self._content(channel)
            who = f"trainer {self._trainer.name}"
            self.entry = self._add(
                channel, lambda _: content, who, lambda e: self._note(channel, e)
            )
        except MemoryError:
            self.error, self.may_pass = out_of_memory("take a trainer's release"), True
        except EdgePulseError as error:
            self.error = type(error)(str(error))  # its traceback would keep whole releases alive
            self.may_pass = isinstance(error, StoreError) and not self.needs_snapshot
        finally:
            if not (self.entry or self.error):
                self.error = EdgePulseError("edge-pulse serve failed on it; see the log there")
            self.is_done = True

    def _content(self, channel: Channel) -> TensorSet:
        proposal, base = self.submission.proposal, self._chunks.transfer.base
        assert proposal is not None
        if proposal.provenance:
            self._source = Provenance.checked(self._decrypt(proposal.provenance))
        try:
            content = channel.releases.patched(base, self._chunks.data(), self._max_bytes)
            if content.digest != proposal.digest:
                raise PatchError("its patches do not give the content that it names")
        except TooLargeError:
            raise
        except (PatchError, StoreError):
            self.needs_snapshot = bool(base)  # which may be gone, or damaged on either side
            raise
        unpack(0, content)  # raises for what no device would take for a release
        return content

    def _note(self, channel: Channel, entry: Entry) -> None:
        folder, name = self._chunks.folder, self._trainer.name
        # Within the transaction, so that nothing is released once `revoke` has returned.
        if denial := denial_of(folder, load_fleet(folder), self._trainer, channel.name):
            raise EdgePulseError(denial)
        if channel.versions.submitted(name, self.submission.id):
            raise EdgePulseError("another process has just released it")
        channel.versions.note_submitted(name, self.submission.id, Content(*entry[:2]))
        channel.provenances.note(entry.version, self._source)
