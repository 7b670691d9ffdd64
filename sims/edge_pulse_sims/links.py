"""A real TCP link with the faults of a bad network: a bandwidth cap, delay and cuts."""

import asyncio
import contextlib
import math
import random
import socket
import struct
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass

from typing_extensions import Self

from edge_pulse.errors import EdgePulseError
from edge_pulse_sims.link_profiles import LinkProfile

_HOST = "127.0.0.1"
_MAX_CONNECTIONS = 256
_BUFFER_BYTES = 64 * 1024
# A direction sends this much of its time at once, which is also how late a timer may fire without
# costing bandwidth.
_SLICE_S = 0.01
_MIN_PIECE_BYTES = 64
_MAX_WINDOW_BYTES = 16 * 1024 * 1024


@dataclass
class _Direction:
    """One way of the link. Its connections share the bandwidth."""

    bytes_per_s: float = math.inf
    free_at: float = 0.0
    delivered_bytes: int = 0


class FaultyLink:
    """A proxy on a loopback port that reaches `host` and `port` the way `profile` describes.

    Each way, a connection holds at most 64 KiB more than is in flight, beside its sockets' buffers,
    so a fast sender is made to wait. What a connection still holds when it ends is lost. A cut
    resets both ends, and while the link is down it resets every new connection.

    `seed` fixes the times of the cuts. With `cut_every_bytes=(low, high)` the link is also cut,
    with no time down, each time a number of bytes drawn from that range has crossed it.
    """

    def __init__(
        self,
        host: str,
        port: int,
        profile: LinkProfile,
        seed: int = 0,
        cut_every_bytes: tuple[int, int] | None = None,
    ) -> None:
        if cut_every_bytes and not 0 < cut_every_bytes[0] <= cut_every_bytes[1]:
            raise EdgePulseError("cut_every_bytes must be (low, high), with 0 < low <= high")
        self._target = host, port
        self._profile = profile
        self._cut_every_bytes = cut_every_bytes
        # Separate generators, so that traffic does not move the times of the cuts.
        self._cut_times = random.Random(f"times {seed}")
        self._cut_sizes = random.Random(f"sizes {seed}")
        self._jitter = random.Random(f"jitter {seed}")
        self._bytes_until_cut = self._draw_bytes_until_cut()
        self._downlink = _Direction()
        self._uplink = _Direction()
        self._held_down = False
        self._in_cut = False
        self._connections: set[asyncio.Task[None]] = set()
        self._cutter: asyncio.Task[None] | None = None

    def __enter__(self) -> Self:
        self._listener = socket.create_server((_HOST, 0))
        _configure(self._listener)
        self.port: int = self._listener.getsockname()[1]
        self.url = f"mqtt://{_HOST}:{self.port}"
        self._loop = asyncio.new_event_loop()
        self._loop.add_reader(self._listener, self._accept)
        self._thread = threading.Thread(target=self._run, name="faulty-link", daemon=True)
        self._thread.start()
        self.set_profile(self._profile)
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    @property
    def profile(self) -> LinkProfile:
        return self._profile

    @property
    def up(self) -> bool:
        return not (self._held_down or self._in_cut)

    @property
    def bytes_down(self) -> int:
        """Bytes delivered to clients."""
        return self._downlink.delivered_bytes

    @property
    def bytes_up(self) -> int:
        """Bytes delivered to the server."""
        return self._uplink.delivered_bytes

    def cut(self) -> None:
        """Reset every connection. Clients may connect again at once."""
        self._call(self._cut)

    def set_down(self, down: bool) -> None:
        """Begin an outage, or end it."""

        def apply() -> None:
            self._held_down = down
            if down:
                self._cut()

        self._call(apply)

    def set_profile(self, profile: LinkProfile) -> None:
        """Change the link under its open connections."""

        def apply() -> None:
            self._profile = profile
            self._downlink.bytes_per_s = profile.down_bits_per_s / 8
            self._uplink.bytes_per_s = profile.up_bits_per_s / 8
            if self._cutter:
                self._cutter.cancel()
            self._in_cut = False
            self._cutter = self._loop.create_task(self._cut_at_random(profile))

        self._call(apply)

    def _call(self, function: Callable[[], None]) -> None:
        async def call() -> None:
            function()

        asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    def _run(self) -> None:
        with self._listener, contextlib.closing(self._loop) as loop:
            loop.run_forever()
            loop.remove_reader(self._listener)
            loop.run_until_complete(_cancel(asyncio.all_tasks(loop)))  # which closes their sockets

    def _cut(self) -> None:
        for connection in self._connections:
            connection.cancel()
        self._connections.clear()

    async def _cut_at_random(self, profile: LinkProfile) -> None:
        while math.isfinite(profile.mean_s_between_cuts):
            await asyncio.sleep(self._cut_times.expovariate(1 / profile.mean_s_between_cuts))
            self._in_cut = True
            self._cut()
            await asyncio.sleep(profile.cut_s)
            self._in_cut = False

    def _draw_bytes_until_cut(self) -> float:
        if self._cut_every_bytes is None:
            return math.inf
        return self._cut_sizes.randint(*self._cut_every_bytes)

    def _accept(self) -> None:
        try:
            client, _ = self._listener.accept()
        except OSError:
            return
        if not self.up or len(self._connections) >= _MAX_CONNECTIONS:
            _reset(client)
            return
        connection = self._loop.create_task(self._carry(client))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)
        connection.add_done_callback(lambda _: _reset(client))

    async def _carry(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError):
            _configure(client)
            server = await self._connect()
            pumps = [
                self._loop.create_task(self._pump(server, client, self._downlink)),
                self._loop.create_task(self._pump(client, server, self._uplink)),
            ]
            closed_by_peer = False
            try:
                done, _ = await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
                closed_by_peer = all(pump.exception() is None for pump in done)
            finally:
                try:
                    await _cancel(pumps)
                finally:
                    for end in (client, server):
                        (socket.socket.close if closed_by_peer else _reset)(end)

    async def _connect(self) -> socket.socket:
        for family, kind, _, _, address in await self._loop.getaddrinfo(
            *self._target, type=socket.SOCK_STREAM
        ):
            with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
                server = on_failure.enter_context(socket.socket(family, kind))
                _configure(server)
                await self._loop.sock_connect(server, address)
                on_failure.pop_all()
                return server
        raise ConnectionRefusedError

    async def _pump(self, source: socket.socket, sink: socket.socket, way: _Direction) -> None:
        """Carry one direction of a connection until its source closes."""
        in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()
        in_flight_bytes = 0
        delivered = asyncio.Event()

        async def transmit() -> None:
            nonlocal in_flight_bytes
            while piece := await self._loop.sock_recv(source, _piece_bytes(way)):
                start = max(way.free_at, self._loop.time() - _SLICE_S)
                way.free_at = start + len(piece) / way.bytes_per_s
                await asyncio.sleep(way.free_at - self._loop.time())
                delay_s = self._profile.delay_s + self._jitter.uniform(0, self._profile.jitter_s)
                in_flight.put_nowait((self._loop.time() + delay_s, piece))
                in_flight_bytes += len(piece)
                while in_flight_bytes >= self._window_bytes(way):
                    delivered.clear()
                    await delivered.wait()
            await in_flight.join()

        async def deliver() -> None:
            nonlocal in_flight_bytes
            while True:
                arrives_at, piece = await in_flight.get()
                await asyncio.sleep(arrives_at - self._loop.time())
                await self._send(sink, piece, way)
                in_flight_bytes -= len(piece)
                in_flight.task_done()
                delivered.set()

        tasks = [self._loop.create_task(job) for job in (transmit(), deliver())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            await _cancel(tasks)

    async def _send(self, sink: socket.socket, piece: bytes, way: _Direction) -> None:
        piece = piece[: int(min(len(piece), self._bytes_until_cut))]
        self._bytes_until_cut -= len(piece)
        last = self._bytes_until_cut == 0
        if last:
            self._bytes_until_cut = self._draw_bytes_until_cut()
        # Counted first, so that whoever has received a byte finds it counted.
        way.delivered_bytes += len(piece)
        await self._loop.sock_sendall(sink, piece)
        if last:
            self._cut()
            raise ConnectionResetError

    def _window_bytes(self, way: _Direction) -> float:
        flight_s = self._profile.delay_s + self._profile.jitter_s + _SLICE_S
        return min(way.bytes_per_s * flight_s, _MAX_WINDOW_BYTES) + _BUFFER_BYTES


async def _cancel(tasks: Collection[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _piece_bytes(way: _Direction) -> int:
    return int(max(_MIN_PIECE_BYTES, min(way.bytes_per_s * _SLICE_S, _BUFFER_BYTES)))


def _configure(end: socket.socket) -> None:
    end.setblocking(False)
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Left alone, the kernel grows these to megabytes, and the sender never feels the cap.
    end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)


def _reset(end: socket.socket) -> None:
    """Close a socket and drop what it has not sent, if it is still open."""
    with contextlib.suppress(OSError):
        end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    end.close()
