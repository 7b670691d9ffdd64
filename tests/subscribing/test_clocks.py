import time

import pytest

from edge_pulse import Publisher, Subscriber
from support.models import model, same_bits


def test_updates_work_when_the_clock_jumps_between_1970_and_2099(fleet, enroll, broker):
    with Publisher(fleet, broker.url) as publisher, Subscriber(enroll("r"), broker.url) as sub:
        for version, seconds in enumerate([0, 4_070_908_800, 0]):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(time, "time", lambda seconds=seconds: float(seconds))
                patch.setattr(time, "time_ns", lambda seconds=seconds: seconds * 10**9)
                publisher.publish(model(seed=version))
                assert same_bits(sub.wait(version, 60).weights, model(seed=version))
