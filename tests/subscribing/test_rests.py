import threading

from edge_pulse.subscribing import rests


def test_background_work_waits_from_before_a_tick_until_the_next_rest(monkeypatch):
    now = 0.0
    monkeypatch.setattr(rests, "monotonic", lambda: now)
    monkeypatch.setattr(rests, "_LONGEST_TICK_S", 1000)
    loop = rests.Rests()
    loop.wait()  # no loop has spoken
    loop.begin(0.02)
    loop.wait()
    now = 0.015
    waiter = threading.Thread(target=loop.wait, daemon=True)
    waiter.start()
    waiter.join(0.05)
    assert waiter.is_alive()
    loop.begin(0.001)  # too short to keep to
    waiter.join(60)
    assert not waiter.is_alive()
    now = 0.016
    loop.wait()
    loop.begin(0.02)
    now = 2000.0  # the loop has stopped
    loop.wait()
