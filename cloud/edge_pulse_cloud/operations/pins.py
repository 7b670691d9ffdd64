"""Pins, unpins and rolls back a channel, a group or devices, in one audited transaction."""

import argparse
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edge_pulse.catalogue.audit import operator
from edge_pulse.catalogue.channel import Change, Kind, Rule, Steering, strongest_rules
from edge_pulse.catalogue.rollouts import recent_rollouts
from edge_pulse.catalogue.versions import Content
from edge_pulse.errors import EdgePulseError
from edge_pulse.rollouts.eligibility import enact
from edge_pulse.rollouts.stages import ended
from edge_pulse_cloud.operations.folder import (
    fleet_folder,
    groups_in,
    known_devices,
    known_group,
    opened_channel,
)
from edge_pulse_cloud.operations.outcome import cause_of, outcome
from edge_pulse_cloud.operations.wording import listed, say

# How a rollback's audit entry begins. Later rollbacks read it, so the words must stay.
_FROM = "from version "


@contextmanager
def steering_by(args: argparse.Namespace) -> Iterator["Helm"]:
    """Print what was done only once it is stored."""
    folder = fleet_folder(args.fleet)
    with opened_channel(folder, args.channel) as steering, steering.changing() as change:
        helm = Helm(folder, steering, change, args)
        yield helm
        lines = helm.report()
    say(lines)


