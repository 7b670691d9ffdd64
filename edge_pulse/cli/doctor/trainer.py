"""Checks a trainer's folder, and asks the fleet whether it would take that trainer's releases."""

import secrets
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from random import SystemRandom

from edge_pulse.cli.doctor.findings import Finding
from edge_pulse.cli.doctor.fleet_folder import check_trainer_folder
from edge_pulse.cli.doctor.keys import check_private, failure_of
from edge_pulse.cli.doctor.probe import Listener, check_limits, check_network
from edge_pulse.errors import EdgePulseError
from edge_pulse.keys.folders import TRAINER_KEY_FILE, path_of
from edge_pulse.keys.trainers import load_trainer
from edge_pulse.mqtt.broker import Endpoint
from edge_pulse.mqtt.limits import RAISE_PACKET_LIMIT
from edge_pulse.protocol.actions import Publish
from edge_pulse.protocol.messages import Transfer
from edge_pulse.protocol.submissions import MAX_SUBMISSION_CHUNKS, TrainerPiece
from edge_pulse.protocol.submitter import NO_ANSWER, Stored, Submitter
from edge_pulse.protocol.topics import Topics
from edge_pulse.trust.credentials import DeviceIdentity

ANSWER_S = 10.0
_LOOK_S = 0.05
_ACL = "where the fleet folder is, run edge-pulse mosquitto again; use the trainer's own login"


def check_trainer(
    folder: Path,
    channel: str,
    endpoints: tuple[Endpoint, ...],
    cert_file: Path | None,
    chunk_bytes: int,
) -> Iterator[Finding]:
    try:
        identity = load_trainer(path_of(folder), channel)
    except EdgePulseError as error:
        yield failure_of("keys", error)
        return
    message = f"{folder} is trainer {identity.name!r} of fleet {identity.fleet.id}"
    yield Finding("keys", "ok", message)
    yield from check_private([folder / TRAINER_KEY_FILE])
    yield from check_trainer_folder(path_of(folder), channel)
    for endpoint in endpoints:
        prefix = f"{endpoint.name}: " if len(endpoints) > 1 else ""
        for each in _Asker(identity, channel, chunk_bytes, endpoint).findings(cert_file):
            yield Finding(each.check, each.status, prefix + each.message, each.remedy)


class _Asker:
    """Asks about a submission that does not exist, and offers none."""

    def __init__(
        self, identity: DeviceIdentity, channel: str, chunk_bytes: int, endpoint: Endpoint
    ) -> None:
        self._identity, self._chunk_bytes, self._endpoint = identity, chunk_bytes, endpoint
        self._channel, topics = channel, Topics(identity.fleet.id, channel)
        self._to, self._from = topics.to_device(identity.name), topics.from_device(identity.name)
        self._submitter = Submitter(identity, channel, SystemRandom(), chunk_bytes, lambda: None)
        self._probe = Listener(
            endpoint, lambda *message: self._submitter.receive(time.monotonic(), *message)
        )

    def findings(self, cert_file: Path | None) -> Iterator[Finding]:
        """Each step needs those before it."""
        with closing(self._steps(cert_file)) as steps:
            try:
                for finding in steps:
                    yield finding
                    if finding.status == "failure":
                        return
            except EdgePulseError as error:
                yield failure_of("broker", error)

    def _steps(self, cert_file: Path | None) -> Generator[Finding, None, None]:
        yield from check_network(self._endpoint, cert_file)
        login = self._probe.log_in()
        with closing(self._probe):
            yield login
            yield from check_limits(self._probe.limits)
            yield self._ask()
            yield self._send_largest()

    def _ask(self) -> Finding:
        probe, submitter = self._probe, self._submitter
        if refusal := probe.subscribe(self._to).refusal:
            return Finding(
                "acl", "failure", f"the trainer cannot read {self._to} ({refusal})", _ACL
            )
        question = submitter.follow(Stored(1, secrets.token_bytes(12)), "released")
        submitter.connected(start := time.monotonic())
        while not (question.outcome or submitter.denial):
            if (now := time.monotonic()) > start + ANSWER_S:
                return failure_of("fleet", EdgePulseError(NO_ANSWER))
            for sent in submitter.poll(now, room=1):
                if isinstance(sent, Publish) and (
                    refusal := probe.publish(sent.topic, sent.payload).refusal
                ):
                    message = f"the trainer cannot write {sent.topic} ({refusal})"
                    return Finding("acl", "failure", message, _ACL)
            probe.listen_until(lambda: False, _LOOK_S)
        if problem := submitter.denial or submitter.trouble:
            return failure_of("fleet", EdgePulseError(problem))
        message = f"the fleet answers, and takes this trainer's releases on {self._channel!r}"
        return Finding("fleet", "ok", message)

    def _send_largest(self) -> Finding:
        """The fleet ignores a piece that it has not asked for, so only a refusal can be seen."""
        transfer = Transfer(bytes(12), b"", bytes(32), 2**40 - 1, self._chunk_bytes)
        place = 1, MAX_SUBMISSION_CHUNKS - 1, bytes(self._chunk_bytes)
        payload = self._submitter.wire.seal(
            TrainerPiece(self._identity.certificate, transfer, *place)
        )
        answer, what = self._probe.publish(self._from, payload), f"{len(payload):,} bytes"
        if answer.refusal:
            message = f"the broker does not take our largest message, {what}"
            remedy = f"{RAISE_PACKET_LIMIT}, or publish with a smaller --chunk-bytes"
            return Finding("packet size", "failure", message, remedy)
        if answer.is_certain:
            return Finding("packet size", "ok", f"the broker takes our largest message, {what}")
        message = f"could not tell whether the broker takes our largest message, {what}"
        return Finding(
            "packet size", "unknown", message, "only MQTT 5 with QoS 1 tells of refusals"
        )
