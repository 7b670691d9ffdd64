"""Chooses which stored release a device offers, and has it prepared."""

from collections.abc import Callable
from dataclasses import replace

from edge_pulse.bundle.release import Release, unpack
from edge_pulse.errors import EdgePulseError
from edge_pulse.protocol.actions import Notice
from edge_pulse.protocol.messages import Head
from edge_pulse.protocol.reports import shortened
from edge_pulse.subscribing.release_store import ReleaseStore, Stored
from edge_pulse.subscribing.selection import Lineup, Ready
from edge_pulse.subscribing.state_store import StateStore

Prepare = Callable[[Release], object]
_MOST_FALLBACKS_TRIED = 16
_MOST_DEATHS = 3


class Chooser:
    """The Follower's thread drives it. Others may use `reject`."""

    def __init__(
        self,
        store: ReleaseStore,
        notebook: StateStore,
        lineup: Lineup,
        prepare: Prepare | None,
        tell: Callable[[Notice], None],
    ) -> None:
        self._store, self._notebook, self._lineup = store, notebook, lineup
        self._prepare, self._tell = prepare, tell
        self._is_booting = True
        self.rejected = 0

    def boot(self) -> None:
        if held := self._store.held:
            if held.signed.head.is_pinned:  # the power may have failed before that was noted
                self._lineup.pardon(held.signed.head)
            if not self.offer(held):
                self.fall_back(prefer_confirmed=self._lineup.is_banned(held.signed.head))
        self._is_booting = False

    @property
    def held(self) -> Head | None:
        return self._store.held.signed.head.bare if self._store.held else None

    def reject(self, release: Release, reason: str) -> None:
        if self.held and self._lineup.ban(release, reason, self.held):
            self._tell_of_rejection(release.version, reason)

    def fall_back(self, prefer_confirmed: bool) -> None:
        """Make the best stored release current, other than the newest."""
        verdicts = self._lineup.verdicts
        older = [h for h in self._store.heads() if h != self.held and not self._lineup.is_banned(h)]
        unjudged = [head for head in older if head.order > verdicts.passed_over]
        wishes = [*unjudged[:_MOST_FALLBACKS_TRIED], verdicts.chosen, verdicts.confirmed]
        if prefer_confirmed:
            wishes.insert(0, verdicts.confirmed)
        for head in dict.fromkeys([*wishes, *older[:_MOST_FALLBACKS_TRIED]]):
            stored = self._store.load(head) if head in older else None
            if stored and self.offer(stored, quiet=True):
                self._lineup.note_choice(self.held)
                return
        self._lineup.needs_replacement = False

    def offer(self, stored: Stored, quiet: bool = False, is_new: bool = False) -> bool:
        """Make a stored release the current one, unless it is banned or `prepare` refuses it."""
        head = stored.signed.head.bare
        if self._lineup.is_banned(head):
            if is_new:
                self.refuse(head, "this device rejected the same content before; pin it to insist")
            return False
        try:
            release = unpack(head.version, stored.content)
            if self._prepare:
                release = replace(release, prepared=self._prepared(self._prepare, head, release))
        except (Exception, SystemExit) as error:  # whatever it raises is its reason to refuse
            if not quiet:
                self.refuse(head, str(error) or type(error).__name__)
            return False
        return self._lineup.offer(Ready(head, release))

    def _prepared(self, prepare: Prepare, head: Head, release: Release) -> object:
        if not self._is_booting:
            return prepare(release)
        # Otherwise a runtime that crashes on it would keep the device from ever fetching a fix.
        with self._notebook.preparing(head) as deaths:
            if deaths < _MOST_DEATHS:
                return prepare(release)
        reason = f"the process died {deaths} times while preparing it"
        self._lineup.ban(release, reason, self.held or head)
        raise EdgePulseError(reason)

    def refuse(self, head: Head, reason: str) -> None:
        self._lineup.note_refusal(head, reason, self.held)
        self._tell_of_rejection(head.version, reason)

    def _tell_of_rejection(self, version: int, reason: str) -> None:
        self.rejected += 1
        fields = {"version": version, "reason": shortened(reason)}
        message = f"rejected version {version}: {fields['reason']}"
        self._tell(Notice("rejected", message, fields=fields))
