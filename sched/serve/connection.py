"""uvicorn's HTTP connection, with a limit on headers and one packet for a short reply."""

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADERS = 1 << 16


class Connection(HttpToolsProtocol):
    _room = MAX_HEADERS
    """httptools would keep a request's line and headers, however long they got."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._corked = _Corked(transport)
        self.transport = cast(asyncio.Transport, self._corked)

    def data_received(self, data: Any) -> None:
        data = memoryview(data) if len(data) > self._room else data
        while data and not self.transport.is_closing():
            if not self._room:
                self.send_400_response(f"The headers are over the limit of {MAX_HEADERS} bytes.")
                return
            part, data = data[: self._room], data[self._room :]
            self._room -= len(part)
            super().data_received(part)

    def on_body(self, body: bytes) -> None:
        self._room = MAX_HEADERS
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._room = MAX_HEADERS
        self._corked.flush()
        super().on_response_complete()


class _Corked:
    """Keeps a reply's head until its body follows, which in this server it does at once.

    Sent apart, they cost a second system call here, and a second wake-up in the client.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._parts: list[bytes] = []
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        self._parts.append(data)
        if data.startswith(b"HTTP/1.1 100"):  # The client waits for it.
            self.flush()

    def flush(self) -> None:
        if self._parts:
            parts, self._parts = self._parts, []
            self._transport.writelines(parts)

    def close(self) -> None:
        if not self.is_closing():
            self.flush()
        self._transport.close()
