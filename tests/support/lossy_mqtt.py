"""A loopback proxy that loses, repeats and reorders the messages that a broker delivers."""

import random
import socket
import threading
from collections import Counter
from contextlib import suppress

PUBLISH_AT_QOS_0 = 0x30


class LossyMqtt:
    def __init__(self, broker_port, seed=0, loss=0.0, repeat=0.0, reorder=0.0):
        self._broker_port, self._rng = broker_port, random.Random(seed)
        self.loss, self._repeat, self._reorder = loss, repeat, reorder
        self.faults = Counter()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"mqtt://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        with suppress(OSError), client, socket.socket() as broker:
            broker.connect(("127.0.0.1", self._broker_port))
            threading.Thread(target=_copy, args=(client, broker), daemon=True).start()
            overtaken = []
            with broker.makefile("rb") as packets:
                while packet := _read_packet(packets):
                    if packet[0] & 0xF6 != PUBLISH_AT_QOS_0:
                        client.sendall(packet)
                    elif self._happens("reordered", self._reorder):
                        overtaken.append(packet)
                    elif not self._happens("lost", self.loss):
                        copies = 1 + self._happens("repeated", self._repeat)
                        client.sendall(packet * copies + b"".join(reversed(overtaken)))
                        overtaken = []

    def _happens(self, fault, chance):
        happens = self._rng.random() < chance
        self.faults[fault] += happens
        return happens


def _copy(source, sink):
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_RDWR)


def _read_packet(stream):
    packet, length = stream.read(1), 0
    for shift in range(0, 28, 7):
        byte = stream.read(1)
        if not byte:
            return None
        packet, length = packet + byte, length | (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            break
    return packet + stream.read(length)
