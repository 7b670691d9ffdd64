"""Probation's verdicts, over a real Subscriber and with time given by hand."""

import math
from contextlib import ExitStack, closing

import numpy as np
import pytest

from edge_pulse import Subscriber
from edge_pulse_device import kill_record
from edge_pulse_device.crash_trace import crash_in
from edge_pulse_device.falls import FallHistory, Tally, chance
from edge_pulse_device.kill_record import KillRecord
from edge_pulse_device.probation import OVERDUE_PROBATIONS, Fault, Probation
from edge_pulse_device.probation_record import Record, RecordFile
from support.paths import GOLDEN_FILES
from support.waiting import wait_until

NAN, SICK = Fault("action", "NaN"), Fault("health", "tilted")


class Rig:
    """A device with a probation of 10 s, whose releases are words."""

    def __init__(self, publisher, device, url):
        self._publisher, self._device, self._url = publisher, device, url
        self._stack = ExitStack()
        self.reboot()

    def close(self):
        self._stack.close()

    def reboot(self, duration_s=10):
        self.close()
        self.subscriber = self._stack.enter_context(Subscriber(self._device, self._url))
        file = self._stack.enter_context(closing(RecordFile(self._device / "probation")))
        self.probation = Probation(self.subscriber, duration_s, file)
        self.probation.take()

    def run(self, word, duration_s=0, fault=None):
        """Publish a word, and return the one in use after it has driven and failed."""
        version = self._publisher.publish({}, files={"word": word.encode()}).version
        self.subscriber.wait(version - 1, timeout=60)
        self.probation.take()
        self.probation.drove(duration_s)
        return self.fail(fault) if fault else self.word

    def stumble(self, word, falls, duration_s, is_exploring=False):
        """Publish a word that falls at even intervals, and return the one in use after that."""
        self.run(word)
        for _ in range(falls):
            self.probation.drove(duration_s / falls)
            if fault := self.probation.fell(is_exploring):
                return self.fail(fault)
        return self.word

    def fail(self, fault):
        self.probation.failed(fault)
        return self.word

    @property
    def word(self):
        self.probation.take()
        return self.probation.release and self.probation.release.files["word"].decode()


@pytest.fixture
def rig(publisher, device, broker):
    with closing(Rig(publisher, device, broker.url)) as rig:
        yield rig


def test_the_fallback_is_the_longest_driven_until_one_passes(rig):
    assert rig.run("alone", 1, NAN) is None
    rig.run("steady", 6)
    rig.run("one step", 0.01)
    assert rig.run("bad", 1, NAN) == "steady"
    rig.run("good", 10)
    rig.run("nearly", 9)
    rig.run("worse", 1)
    rig.reboot()
    rig.fail(NAN)
    wait_until(lambda: rig.word == "good")


def test_a_stream_of_releases_waits_now_and_then_for_one_to_pass(rig):
    for number in range(OVERDUE_PROBATIONS + 2):
        rig.run(str(number), 9 if number <= OVERDUE_PROBATIONS else 2)
    assert rig.run("next") == str(number)
    rig.probation.drove(8)
    assert rig.word == "next"
    assert rig.fail(NAN) == str(number)


def test_a_pass_belongs_to_the_content_and_no_later_fault_undoes_it(rig):
    rig.run("old", 10)
    assert rig.run("good", 6, Fault("observation", "NaN")) == "good"
    rig.run("good", 4)
    assert not rig.probation.is_running
    rig.reboot()
    assert [rig.fail(fault) for fault in (NAN, SICK, NAN)] == ["good"] * 3
    rig.reboot(duration_s=0)
    assert rig.run("unjudged", 1, NAN) == "unjudged"


def test_a_robot_that_fails_under_every_policy_costs_one_release(rig):
    rig.run("good", 10)
    assert rig.run("first", 1, SICK) == "good"
    assert rig.fail(SICK) == "good"
    assert rig.run("second", 1, SICK) == "second"
    rig.reboot()
    assert rig.run("third", 1, SICK) == "third"
    rig.probation.drove(10)  # mended
    assert rig.run("bad", 1, SICK) == "third"


