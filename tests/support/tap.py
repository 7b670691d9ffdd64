"""A loopback proxy that notes every MQTT message on one client's link."""

import socket
import threading
from contextlib import suppress
from typing import NamedTuple

from support.lossy_mqtt import LossyMqtt, _read_packet


class Seen(NamedTuple):
    topic: str  # below the channel's
    packet_bytes: int
    kind: int  # of edge-pulse message


class Tap(LossyMqtt):
    """Its clients must speak MQTT 3.1.1, whose messages have no properties to skip."""

    def __init__(self, broker_port):
        super().__init__(broker_port)
        self.down, self.up = [], []

    def _serve(self, client):
        with suppress(OSError), client, socket.socket() as broker:
            broker.connect(("127.0.0.1", self._broker_port))
            threading.Thread(target=_relay, args=(client, broker, self.up), daemon=True).start()
            _relay(broker, client, self.down)


def _relay(source, sink, seen):
    with suppress(OSError), source.makefile("rb") as packets:
        while packet := _read_packet(packets):
            if packet[0] >> 4 == 3:
                start = next(i for i in range(1, 5) if packet[i] < 0x80) + 3
                end = start + int.from_bytes(packet[start - 2 : start], "big")
                payload = packet[end + (2 if packet[0] & 6 else 0) :]
                topic = packet[start:end].decode().split("/", 3)[3]
                seen.append(Seen(topic, len(packet), payload[1]))
            sink.sendall(packet)
        sink.shutdown(socket.SHUT_RDWR)
