"""A process that does nothing but serve: its socket, its logs and its signals."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, NamedTuple

import structlog
import uvicorn

from clsched import Error
from clsched.log import log
from clsched.serve.access import is_loopback
from clsched.serve.app import Server
from clsched.serve.connection import Connection

BACKLOG = 2048
STOPPING = (signal.SIGINT, signal.SIGTERM)
_KEEP_ALIVE_SECONDS = 75
"""Longer than load balancers keep theirs, or they would send on connections that just closed."""


class Settings(NamedTuple):
    host: str
    port: int
    drain: int
    log_level: str
    has_token: bool


@contextlib.contextmanager
def logs(level: str) -> Iterator[None]:
    """One line an event on stderr: for reading at a terminal, and otherwise JSON."""
    processors = structlog.processors
    stamps: list[Any] = [processors.add_log_level, processors.TimeStamper("iso")]
    renderers: list[Any] = [processors.format_exc_info, processors.JSONRenderer()]
    if sys.stderr.isatty():
        # The default shows tracebacks' local variables, and so tokens and tensors.
        plain = structlog.dev.plain_traceback
        renderers = [structlog.dev.ConsoleRenderer(exception_formatter=plain, repr_native_str=True)]
    structlog.configure(
        [*stamps, *renderers],
        structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[level.upper()]),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    formatter = structlog.stdlib.ProcessorFormatter
    handler = logging.StreamHandler()
    handler.setFormatter(
        formatter(None, [formatter.remove_processors_meta, *renderers], foreign_pre_chain=stamps)
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    try:
        yield
    finally:
        structlog.reset_defaults()  # So that an error's message is the last line.


def serve_alone(server: Server, settings: Settings) -> None:
    with bound(settings) as listener:

        @contextlib.asynccontextmanager
        async def listening() -> AsyncIterator[socket.socket]:
            listener.listen(BACKLOG)
            asyncio.get_running_loop().call_soon(announce, listener.getsockname(), settings)
            yield listener

        run(server, listening, settings.drain)


def run(
    server: Server,
    listening: Callable[[], contextlib.AbstractAsyncContextManager[socket.socket]],
    drain: int,
) -> None:
    """Load, and then listen. At a signal, give unanswered requests `drain` seconds."""
    config = uvicorn.Config(
        server,
        http=Connection,
        ws="none",
        lifespan="off",  # It would turn a bad model's message into a traceback.
        backlog=BACKLOG,
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=drain + 2,
    )

    async def main() -> None:
        async with server, listening() as listener:
            web = _Draining(config, server, drain)
            # After draining, uvicorn raises the signal again, for the handler that it found.
            for number in STOPPING:
                signal.signal(number, lambda *_: setattr(web, "should_exit", True))
            relax_collector()
            await web.serve([listener])
        log("info", "stopped")

    with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        runner.run(main())


def announce(address: tuple[Any, ...], settings: Settings) -> None:
    host, port = address[:2]
    if not settings.has_token and not is_loopback(host):
        log("warning", "anyone who reaches this address can call: set CLSCHED_TOKEN")
    log("info", "listening", url=f"http://{f'[{host}]' if ':' in host else host}:{port}")


def relax_collector() -> None:
    """By default it looks through the models again and again, and through each waiting request."""
    gc.freeze()
    gc.set_threshold(20_000)


def bound(settings: Settings) -> socket.socket:
    """Before the models load, so that a port in use is told at once."""
    host, port = settings.host, settings.port
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host.strip("[]"), port))
    except OSError as error:
        listener.close()
        raise Error(f"cannot listen on {host} port {port}: {error.strerror}") from None
    return listener


class _Draining(uvicorn.Server):
    """At its own deadline, uvicorn would answer with a bare 500."""

    def __init__(self, config: uvicorn.Config, app: Server, seconds: int) -> None:
        super().__init__(config)
        self._app = app
        self._seconds = seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log("info", "draining", seconds=self._seconds)
        asyncio.get_running_loop().call_later(self._seconds, self._app.abandon_requests)
        await super().shutdown(sockets)
        self._app.abandon_requests()  # After a second Ctrl-C, some are left.
