"""A loopback proxy that announces MQTT 5 limits, and drops whoever breaks one, as HiveMQ does."""

import socket
import threading
import time
from contextlib import suppress

from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from support.lossy_mqtt import LossyMqtt, _read_packet
from support.recorder import PUBLISH, SUBSCRIBE, _body, _filters

CONNACK, PUBACK = 2, 4


class StrictMqtt(LossyMqtt):
    """`limits` are CONNACK's properties, by paho's names."""

    def __init__(self, broker_port, **limits):
        super().__init__(broker_port)
        self._limits, properties = limits, Properties(PacketTypes.CONNACK)
        for name, value in limits.items():
            setattr(properties, name, value)
        body = bytes(2) + properties.pack()
        self._connack = bytes([CONNACK << 4, len(body)]) + body
        self.broken, self.retained_at, self.sessions = [], [], 0

    def _serve(self, client):
        in_flight = []
        with suppress(OSError), client, socket.socket() as broker, client.makefile("rb") as packets:
            broker.connect(("127.0.0.1", self._broker_port))
            threading.Thread(
                target=self._answer, args=(broker, client, in_flight), daemon=True
            ).start()
            client.settimeout(1.5 * self._limits.get("ServerKeepAlive", 600))
            try:
                while packet := _read_packet(packets):
                    if limit := self._broken_by(packet, in_flight):
                        self.broken.append(limit)
                        break
                    broker.sendall(packet)
            except TimeoutError:
                self.broken.append("ServerKeepAlive")
            broker.shutdown(socket.SHUT_RDWR)

    def _broken_by(self, packet, in_flight):
        kind, used = packet[0] >> 4, {"MaximumPacketSize": len(packet)}
        if kind == PUBLISH:
            qos, is_retained = packet[0] >> 1 & 3, packet[0] & 1
            in_flight += [None] * qos
            self.retained_at += [time.monotonic()] * is_retained
            used |= {"ReceiveMaximum": len(in_flight), "MaximumQoS": qos}
            used["RetainAvailable"] = is_retained
        elif kind == SUBSCRIBE:
            used["WildcardSubscriptionAvailable"] = "+" in "".join(_filters(_body(packet)[3:], 1))
        return next((name for name, most in self._limits.items() if used.get(name, 0) > most), None)

    def _answer(self, broker, client, in_flight):
        with suppress(OSError), broker.makefile("rb") as packets:
            while packet := _read_packet(packets):
                if packet[0] >> 4 == CONNACK:
                    packet, self.sessions = self._connack, self.sessions + 1
                elif packet[0] >> 4 == PUBACK:
                    time.sleep(0.003)  # so that a client that does not wait gets ahead
                    in_flight.pop()
                client.sendall(packet)
