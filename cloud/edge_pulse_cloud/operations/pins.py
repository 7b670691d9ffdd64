"""Pins, unpins and rolls back a channel, a group or devices, in one audited transaction."""

import argparse
from pathlib import Path

from edge_pulse.catalogue.audit import operator
from edge_pulse.catalogue.channel import Channel, Kind, Rollback, Rule
from edge_pulse.catalogue.versions import Content
from edge_pulse.errors import EdgePulseError
from edge_pulse.names import checked_name
from edge_pulse.rollouts.eligibility import enact
from edge_pulse.rollouts.stages import ended
from edge_pulse_cloud.operations.folder import known_devices, known_group
from edge_pulse_cloud.operations.outcome import cause_of, outcome
from edge_pulse_cloud.operations.wording import listed, unknown


class Pins:
    def __init__(self, folder: Path, channel: Channel, args: argparse.Namespace) -> None:
        self._folder, self._channel, self._reason = folder, channel, args.reason
        self._is_staged, self._groups = channel.rollouts.is_staged(), channel.catalogue.groups()
        self._lines: list[str] = []
        self._deciding_before = channel.deciding_rules()
        self._kind: Kind = "channel"
        self._names = [""]
        if args.device is not None:
            self._kind = "device"
            self._names = known_devices(folder, args.device)
        elif args.group is not None:
            self._kind, self._names = "group", [known_group(args.group, self._groups)]

    def pin(self, version: int | str | None) -> None:
        chosen = self._content(version)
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
            self._channel.clear(self._kind, name)
            self._audit("unpin", name, pinned[name].origin)
        if freed:
            self._lines.append(f"Unpinned {self._title(freed)}.")
        if others := [name for name in self._names if name not in pinned]:
            self._lines.append(f"There was no pin on {self._title(others)} to remove.")

    def roll_back(self, version: int | str | None) -> None:
        chosen = self._content(version)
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
            note = f"from version {now.origin}" if now != content else ""
            self._pin(names, content, "rollback", note)
            self._lines.append(f"Rolled {self._title(names)} back to version {content.origin}.")
        self._lines.append(f"That is a pin; end it with: edge-pulse unpin --{self._kind} NAME")

    def report(self) -> list[str]:
        deciding = self._channel.deciding_rules()
        moved = {name for name in deciding if deciding[name] != self._deciding_before.get(name)}
        self._note_overrides(deciding)
        return self._lines + outcome(self._folder, self._channel, moved)

    def _content(self, version: int | str | None) -> Content | None:
        """A label stands for the newest release that has it."""
        if isinstance(version, str):
            labels, label = self._channel.provenances.labels(), checked_name("label", version)
            if label not in labels:
                problem = f"{label!r} is not a version or a label on channel {self._channel.name!r}"
                remedy = "see edge-pulse history, and name devices with --device or --group"
                raise unknown(problem, label, labels, remedy)
            version = labels[label]
            self._lines.append(f"The label {label!r} stands for version {version}.")
        return self._channel.content(version) if version else None

    def _roll_back_channel(self, chosen: Content | None) -> None:
        now = self._channel_content()
        is_pinned, candidate = bool(self._pinned("channel")), self._stop_rollout()
        # Under the channel's pin, canaries run nothing else, so there is nothing to return from.
        content = chosen or (now if candidate and not is_pinned else self._before(now))
        title, is_move = self._title(self._names), content.digest != now.digest
        if is_move:
            self._channel.assign("channel" if is_pinned else "stable", [""], content)
            self._note_rollback(Rollback(now.origin, content.origin))
            self._lines.append(
                f"Rolled {title} back from version {now.origin} to {content.origin}."
            )
        elif candidate:
            self._note_rollback(Rollback(candidate, now.origin), ", canaries only")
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
        channel, canaries = self._channel, self._pinned("canary")
        candidate = max(canaries.values()).origin if canaries else None
        if rollout := channel.rollouts.under_way():  # it may have no canaries yet
            candidate, reason = rollout.candidate, self._detail(f"{operator()} rolled it back")
            enact(channel, ended(rollout, "aborted", reason, channel.catalogue.wall_clock()))
        channel.clear("canary")
        if candidate:
            whom = f", and took it from its canaries: {listed(sorted(canaries))}" * bool(canaries)
            self._lines.append(f"Stopped the rollout of version {candidate}{whom}.")
        return candidate

    def _pin(self, names: list[str], content: Content, action: str, note: str = "") -> None:
        self._channel.assign(self._kind, names, content)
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
        return {rule.name: rule.content for rule in self._channel.rules(kind)}

    def _channel_content(self) -> Content:
        content = self._channel.running()
        if content is None:
            raise EdgePulseError(
                f"channel {self._channel.name!r} has no releases; publish to it first"
            )
        return content

    def _running(self, how_to_choose: str) -> dict[str, Content]:
        """What each target is meant to run now."""
        usual = self._channel_content()
        if self._kind == "channel":
            return {"": usual}
        # A group's change leaves its members' own pins as they are.
        deciding = self._channel.deciding_rules("device" if self._kind == "group" else None)

        def of(device: str) -> Content:
            rule = deciding.get(device)
            return rule.content if rule else usual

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

    def _before(self, now: Content) -> Content:
        """The release before, except any that the channel or canaries were rolled back from."""
        stable = self._channel_content()
        if self._is_staged and now.origin > stable.origin and now.digest != stable.digest:
            return stable
        rollbacks = self._channel.rollbacks()

        def was_left(content: Content) -> bool:
            for left, to in rollbacks:
                if to <= content.origin <= max(to, left):
                    return content.origin != to
            return self._channel.rollouts.is_withdrawn(content.digest)

        earlier = self._channel.content_before(now)
        while earlier and was_left(earlier):
            earlier = self._channel.content_before(Content(earlier.origin, now.digest))
        if earlier is None:
            kind = "stable release" if self._is_staged else "release"
            raise EdgePulseError(
                f"channel {self._channel.name!r} keeps no {kind} before version {now.origin} to "
                "return to; choose one from edge-pulse history with --to VERSION, or publish a "
                "good one"
            )
        return earlier

    def _note_rollback(self, rollback: Rollback, note: str = "") -> None:
        # Release 0.1.0 reads these first words, if it shares the folder.
        detail = self._detail(f"from version {rollback.from_version}{note}")
        self._channel.note_rollback(rollback, operator(), detail)

    def _audit(self, action: str, name: str, version: int, note: str = "") -> None:
        target = f"group {name}" if self._kind == "group" else name
        self._channel.audit(operator(), action, target, version, self._detail(note))

    def _detail(self, note: str) -> str:
        return ": ".join(filter(None, (note, self._reason)))

    def _title(self, names: list[str]) -> str:
        if self._kind == "device":
            return listed(names)
        return f"{self._kind} {names[0] or self._channel.name!r}"