def test_a_robot_that_was_never_healthy_costs_one_release(rig):
    assert rig.run("first", 1, SICK) is None
    assert rig.run("second", 1, SICK) == "second"


def test_in_a_stream_falls_are_compared_with_the_last_releases_together(rig):
    for number in range(12):  # none lasts for a probation
        assert rig.stumble(f"young {number}", 2, 1) == f"young {number}"
    for number in range(12):  # too short for a verdict, and they must not lower the bar
        assert rig.stumble(f"brief {number}", 3, 0.1) == f"brief {number}"
    assert rig.stumble("broken", 30, 1).startswith("young")


def test_only_the_release_before_counts_and_one_that_explores_may_fall(rig):
    assert rig.stumble("clumsy", 100, 11) == "clumsy"
    rig.run("good", 11)
    assert rig.stumble("clumsy again", 100, 11) == "good"
    assert rig.stumble("learning", 100, 11, is_exploring=True) == "learning"
    assert rig.stumble("learnt a little", 90, 11) == "learnt a little"


def test_power_cuts_while_it_loads_do_not_cost_a_proven_release_for_good(rig, device, no_broker):
    rig.run("good", 10)
    digest = rig.probation.release.digest
    rig.close()
    (store,) = device.glob("releases/*/default")
    (store / f"preparing-{digest[:16]}").write_bytes(b"!!!")
    for is_offered in (False, True):
        with Subscriber(device, no_broker, prepare=str) as subscriber:
            assert (subscriber.current is not None) == is_offered


def test_the_chance_is_the_binomial_tail():
    share = 1.5 * 2 / (1.5 * 2 + 30)
    tail = sum(math.comb(16, k) * share**k * (1 - share) ** (16 - k) for k in range(9, 17))
    assert chance(Tally("a", 2, 9), Tally("b", 30, 7)) == pytest.approx(tail)


@pytest.mark.parametrize("falls_per_s", [0.1, 1, 5])
def test_looking_after_every_fall_seldom_blames_a_release_for_chance(falls_per_s):
    rng, blamed = np.random.default_rng(0), 0
    for _ in range(1000):
        history = FallHistory([Tally("old", 30, rng.poisson(30 * falls_per_s))], 30)
        times = np.sort(rng.uniform(0, 30, rng.poisson(30 * falls_per_s)))
        for gap in np.diff(times, prepend=0).tolist():
            history.add("new", gap, 1)
            if history.complaint("new"):
                blamed += 1
                break
    assert blamed <= 5


def test_tallies_and_kills_of_format_1_are_read(tmp_path, monkeypatch):
    path = tmp_path / "record"
    path.write_bytes((GOLDEN_FILES / "probation-v1-tallies.json").read_bytes())
    with closing(RecordFile(path)) as file:
        assert file.record.tallies == (Tally("ab" * 32, 30.5, 2),)
    (tmp_path / "boot").write_text("a boot\n")
    monkeypatch.setattr(kill_record, "BOOT_ID", tmp_path / "boot")
    monkeypatch.setattr(kill_record, "VMSTAT", tmp_path / "none")
    path.write_bytes((GOLDEN_FILES / "kills-v1.json").read_bytes())
    assert KillRecord(path).kill.version == 7


def test_the_files_of_format_1_are_read_and_a_damaged_one_is_survived(tmp_path):
    record, path = Record(1, ("ab" * 32,), "cd" * 32, 2.5, True), tmp_path / "probation"
    path.write_bytes(b'{"passed": ["\xff')
    with closing(RecordFile(path)) as file:
        assert file.record == Record()
        file.keep(record)
    assert path.read_bytes() == (GOLDEN_FILES / "probation-v1.json").read_bytes()
    with closing(RecordFile(path)) as file:
        assert file.record == record
    assert crash_in((GOLDEN_FILES / "crash-v1.txt").read_text())[:2] == (12, "ab" * 32)
