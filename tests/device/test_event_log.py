import json
import logging
import os
import threading
from pathlib import Path

import numpy as np

from edge_pulse_device.event_log import MAX_QUEUED_RECORDS, BackgroundHandler, as_json


def record(event="episode", **fields):
    return logging.makeLogRecord(
        {"msg": "a\nb", "levelname": "INFO", "event": event, "fields": fields}
    )


def test_any_field_gives_one_line_of_strict_json():
    fields = {"a": np.nan, "b": [-np.inf, {"c": np.nan}], "d": Path("x"), "e": "\udc80\x1b\u2028"}
    line = as_json(record(**fields, level="mine"))
    assert line.isascii()
    assert line.isprintable()
    expected = {"a": None, "b": [None, {"c": None}], "d": "x", "e": fields["e"], "level": "info"}
    assert expected.items() <= json.loads(line).items()


def test_another_librarys_record_is_a_log_event():
    event = json.loads(as_json(logging.makeLogRecord({"msg": "%d volts", "args": (48,)})))
    assert (event["event"], event["message"]) == ("log", "48 volts")


def test_a_stuck_reader_costs_old_lines_and_never_blocks_the_caller():
    reading, writing = os.pipe()
    handler = BackgroundHandler(writing, as_json)
    os.close(writing)
    total = 4 * MAX_QUEUED_RECORDS
    for number in range(total):
        handler.handle(record(number=number))

    closing = threading.Thread(target=handler.close)
    closing.start()
    with os.fdopen(reading) as pipe:
        events = [json.loads(line) for line in pipe]
    closing.join()

    numbers = [event["number"] for event in events if event["event"] == "episode"]
    lost = sum(event["lost"] for event in events if event["event"] == "log_overflow")
    assert numbers == sorted(numbers)
    assert numbers[-1] == total - 1
    assert 0 < lost == total - len(numbers)


def test_a_reader_that_has_gone_is_not_an_error(monkeypatch):
    failures = []
    monkeypatch.setattr(threading, "excepthook", failures.append)
    reading, writing = os.pipe()
    handler = BackgroundHandler(writing, as_json)
    os.close(reading)
    os.close(writing)
    handler.handle(record())
    handler.close()
    assert failures == []
