"""Reads requests' bodies within limits, and interrupts those whose clients stall or leave."""

import asyncio
import time
import zlib
from collections.abc import Mapping
from types import TracebackType

from starlette.types import Receive

from clsched.serve.replies import GONE, Refused

PAUSE_SECONDS = 30.0
"""The longest silence within a body."""
BODIES_HELD = 16
"""All unanswered requests together may hold as much as this many of the largest bodies."""
_ROUND_SECONDS = 0.02
_PIECE = 1 << 20
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Calls:
    """The unanswered requests.

    A timer and a listening task for each would cost as much as all else that a small request
    needs. So one timer does the rounds, and only requests that outlast one get a listener.
    """

    def __init__(self, max_body: int) -> None:
        self.max_body = max_body
        self.held = 0
        self.open: set[Call] = set()
        self._timer: asyncio.TimerHandle | None = None

    def add(self, call: Call) -> None:
        self.open.add(call)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_ROUND_SECONDS, self._round)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _round(self) -> None:
        self._timer, now = None, time.monotonic()
        for call in self.open:
            call.visit(now)
        if self.open:
            self._timer = asyncio.get_running_loop().call_later(_ROUND_SECONDS, self._round)


class Call:
    """Within `with Call(...)`, a client that stalls or leaves raises `Refused`."""

    def __init__(self, calls: Calls, receive: Receive, limit: int | None = None) -> None:
        self._calls = calls
        self._limit = limit or calls.max_body
        self._receive = receive
        self._held = 0
        self._reading = True
        self._heard = time.monotonic()
        """When the last part of the body came."""
        self._listener: asyncio.Task[None] | None = None
        self._cause: Refused | None = None
        task = asyncio.current_task()
        assert task
        self._task = task

    def __enter__(self) -> Call:
        self._calls.add(self)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self._calls.open.remove(self)
        self._calls.held -= self._held
        if self._listener:
            self._listener.cancel()
        if self._cause and self._task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise self._cause from None

    async def body(self, headers: Mapping[bytes, bytes]) -> bytes | bytearray:
        """All of it, decompressed."""
        self._check_size(length_in(headers, b"content-length") or 0)
        inflater = _inflater(headers) if b"content-encoding" in headers else None
        body, received, more = bytearray(), 0, True
        while more:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise Refused(GONE, "the client left")
            part, more = message.get("body", b""), message.get("more_body", False)
            self._heard = time.monotonic()
            received += len(part)
            if inflater:
                self._check_size(received)
                await self._inflate(inflater, part, body)
                continue
            self._hold(len(part))
            if not more and not body:
                body = part
            else:
                body += part
        if inflater and not inflater.eof:
            raise Refused(400, "the compressed body is cut short")
        self._reading = False
        return body

    def visit(self, now: float) -> None:
        silence = now - self._heard
        if self._reading and silence > PAUSE_SECONDS:
            self.interrupt(Refused(408, f"the body paused for more than {PAUSE_SECONDS:g} s"))
        elif not self._reading and not self._listener and silence > _ROUND_SECONDS:
            self._listener = asyncio.create_task(self._listen())

    async def _listen(self) -> None:
        if (await self._receive())["type"] == "http.disconnect":
            self.interrupt(Refused(GONE, "the client left"))

    def interrupt(self, cause: Refused) -> None:
        if not self._cause:
            self._cause = cause
            self._task.cancel()

    async def _inflate(self, inflater: zlib._Decompress, part: bytes, body: bytearray) -> None:
        while True:
            try:
                piece = inflater.decompress(part, _PIECE)
            except zlib.error as error:
                raise Refused(400, f"the body is not gzip or zlib data ({error})") from None
            if inflater.unused_data:
                raise Refused(400, "the body goes on after the end of its compressed data")
            self._hold(len(piece))
            body += piece
            if len(piece) < _PIECE:
                return
            part = inflater.unconsumed_tail
            await asyncio.sleep(0)

    def _hold(self, size: int) -> None:
        calls = self._calls
        self._check_size(self._held + size)
        if calls.held + size > BODIES_HELD * calls.max_body:
            raise Refused(503, "the server holds too many requests' bodies. Try again later")
        self._held += size
        calls.held += size

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            limit = f"the limit of {self._limit} bytes"
            raise Refused(413, f"the body, as sent or decompressed, is over {limit}")


def length_in(headers: Mapping[bytes, bytes], name: bytes) -> int | None:
    if (text := headers.get(name)) is None:
        return None
    if not text.isdigit() or len(text) > 20:
        raise Refused(400, f"{name.decode().title()} must be a number of bytes")
    return int(text)


def _inflater(headers: Mapping[bytes, bytes]) -> zlib._Decompress | None:
    encoding = headers[b"content-encoding"].decode("latin-1").lower()
    if encoding in ("gzip", "x-gzip", "deflate"):
        return zlib.decompressobj(_GZIP_OR_ZLIB)
    if encoding in ("", "identity"):
        return None
    raise Refused(415, f"the Content-Encoding must be gzip or deflate, not {encoding!r}")
