"""Writes reports into a fleet folder, as the process that serves the channel would."""

import time
from contextlib import closing, contextmanager

from edge_pulse.catalogue.report_writer import ReportWriter
from edge_pulse.keys.folders import record_path
from edge_pulse.protocol.reports import EpisodeTotals, Report, ReportBody, tag_of


@contextmanager
def reports_of(fleet, channel="default", age_s=0):
    with closing(ReportWriter(fleet, channel, lambda: time.time() - age_s)) as reports:
        reports.save()
        yield reports
        reports.save()


def tag(receipt):
    return tag_of(bytes.fromhex(receipt.digest))


def totals_of(receipt, returns, serial=0, is_mixed=False, falls=0):
    mean = sum(returns) / len(returns)
    squares = sum((each - mean) ** 2 for each in returns)
    return EpisodeTotals(serial, tag(receipt), is_mixed, len(returns), mean, squares, falls)


def report(reports, name, receipt, version=None, run=0, epoch=1, is_last=False, **body):
    running = (version or receipt.version, tag(receipt))
    header = Report(b"", b"instance", run, 1, 1, epoch, False, is_last, b"")
    reports.record(name, header, ReportBody(*running, *running, **body))


def enroll_quickly(fleet, enroll, names):
    """All share one certificate, since a reader of the folder looks only at the names."""
    enroll(names[0])
    record = record_path(fleet, names[0]).read_bytes()
    for name in names[1:]:
        record_path(fleet, name).write_bytes(record)
