"""Reads the library's events from pytest's captured log."""


def events_in(caplog, event):
    return [record for record in caplog.records if getattr(record, "event", "") == event]


def brokers_in(caplog, event):
    """The address that each such event names, in order."""
    return [record.fields["broker"] for record in events_in(caplog, event)]
