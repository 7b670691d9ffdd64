"""A loopback proxy that notes what MQTT 3.1.1 clients ask of a broker."""

import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from support.lossy_mqtt import LossyMqtt, _copy, _read_packet

CONNECT, PUBLISH, SUBSCRIBE, UNSUBSCRIBE = 1, 3, 8, 10
BAD_VERSION = bytes([0x20, 2, 0, 1])


class Published(NamedTuple):
    topic: str
    qos: int
    is_retained: bool
    packet_bytes: int


@dataclass
class Session:
    protocol: int  # 4 is MQTT 3.1.1. Of MQTT 5, nothing more is noted
    client_id: str = ""
    published: list = field(default_factory=list)
    subscribes: list = field(default_factory=list)  # the filters of each request
    unsubscribes: list = field(default_factory=list)
    subscriptions: set = field(default_factory=set)
    most_subscriptions: int = 0
    has_ended: bool = False

    def note(self, packet):
        kind, body = packet[0] >> 4, _body(packet)
        if kind == CONNECT:
            self.client_id = _text(body[10:])
        elif kind == PUBLISH:
            qos, is_retained = packet[0] >> 1 & 3, bool(packet[0] & 1)
            self.published.append(Published(_text(body), qos, is_retained, len(packet)))
        elif kind == SUBSCRIBE:
            self.subscribes.append(_filters(body[2:], option_bytes=1))
            self.subscriptions.update(self.subscribes[-1])
            self.most_subscriptions = max(self.most_subscriptions, len(self.subscriptions))
        elif kind == UNSUBSCRIBE:
            self.unsubscribes.append(_filters(body[2:], option_bytes=0))
            self.subscriptions.difference_update(self.unsubscribes[-1])


class Recorder(LossyMqtt):
    def __init__(self, broker_port, refuses_mqtt5=False):
        super().__init__(broker_port)
        self._refuses_mqtt5 = refuses_mqtt5
        self.sessions = []

    def _serve(self, client):
        with suppress(OSError), client, socket.socket() as broker, client.makefile("rb") as packets:
            if not (packet := _read_packet(packets)):
                return
            self.sessions.append(session := Session(protocol=_body(packet)[6]))
            if self._refuses_mqtt5 and session.protocol == 5:
                client.sendall(BAD_VERSION)
                return
            try:
                broker.connect(("127.0.0.1", self._broker_port))
                threading.Thread(target=_copy, args=(broker, client), daemon=True).start()
                while packet:
                    if session.protocol == 4:
                        session.note(packet)
                    self._forward(packet, broker)
                    packet = _read_packet(packets)
                broker.shutdown(socket.SHUT_RDWR)
            finally:
                session.has_ended = True

    def _forward(self, packet, broker):
        broker.sendall(packet)


def _body(packet):
    return packet[next(i for i in range(1, 5) if packet[i] < 0x80) + 1 :]


def _text(data):
    return data[2 : 2 + int.from_bytes(data[:2], "big")].decode()


def _filters(data, option_bytes):
    filters = []
    while data:
        filters.append(_text(data))
        data = data[2 + len(filters[-1].encode()) + option_bytes :]
    return filters
