"""Takes in devices' reports at the publisher, each at most once."""

import logging
from typing import NamedTuple, Protocol

from edge_pulse.protocol.actions import Notice
from edge_pulse.protocol.reports import Answer, Farewell, Report, ReportBody

_MAX_RUN_LEAP = 2**20  # or whoever once held a key could use up the numbers of that name


class Cursor(NamedTuple):
    """The place of a device's last accepted report."""

    instance: bytes
    run: int
    sequence: int
    connection: int


class Reports(Protocol):
    """Where reports are kept. No call raises or waits."""

    def cursor(self, device: str) -> Cursor | None: ...

    def record(self, device: str, report: Report, body: ReportBody) -> bool:
        """Return whether it brings a rejection that was not known."""

    def may_have_rival(self, device: str) -> bool:
        """Whether its run took the place of one that may go on, unless that is known."""

    def record_loss(self, device: str) -> None: ...

    def record_rival(self, device: str, report: Report) -> bool:
        """For a report of another run. Return whether it is news that the one before goes on."""


def take_report(
    reports: Reports, device: str, report: Report, body: ReportBody, version: int
) -> tuple[Answer | None, list[Notice]]:
    """`version` is what the device should hold."""
    last = reports.cursor(device)
    next_run = last.run + 1 if last else 0
    if report.run > next_run + _MAX_RUN_LEAP:
        return Answer(device, report.instance, next_run, report.sequence, version), []
    if last and last.instance == report.instance:
        if (report.run, report.sequence) <= (last.run, last.sequence):
            return None, []
    elif last and report.run <= last.run:
        # A replay or a restart. Only a live device can report again under the number given here.
        answer = Answer(device, report.instance, next_run, report.sequence, version)
        return answer, [_shared(device)] if reports.record_rival(device, report) else []
    notices = []
    if reports.record(device, report, body) and (rejection := body.rejection):
        message = f"{device} rejected version {rejection.version}: {rejection.reason}"
        fields = {"device": device, "version": rejection.version, "reason": rejection.reason}
        notices.append(Notice("device_rejected", message, logging.WARNING, fields))
    answer = Answer(device, report.instance, report.run, report.sequence, version)
    return answer if report.wants_answer else None, notices


def _shared(device: str) -> Notice:
    message = f"two agents seem to share the identity {device!r}; enroll each by its own name"
    return Notice("shared_identity", message, fields={"device": device})


def take_farewell(reports: Reports, device: str, farewell: Farewell) -> None:
    last = reports.cursor(device)
    if last and last.instance == farewell.instance and farewell.connection >= last.connection:
        reports.record_loss(device)
