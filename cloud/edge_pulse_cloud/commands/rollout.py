"""Send new releases to canaries first, and roll them back if they do worse.

The process that holds the channel's lease (edge-pulse serve, or a Publisher) runs the rollouts.
"""

import argparse
import json
import re
from itertools import pairwise
from pathlib import Path

import msgspec
from msgspec.structs import replace

from edge_pulse.catalogue.audit import operator
from edge_pulse.catalogue.catalogue import Catalogue
from edge_pulse.catalogue.channel import Channel
from edge_pulse.catalogue.rollouts import MAX_LATER_STAGES, RolloutProgress, Settings
from edge_pulse.cli.options import number, whole_number
from edge_pulse.errors import EdgePulseError
from edge_pulse.events import printable
from edge_pulse.names import DEFAULT_CHANNEL, checked_name, some_names
from edge_pulse.publishing.lease import is_served
from edge_pulse.rollouts import controls
from edge_pulse_cloud.commands.options import add_fleet_argument
from edge_pulse_cloud.operations.folder import fleet_folder
from edge_pulse_cloud.status.releases import Releases
from edge_pulse_cloud.status.text import NEXT_RELEASE

JSON_FORMAT = 1
_ROLLOUTS_SHOWN = 5
_UNITS_S = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_VERBS = {
    "enable": "make later releases wait for a rollout, or replace the settings",
    "disable": "send the next release to every device at once",
    "status": "show the settings and the latest rollouts",
    "promote": "give the candidate to every device now",
    "abort": "take the candidate back from the canaries",
    "retry": "try the newest release again, though it was rolled back",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    verbs = parser.add_subparsers(required=True, dest="verb", metavar="|".join(_VERBS))
    for name, summary in _VERBS.items():
        verb = verbs.add_parser(name, help=summary, description=summary)
        add_fleet_argument(verb)
        verb.add_argument("--channel", default=DEFAULT_CHANNEL, help="default: %(default)s")
        if name == "enable":
            _add_settings(verb)
        elif name == "status":
            verb.add_argument("--json", action="store_true", help="print one JSON object")


def _add_settings(parser: argparse.ArgumentParser) -> None:
    usual = Settings()
    first = parser.add_mutually_exclusive_group()
    first.add_argument("--canary-group", metavar="GROUP", help="its members are the first stage")
    first.add_argument(
        "--canary-share",
        type=_share,
        default=usual.canary_share,
        metavar="SHARE",
        help="the first stage's share of the live devices, as 0.1 or 10%% (default: %(default)s)",
    )
    parser.add_argument(
        "--stages",
        type=_share,
        nargs="*",
        default=list(usual.later_shares),
        metavar="SHARE",
        help="the shares between the first stage and everyone (default: 0.5)",
    )
    for flag, kind, default, metavar, summary in (
        ("tolerated-drop", _share, usual.tolerated_drop, "SHARE", "of the baseline's return"),
        ("tolerated-fall-rise", _share, usual.tolerated_fall_rise, "SHARE", "of all episodes"),
        ("min-episodes", whole_number(1, 10**9), usual.min_episodes, "N", "in each stage"),
        ("min-devices", whole_number(1, 10**6), usual.min_devices, "N", "with evidence"),
        ("confidence", number(0.6, 0.999999), usual.confidence, "P", "of each decision"),
        ("stage-timeout", _seconds, usual.stage_timeout_s, "TIME", "in seconds, or as 30m or 6h"),
        ("soak", _seconds, None, "TIME", "pass a stage after this long in service, not by returns"),
    ):
        text = f"{summary} (default: {default:g})" if default else summary
        parser.add_argument(f"--{flag}", type=kind, default=default, metavar=metavar, help=text)


def _share(text: str) -> float:
    digits = text.strip().removesuffix("%")
    try:
        share = float(digits) / (1 if digits == text.strip() else 100)
    except ValueError:
        share = 0.0
    if not 0.001 <= share <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share from 0.001 to 1 (0.1% to 100%)")
    return share


def _seconds(text: str) -> float:
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smhd]?)", text.strip().lower())
    if not found or float(found[1]) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 90, 30m, 6h or 2d")
    return float(found[1]) * _UNITS_S[found[2]]


