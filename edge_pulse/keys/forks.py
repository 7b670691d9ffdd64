"""Keeps the trust lists of a lost history that devices returned, and says how to rejoin it."""

from contextlib import suppress
from pathlib import Path

from edge_pulse.errors import StoreError
from edge_pulse.keys.folders import FORKS_FILE, enrolled_names, recorded_device
from edge_pulse.keys.key_files import KEY_FILE_FORMAT, ForksFile, read_key_file, replace_key_file
from edge_pulse.trust.credentials import Fleet
from edge_pulse.trust.forks import Fork, fork_of

MAX_FORKS = 8
_MOST_NAMES = 10


def recorded_forks(folder: Path, fleet: Fleet) -> dict[bytes, Fork]:
    """By signed list. Those that a change of keys has mended are left out."""
    if not (path := folder / FORKS_FILE).exists():
        return {}
    lists = read_key_file(ForksFile, path, "delete it, and serve will ask again").trust_lists
    return {signed: fork for signed in lists if (fork := fork_of(fleet, signed))}


def record_fork(folder: Path, fleet: Fleet, signed: bytes) -> None:
    """Call it while `changing_trust`."""
    known = recorded_forks(folder, fleet)
    if signed not in known:
        # Those that carry revocations are the last to make way.
        kept = sorted(known, key=lambda each: len(known[each].revoked))[1 - MAX_FORKS :]
        replace_key_file(folder / FORKS_FILE, ForksFile(KEY_FILE_FORMAT, (*kept, signed)))


def names_with(folder: Path, fleet: Fleet, signing_keys: frozenset[bytes]) -> list[str]:
    names = []
    for name in enrolled_names(folder) if signing_keys else ():
        with suppress(StoreError):  # a trust list shuts a device out without its record
            if recorded_device(folder, fleet, name).signing_key in signing_keys:
                names.append(name)
    return names


def describe_fork(folder: Path, fleet: Fleet, fork: Fork, is_recorded: bool) -> tuple[str, str]:
    """Return the problem and its remedy."""
    problem = (
        f"two trust lists share epoch {fork.epoch}, because this fleet folder was restored from a "
        "backup and its keys were then changed"
    )
    if fork.has_other_root:
        return (
            f"{problem}, and their root keys differ, so devices with the other drop its messages",
            f"rotating does not help. If those devices are few, enroll them anew, repeat the lost "
            f"revocations and delete {FORKS_FILE}. Otherwise restore that backup again, run "
            "edge-pulse serve until it logs foreign_trust, and run edge-pulse rotate with the lost "
            "history's newest root key: that keeps its revocations, but not those since the "
            "restore, and devices that took keys since must be enrolled again. If nothing was "
            "restored, a former root key was stolen: only delete that file",
        )
    if fork.epoch == fleet.trust.epoch:
        problem += ", so devices with the other list may drop its messages"
    remedy = "run edge-pulse rotate FLEET_DIR without --root, which every device follows"
    if not fork.revoked:
        return problem, f"{remedy}, and check that each device revoked since the backup still is"
    names = names_with(folder, fleet, fork.revoked)
    listed = [*map(repr, names[:_MOST_NAMES])]
    listed += [f"{rest:,} more"] if (rest := len(fork.revoked) - len(listed)) else []
    problem += f". This folder still trusts devices that the other revokes ({', '.join(listed)})"
    first = "" if is_recorded else "run edge-pulse serve until it logs trust_forked, and then "
    return problem, f"{first}{remedy}, and which revokes those again"
