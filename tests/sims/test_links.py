import contextlib
import dataclasses
import math
import random
import socket
import threading
import time

import pytest

from edge_pulse.errors import EdgePulseError
from edge_pulse_sims.link_profiles import PROFILES, LinkProfile
from edge_pulse_sims.links import FaultyLink

FAST = LinkProfile("fast", math.inf, math.inf)
TIMEOUT_S = 30


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(TIMEOUT_S)
        yield listener


def link_to(server, profile=FAST, **options):
    return FaultyLink(*server.getsockname(), profile, **options)


@contextlib.contextmanager
def connected(link, server):
    with socket.create_connection(("127.0.0.1", link.port), TIMEOUT_S) as near:
        far, _ = server.accept()
        with far:
            far.settimeout(TIMEOUT_S)
            yield near, far


def read_to_end(end):
    received = bytearray()
    with contextlib.suppress(ConnectionResetError):
        while piece := end.recv(1 << 16):
            received += piece
    return bytes(received)


def send_and_close(end, data):
    def send():
        with contextlib.suppress(OSError):
            end.sendall(data)
            end.shutdown(socket.SHUT_WR)

    threading.Thread(target=send, daemon=True).start()


def is_refused(link):
    try:
        with socket.create_connection(("127.0.0.1", link.port), TIMEOUT_S) as near:
            return read_to_end(near) == b""
    except ConnectionResetError:
        return True


def test_bytes_arrive_whole_and_in_order_despite_jitter_and_are_counted(server):
    data = random.Random(0).randbytes(1_000_000)
    profile = LinkProfile("jittery", 80e6, 80e6, delay_s=0.005, jitter_s=0.02)
    with link_to(server, profile) as link, connected(link, server) as (near, far):
        near.sendall(b"hello")
        assert far.recv(5) == b"hello"
        send_and_close(far, data)
        assert read_to_end(near) == data
        assert (link.bytes_down, link.bytes_up) == (len(data), 5)


# Load can only slow a link, so these lower bounds hold on any machine.
@pytest.mark.parametrize(
    ("profile", "upward"),
    [
        (LinkProfile("narrow down", 400e3, math.inf), False),
        (LinkProfile("narrow up", math.inf, 400e3), True),
        (LinkProfile("far", math.inf, math.inf, delay_s=0.4), False),
    ],
)
def test_the_link_is_never_faster_than_its_profile(server, profile, upward):
    with link_to(server) as link, connected(link, server) as (near, far):
        link.set_profile(profile)
        sender, receiver = (near, far) if upward else (far, near)
        started = time.monotonic()
        send_and_close(sender, bytes(20_000))
        assert len(read_to_end(receiver)) == 20_000
        assert time.monotonic() - started > 0.38


@pytest.mark.parametrize("profile", [FAST, LinkProfile("narrow", 64e3, 64e3)])
def test_a_fast_sender_is_made_to_wait(server, profile):
    with link_to(server, profile) as link, connected(link, server) as (_, far):
        far.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
        far.settimeout(0.5)
        with pytest.raises(TimeoutError):
            far.sendall(bytes(24_000_000))


def test_a_closed_connections_backlog_does_not_reach_or_delay_the_next(server):
    with link_to(server, LinkProfile("narrow", 8e3, 8e3)) as link:
        with connected(link, server) as (near, far):
            far.sendall(bytes(100_000))  # 100 s of this link
            near.recv(1)
        with connected(link, server) as (near, far):
            send_and_close(far, b"fresh")
            assert read_to_end(near) == b"fresh"


def test_a_cut_ends_both_sides_and_allows_a_new_connection(server):
    with link_to(server) as link:
        for _ in range(2):
            with connected(link, server) as (near, far):
                near.sendall(b"x")
                assert far.recv(1) == b"x"
                link.cut()
                assert read_to_end(near) == read_to_end(far) == b""
                assert link.up


def test_an_outage_refuses_connections_until_it_ends(server):
    with link_to(server) as link:
        with connected(link, server) as (near, _):
            link.set_down(True)
            assert read_to_end(near) == b""
        assert not link.up
        assert is_refused(link)
        link.set_down(False)
        with connected(link, server) as (near, far):
            send_and_close(far, b"back")
            assert read_to_end(near) == b"back"


def test_the_profile_cuts_the_link_by_itself(server):
    with link_to(server) as link, connected(link, server) as (near, _):
        link.set_profile(dataclasses.replace(FAST, mean_s_between_cuts=0.05, cut_s=600))
        assert read_to_end(near) == b""
        assert not link.up
        link.set_profile(FAST)
        assert link.up


def test_the_seed_fixes_where_cuts_by_bytes_fall(server):
    def bytes_per_connection(seed):
        sizes = []
        with link_to(server, seed=seed, cut_every_bytes=(1000, 9000)) as link:
            for _ in range(4):
                before = link.bytes_down
                with connected(link, server) as (near, far):
                    far.sendall(bytes(10_000))
                    assert len(read_to_end(near)) < 10_000
                sizes.append(link.bytes_down - before)
        return sizes

    sizes = bytes_per_connection(1)
    assert all(1000 <= size <= 9000 for size in sizes)
    assert sizes == bytes_per_connection(1) != bytes_per_connection(2)


def test_an_unreachable_server_resets_the_client():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with link_to(not_listening) as link:
            assert is_refused(link)


def test_leaving_the_link_ends_its_connections(server):
    with contextlib.ExitStack() as ends:
        with link_to(server) as link:
            near, far = ends.enter_context(connected(link, server))
        assert read_to_end(near) == read_to_end(far) == b""


@pytest.mark.parametrize("change", [{"up_bits_per_s": 0}, {"delay_s": -1}, {"cut_s": math.nan}])
def test_an_impossible_profile_is_refused_by_field(change):
    with pytest.raises(EdgePulseError, match=next(iter(change))):
        dataclasses.replace(PROFILES["lte"], **change)
