import itertools
import threading
from types import SimpleNamespace

import pytest

from edge_pulse import worker
from edge_pulse.errors import StoreError


@pytest.mark.parametrize("kind", [StoreError, ZeroDivisionError])
def test_an_error_that_recurs_is_logged_each_minute_with_its_count(monkeypatch, caplog, kind):
    def turn():
        if next(turns) == 65:
            running.stopping.set()
            done.set()
        else:
            raise kind("it is broken")

    turns, seconds, done = itertools.count(), itertools.count(step=2), threading.Event()
    monkeypatch.setattr(worker, "_RETRY_S", 0)
    monkeypatch.setattr(worker, "time", SimpleNamespace(monotonic=lambda: next(seconds)))
    running = worker.Worker("the test", turn)
    running.start()
    assert done.wait(60)
    first, *later = caplog.messages
    assert "it is broken" in first
    assert later == [f"{first} (31 times so far)", f"{first} (61 times so far)"]
