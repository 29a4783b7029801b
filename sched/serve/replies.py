"""What the server answers, and with which status."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from starlette.exceptions import HTTPException
from starlette.types import Send

from clsched import DeviceError, EngineClosed, Error, InputError, Overloaded

type Header = tuple[bytes, bytes]

GONE = 499
"""nginx's status for a client that left. It shows only in metrics and logs."""
_STATUSES = {InputError: 400, Overloaded: 429, DeviceError: 503, EngineClosed: 503}
_RETRY = (b"retry-after", b"1")
_ADVICE = {401: [(b"www-authenticate", b"Bearer")], 429: [_RETRY], 503: [_RETRY]}
_LONGEST_MESSAGE = 2000


class Refused(Error):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status = status

    def __str__(self) -> str:
        return str(self.args[1])


class Reply(NamedTuple):
    body: bytes
    status: int = 200
    headers: Sequence[Header] = ()
    media_type: bytes = b"application/json"

    async def to(self, send: Send) -> None:
        length = (b"content-length", b"%d" % len(self.body))
        headers = [(b"content-type", self.media_type), length, *self.headers]
        await send({"type": "http.response.start", "status": self.status, "headers": headers})
        await send({"type": "http.response.body", "body": self.body})


def json_reply(content: object, status: int = 200, headers: Sequence[Header] = ()) -> Reply:
    return Reply(msgspec.json.encode(content), status, headers)


def error_reply(error: Exception) -> Reply:
    if isinstance(error, HTTPException):
        headers = [(k.lower().encode(), v.encode()) for k, v in (error.headers or {}).items()]
        return json_reply({"error": error.detail}, error.status_code, headers)
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 500)
    if isinstance(error, Refused):
        status = error.status
    message = str(error) if isinstance(error, Error) else "internal error: see the server's log"
    message = message[:_LONGEST_MESSAGE].encode(errors="replace").decode()
    return json_reply({"error": message}, status, _ADVICE.get(status, ()))
