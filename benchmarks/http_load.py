"""Clients that each send one request over and over. They cost little, as they share the cores."""

import contextlib
import json
import select
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.samples import Arrays, relative_error

_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Exchange:
    request: bytes
    expected: Sequence[np.ndarray]

    @staticmethod
    def of(model: str, inputs: Arrays, expected: Sequence[np.ndarray]) -> Exchange:
        from tritonclient import http

        tensors = [
            http.InferInput(name, a.shape, http.np_to_triton_dtype(a.dtype)).set_data_from_numpy(a)
            for name, a in inputs.items()
        ]
        body, json_length = http.InferenceServerClient.generate_request_body(tensors)
        head = (
            f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: 127.0.0.1\r\n"
            f"Inference-Header-Content-Length: {json_length}\r\n"
            f"Content-Length: {len(body)}\r\n\r\n"
        )
        return Exchange(head.encode() + body, expected)

    def check(self, body: bytes) -> None:
        offset = len(body) - sum(array.nbytes for array in self.expected)
        for tensor, want in zip(json.loads(body[:offset])["outputs"], self.expected, strict=True):
            got = np.ndarray(tensor["shape"], want.dtype, body, offset)
            offset += got.nbytes
            if (error := relative_error(got, want)) > _TOLERANCE:
                raise SystemExit(f"an answer is wrong: its relative error is {error:.1e}")


class _Client:
    def __init__(self, port: int, exchange: Exchange) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.exchange = exchange
        self.bodies: set[bytes] = set()
        self._received = b""
        self.sent = 0.0

    def send(self) -> None:
        self.sent = time.perf_counter()
        self.socket.sendall(self.exchange.request)

    def receive(self) -> bool:
        """Whether the answer is complete."""
        if not (part := self.socket.recv(1 << 16)):
            raise SystemExit("the server closed a connection")
        self._received += part
        head, ended, body = self._received.partition(b"\r\n\r\n")
        if not ended or len(body) < int(head.split(b"\ncontent-length:")[1].split(b"\r")[0]):
            return False
        if not head.startswith(b"HTTP/1.1 200"):
            raise SystemExit(f"a request failed: {self._received!r}")
        self.bodies.add(body)
        self._received = b""
        return True


def load(port: int, exchanges: Sequence[Exchange], seconds: float) -> tuple[float, list[float]]:
    """The rate and latencies, with a client for each exchange. Checks every answer."""
    with contextlib.ExitStack() as stack:
        poller, clients, latencies = select.poll(), {}, []
        for exchange in exchanges:
            client = _Client(port, exchange)
            clients[stack.enter_context(client.socket).fileno()] = client
            poller.register(client.socket, select.POLLIN)
        start, busy = time.perf_counter(), len(clients)
        for client in clients.values():
            client.send()
        while busy:
            for descriptor, _ in poller.poll():
                if (client := clients[descriptor]).receive():
                    now = time.perf_counter()
                    latencies.append(now - client.sent)
                    if now - start < seconds:
                        client.send()
                    else:
                        busy -= 1
        elapsed = time.perf_counter() - start
    for client in clients.values():
        for body in client.bodies:
            client.exchange.check(body)
    return len(latencies) / elapsed, latencies
