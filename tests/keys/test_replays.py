"""A broker that repeats what was really signed, or holds it back."""

from random import Random

from edge_pulse.keys.folders import load_device
from edge_pulse.protocol.actions import Publish
from edge_pulse.protocol.messages import Head
from edge_pulse.protocol.reports import Answer, Farewell, Report, ReportBody
from edge_pulse.protocol.topics import Topics
from edge_pulse.protocol.wire import Wire, kind_of
from edge_pulse.trust.credentials import unpack
from edge_pulse_sims.link_profiles import LinkProfile
from edge_pulse_sims.simulator.workload import Training
from edge_pulse_sims.simulator.world import World
from support.waiting import wait_until

LINK = LinkProfile("good", 1e7, 1e7, delay_s=0.01)


def test_a_broker_that_withholds_updates_and_replays_old_ones_makes_the_device_stale():
    with World(seed=0, encrypt=True) as world:
        training, seen, device = Training(0, 200, 0.1), [], world.add_device(LINK)
        device.link.drop = lambda topic, payload: seen.append(Publish(topic, payload))
        world.publisher.publish(training.update())
        world.clock.run(400)
        assert {Head, Answer} <= {kind_of(message.payload) for message in seen}
        assert not world.notices("stale")

        old = {message.payload for message in seen}
        device.link.drop = lambda _, payload: payload not in old
        world.publisher.publish(training.update())
        received = device.link.bytes_down
        for _ in range(31):
            for message in seen:
                world.broker.publish(message)
            world.clock.run(10)
        assert device.link.bytes_down - received > 31 * sum(map(len, old))
        assert device.core.reporter.is_stale and len(world.notices("stale")) == 1
        assert device.current.version == 1

        device.link.drop = lambda *_: False
        world.clock.run(120)
        assert (device.current.version, device.core.reporter.is_stale) == (2, False)


def test_a_replayed_report_or_will_changes_nothing_across_restarts(site, enroll, query):
    folder, publisher = enroll("arm"), site.publisher()
    identity, topic = load_device(folder), site.topics.from_device("arm")
    wire = Wire(identity.fleet, "default", identity.signing_key, Random(0))

    def stored():
        tables = ("devices", "tallies", "events")
        return [query(f"SELECT * FROM {table}", "reports.sqlite") for table in tables]

    def run_an_episode(arm, total_reward):
        arm.report_episode(arm.wait(timeout=30), total_reward)
        found = f"SELECT 1 FROM tallies WHERE mean_return = {total_reward}"
        wait_until(lambda: query(found, "reports.sqlite"))

    site.publish(publisher, 1)
    with site.device(folder) as arm:
        run_an_episode(arm, 1.0)
    arm = site.device(folder)
    run_an_episode(arm, 2.0)
    publisher.close()
    reports = [payload for _, payload in site.recorder.of_kind(Report)]
    arm.close()  # unheard, so that it stays online in the record
    before = stored()
    [(sequence, instance)] = query("SELECT sequence, instance FROM devices", "reports.sqlite")
    opened = {payload: unpack(Report, payload[2:-64]) for payload in reports}
    heard = [p for p, r in opened.items() if r.instance != instance or r.sequence <= sequence]
    first = opened[reports[0]]
    # Signatures are deterministic, so these equal the wills of earlier connections.
    wills = [Farewell(identity.certificate, first.instance, first.connection)]
    wills.append(Farewell(identity.certificate, instance, 0))
    assert first.instance != instance and len(heard) >= 3

    for payloads in ([*heard[1:], *map(wire.seal, wills), heard[0]][-8:], heard[::-1][-8:]):
        start = len(site.recorder.messages)
        with site.publisher():
            wait_until(lambda: site.recorder.of_kind(Head, start))  # noqa: B023
            for payload in payloads:
                site.recorder.send(topic, payload)
            answered = is_answer_to(first)
            wait_until(lambda: any(map(answered, site.recorder.of_kind(Answer, start))))  # noqa: B023
        assert stored() == before


def is_answer_to(report):
    def matches(message):
        answer = unpack(Answer, message[1][2:-64])
        return (answer.instance, answer.sequence) == (report.instance, report.sequence)

    return matches


def test_a_run_number_at_the_limit_does_not_silence_a_name_for_good(site, enroll, query):
    """A stolen device could send one, and a stolen signing key could talk a device into it."""
    folder, publisher = enroll("arm"), site.publisher()
    identity = load_device(folder)
    wire = Wire(identity.fleet, "default", identity.signing_key, Random(0))
    site.publish(publisher, 1)
    wait_until(lambda: site.recorder.of_kind(Head))
    report = Report(
        identity.certificate, b"x", 2**52, 1, 1, 1, True, False, wire.seal_report_body(ReportBody())
    )
    site.recorder.send(site.topics.from_device("arm"), wire.seal(report))
    site.device(folder)
    wait_until(lambda: query("SELECT 1 FROM devices WHERE held_version = 1", "reports.sqlite"))


def test_a_pin_that_is_moved_to_another_device_does_nothing():
    with World(seed=0) as world:
        training, seen = Training(0, 200, 0.1), []
        pinned, other = world.add_device(LINK), world.add_device(LINK)
        for _ in range(2):
            newest = world.publisher.publish(training.update())
            world.converge()
        pinned.link.drop = lambda _, payload: seen.append(payload)
        world.folder.command(lambda c: c.assign("device", [pinned.name], c.content(1)))
        world.converge()
        assert pinned.current.digest != newest.digest.hex()
        for payload in seen:
            other.on_message(
                Topics(other.identity.fleet.id, "default").to_device(other.name), payload
            )
        world.clock.run(30)
        assert [version for _, version in other.activations] == [1, 2]