def _settings_from(args: argparse.Namespace) -> Settings:
    group = None if args.canary_group is None else checked_name("group", args.canary_group)
    shares = args.stages if group else [args.canary_share, *args.stages]
    if len(args.stages) > MAX_LATER_STAGES or any(a >= b for a, b in pairwise(shares)):
        raise EdgePulseError(
            f"the stages' shares are {', '.join(map(str, shares))}; give --stages up to "
            f"{MAX_LATER_STAGES} rising shares above the canaries', or none"
        )
    if args.soak and args.soak >= args.stage_timeout:
        raise EdgePulseError("every stage would time out; make --stage-timeout longer than --soak")
    return Settings(
        canary_share=args.canary_share,
        canary_group=group,
        later_shares=tuple(args.stages),
        tolerated_drop=args.tolerated_drop,
        tolerated_fall_rise=args.tolerated_fall_rise,
        min_episodes=args.min_episodes,
        min_devices=args.min_devices,
        confidence=args.confidence,
        stage_timeout_s=args.stage_timeout,
        soak_s=args.soak,
    )


def run(args: argparse.Namespace) -> int:
    folder, channel = fleet_folder(args.fleet), checked_name("channel", args.channel)
    if args.verb == "status":
        with Catalogue.read_only(folder) as catalogue:
            _print_status(folder, Channel(catalogue, channel), args.json)
        return 0
    settings = [_settings_from(args)] if args.verb == "enable" else []
    with Catalogue.open(folder) as catalogue:
        opened, control = Channel(catalogue, channel), getattr(controls, args.verb)
        done = opened.change(lambda: control(opened, operator(), *settings))
    print(printable(done))
    if not is_served(folder, channel):
        print(_unserved(channel))
    return 0


def _unserved(channel: str) -> str:
    return f"Nothing serves channel {channel!r} now. Rollouts need edge-pulse serve or a Publisher."


def _print_status(folder: Path, opened: Channel, as_json: bool) -> None:
    with opened.catalogue.reading():
        channel, settings, newest = (
            opened.name,
            opened.rollouts.settings(),
            opened.releases.newest(),
        )
        releases = Releases(opened)
        judged = releases.rollouts(_ROLLOUTS_SHOWN)
        rollouts = [
            replace(stored, state=shown.state, reason=shown.reason)  # as after a rollback
            for stored, shown in zip(opened.rollouts.recent(_ROLLOUTS_SHOWN), judged, strict=True)
        ]
        held_back, next_release = releases.held_back, releases.next_release
        stable = next((rule.origin for rule in opened.rules("stable") if settings), None)
    if as_json:
        status = {
            "format": JSON_FORMAT,
            "channel": channel,
            "is_served": is_served(folder, channel),
            "settings": settings,
            "stable": stable,
            "newest": newest.version if newest else None,
            "held_back": held_back,
            "next_release": next_release,
            "rollouts": [
                _as_object(rollout) | {"undone_by": shown.undone_by}
                for rollout, shown in zip(rollouts, judged, strict=True)
            ],
        }
        print(json.dumps(msgspec.to_builtins(status)))  # ASCII, since a reason is a device's text
        return
    lines = [f"Channel {channel!r} has no staged rollouts; see edge-pulse rollout enable --help."]
    if settings:
        versions = f"Stable: version {stable or '-'}. Newest: {newest.version if newest else '-'}."
        lines = [f"Channel {channel!r}. {versions}", _described(settings)]
        lines += [] if is_served(folder, channel) else [_unserved(channel)]
    lines.append(f"{NEXT_RELEASE[next_release].capitalize()}.")
    if held_back:
        lines.append(f"Version {held_back.version} is {held_back.state}: {held_back.reason}.")
    for rollout in rollouts:
        state, stage = rollout.state.replace("_", " "), f"stage {rollout.stage} of {rollout.stages}"
        lines += ["", f"Version {rollout.candidate} against {rollout.baseline}: {state}, {stage}"]
        lines.append(f"  {rollout.reason}")
        if rollout.canaries:
            lines.append(f"  canaries ({rollout.share:.0%}): {some_names(rollout.canaries)}")
    print("\n".join(map(printable, lines)))


def _as_object(rollout: RolloutProgress) -> dict[str, object]:
    hidden = ("format", "members", "candidate_digest", "baseline_digest")
    fields = msgspec.structs.asdict(rollout)
    return {key: fields[key] for key in fields if key not in hidden} | {
        "canaries": rollout.canaries
    }


def _described(settings: Settings) -> str:
    stages = [f"{share * 100:g}%" for share in settings.shares]
    if settings.canary_group:
        stages[0] = f"group {settings.canary_group!r}"
    test = (
        f"soaks for {settings.soak_s:g} s"
        if settings.soak_s
        else f"tolerates {settings.tolerated_drop * 100:g}% less return and "
        f"{settings.tolerated_fall_rise * 100:g} more falls in 100 episodes"
    )
    timeout = f"times out after {settings.stage_timeout_s:g} s"
    return f"Stages: {', '.join(stages)}, everyone. Each {test}, and {timeout}."