class Helm:
    def __init__(
        self, folder: Path, steering: Steering, change: Change, args: argparse.Namespace
    ) -> None:
        self._folder, self._change, self._reason = folder, change, args.reason
        self._channel, self._shelf = steering.catalogue.channel, steering.catalogue.shelf
        self._is_staged, self._groups = steering.is_staged(change.sql), groups_in(change.sql)
        self._lines: list[str] = []
        self._deciding_before = strongest_rules(change.rules(), self._groups)
        self._kind: Kind = "channel"
        self._names = [""]
        if args.device is not None:
            self._kind = "device"
            self._names = known_devices(folder, args.device)
        elif args.group is not None:
            self._kind, self._names = "group", [known_group(args.group, self._groups)]

    def pin(self, version: int | None) -> None:
        chosen = self._content(version) if version else None
        by_content: dict[Content, list[str]] = {}
        for name, content in (
            dict.fromkeys(self._names, chosen) if chosen else self._running("VERSION")
        ).items():
            by_content.setdefault(content, []).append(name)
        for content, names in by_content.items():
            self._pin(names, content, "pin")
            self._lines.append(f"Pinned {self._title(names)} to version {content.origin}.")

    def unpin(self) -> None:
        pinned = self._pinned(self._kind)
        freed = [name for name in self._names if name in pinned]
        for name in freed:
            self._change.clear(self._kind, name)
            self._audit("unpin", name, pinned[name].origin)
        if freed:
            self._lines.append(f"Unpinned {self._title(freed)}.")
        if others := [name for name in self._names if name not in pinned]:
            self._lines.append(f"There was no pin on {self._title(others)} to remove.")

    def roll_back(self, version: int | None) -> None:
        chosen = self._content(version) if version else None
        if self._kind == "channel":
            self._roll_back_channel(chosen)
            return
        if chosen and self._kind == "group":  # its members may run several versions
            moves = {(chosen, chosen): self._names}
        else:
            moves, running = {}, self._running("--to VERSION")
            earlier = {now: chosen or self._before(now) for now in set(running.values())}
            for name, now in running.items():
                moves.setdefault((now, earlier[now]), []).append(name)
        for (now, content), names in moves.items():
            self._pin(names, content, "rollback", _from(now, content))
            self._lines.append(f"Rolled {self._title(names)} back to version {content.origin}.")
        self._lines.append(f"That is a pin; end it with: edge-pulse unpin --{self._kind} NAME")

    def report(self) -> list[str]:
        deciding = strongest_rules(self._change.rules(), self._groups)
        moved = {name for name in deciding if deciding[name] != self._deciding_before.get(name)}
        self._note_overrides(deciding)
        return self._lines + outcome(
            self._folder, self._channel, self._change, self._is_staged, moved
        )

    def _roll_back_channel(self, chosen: Content | None) -> None:
        change, now = self._change, self._channel_content()
        is_pinned, candidate = bool(self._pinned("channel")), self._stop_rollout()
        # Under the channel's pin, canaries run nothing else, so there is nothing to return from.
        content = chosen or (now if candidate and not is_pinned else self._before(now))
        title, is_move = self._title(self._names), content.digest != now.digest
        if is_move:
            change.assign("channel" if is_pinned else "stable", [""], content)
            self._audit("rollback", "", content.origin, _from(now, content))
            self._lines.append(
                f"Rolled {title} back from version {now.origin} to {content.origin}."
            )
        elif candidate:
            self._audit("rollback", "", now.origin, f"{_FROM}{candidate}, canaries only")
            self._lines.append(f"To leave version {now.origin} too, roll back once more.")
        else:
            self._lines.append(f"Nothing changed: {title} is on version {now.origin} already.")
        if is_move and is_pinned:
            self._lines.append("The channel is pinned, so its pin moved; it holds until unpin.")
        elif is_move and not self._is_staged:
            self._lines.append(
                "This lasts until the next publish; to hold it, run: "
                f"edge-pulse pin {content.origin}"
            )

    def _stop_rollout(self) -> int | None:
        """Return the version that was being tried, if any."""
        change, canaries = self._change, self._pinned("canary")
        candidate = max(canaries.values()).origin if canaries else None
        for rollout in recent_rollouts(change.sql, self._channel, 1):
            if rollout.is_open:  # it may have no canaries yet
                candidate, reason = rollout.candidate, f"{operator()} rolled it back"
                enact(change, self._channel, ended(rollout, "aborted", reason, time.time()))
        change.clear("canary")
        if candidate:
            whom = f", and took it from its canaries: {listed(sorted(canaries))}" * bool(canaries)
            self._lines.append(f"Stopped the rollout of version {candidate}{whom}.")
        return candidate

    def _pin(self, names: list[str], content: Content, action: str, note: str = "") -> None:
        self._change.assign(self._kind, names, content)
        for name in names:
            self._audit(action, name, content.origin, note)

    def _note_overrides(self, deciding: dict[str, Rule]) -> None:
        """Name the pins that keep a change from devices that it was meant for."""
        meant = {"channel": deciding, "group": self._groups.get(self._names[0], [])}
        by_cause: dict[str, list[str]] = {}
        for name in sorted(meant.get(self._kind, self._names)):
            rule = deciding.get(name)
            is_own = rule and rule.kind == self._kind and rule.name in self._names
            if rule and rule.kind != "canary" and not is_own:
                by_cause.setdefault(cause_of(rule), []).append(name)
        for cause, names in by_cause.items():
            self._lines.append(f"Another pin decides for {listed(names)} ({cause}).")

    def _pinned(self, kind: Kind) -> dict[str, Content]:
        rules = (rule for rule in self._change.rules() if rule.kind == kind)
        return {rule.name: Content(rule.origin, rule.digest) for rule in rules}

    def _channel_content(self) -> Content:
        content = self._change.channel_content()
        if content is None:
            raise EdgePulseError(f"channel {self._channel!r} has no releases; publish to it first")
        return content

    def _running(self, how_to_choose: str) -> dict[str, Content]:
        """What each target is meant to run now."""
        usual, rules = self._channel_content(), self._change.rules()
        if self._kind == "channel":
            return {"": usual}
        if self._kind == "group":
            rules = [rule for rule in rules if rule.kind != "device"]  # those stay as they are
        deciding = strongest_rules(rules, self._groups)

        def of(device: str) -> Content:
            rule = deciding.get(device)
            return Content(rule.origin, rule.digest) if rule else usual

        if self._kind == "device":
            return {name: of(name) for name in self._names}
        [group] = self._names
        contents = {of(member) for member in self._groups[group]} or {
            self._pinned("group").get(group, usual)
        }
        if len({content.digest for content in contents}) > 1:
            versions = listed(str(content.origin) for content in sorted(contents))
            raise EdgePulseError(
                f"the members of group {group!r} are on versions {versions}; give {how_to_choose}"
            )
        return {group: max(contents)}

    def _content(self, version: int) -> Content:
        if found := self._shelf.content_of(self._change.sql, version):
            return found
        kept = self._shelf.origins(self._change.sql)
        nearest = sorted(sorted(kept, key=lambda origin: abs(origin - version))[:3])
        raise EdgePulseError(
            f"channel {self._channel!r} has no version {version}, or no longer keeps it; the "
            f"nearest that it keeps: {listed(map(str, nearest))} (see edge-pulse history)"
        )

    def _before(self, now: Content) -> Content:
        """The release before, except any that the channel or canaries were rolled back from."""
        stable = self._channel_content()
        if self._is_staged and now.origin > stable.origin and now.digest != stable.digest:
            return stable
        rollbacks = self._channel_rollbacks()

        def was_left(content: Content) -> bool:
            origin, query = (
                content.origin,
                "SELECT 1 FROM rollout_bars WHERE channel = ? AND digest = ?",
            )
            has_failed = self._change.sql.execute(query, (self._channel, content.digest)).fetchone()
            verdicts = (to != origin for to, left in rollbacks if to <= origin <= max(to, left))
            return next(verdicts, bool(has_failed))

        earlier = self._change.content_before(now)
        while earlier and was_left(earlier):
            earlier = self._change.content_before(Content(earlier.origin, now.digest))
        if earlier is None:
            kind = "stable release" if self._is_staged else "release"
            raise EdgePulseError(
                f"channel {self._channel!r} keeps no {kind} before version {now.origin} to return "
                "to; choose one from edge-pulse history with --to VERSION, or publish a good one"
            )
        return earlier

    def _channel_rollbacks(self) -> list[tuple[int, int]]:
        """The versions to and from which it was rolled, latest first."""
        found = self._change.sql.execute(
            "SELECT CAST(version AS INTEGER), CAST(detail AS TEXT) FROM audit WHERE channel = ? "
            "AND action = 'rollback' AND target = '' AND version NOT NULL ORDER BY id DESC",
            (self._channel,),
        )
        return [
            (to, int(m[1])) for to, detail in found if (m := re.match(_FROM + r"(\d+)", detail))
        ]

    def _audit(self, action: str, name: str, version: int, note: str = "") -> None:
        target = f"group {name}" if self._kind == "group" else name
        detail = ": ".join(filter(None, (note, self._reason)))
        self._change.audit(operator(), action, target, version, detail)

    def _title(self, names: list[str]) -> str:
        if self._kind == "device":
            return listed(names)
        return f"group {names[0]!r}" if self._kind == "group" else f"channel {self._channel!r}"


def _from(now: Content, earlier: Content) -> str:
    return f"{_FROM}{now.origin}" if now != earlier else ""
