"""Several processes on one port, each with its own engines and its own share of the cores."""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.context import SpawnProcess

from clsched import Error
from clsched.serve import process
from clsched.serve.app import Server
from clsched.serve.team import Team


def supervise(make: Callable[[], Server], settings: process.Settings, count: int) -> None:
    """Pass on signals. If a worker ends unasked, the others drain, and this raises."""
    cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
    if count > len(cores):
        raise Error(f"{count} workers need Linux, and a core each")
    context = multiprocessing.get_context("spawn")
    workers: list[SpawnProcess] = []
    pipes: list[Connection] = []
    signals: list[int] = []

    def stop(number: int, _: object) -> None:
        for pid in (worker.pid for worker in workers if worker.pid and worker.is_alive()):
            os.kill(pid, number if signals else signal.SIGTERM)
        signals.append(number)

    with process.bound(settings) as reserved, tempfile.TemporaryDirectory() as folder:
        sockets = [os.path.join(folder, str(number)) for number in range(count)]
        try:
            for number in range(count):
                pipe, far = context.Pipe()
                worker = context.Process(target=_work, args=[make, settings, sockets, number, far])
                share = cores[number * len(cores) // count : (number + 1) * len(cores) // count]
                with far, _on_cores(share):
                    worker.start()
                workers.append(worker)
                pipes.append(pipe)
            for number in process.STOPPING:
                signal.signal(number, stop)
            with contextlib.suppress(EOFError, ConnectionError):
                _open_port(reserved, pipes, settings)
                wait([worker.sentinel for worker in workers])
        finally:
            for worker in workers:
                worker.terminate()
            for worker in workers:
                worker.join()
    codes = [worker.exitcode for worker in workers]
    if not signals or not set(codes) <= {0, -signal.SIGTERM}:
        raise Error(f"a worker ended unasked. Their exit codes were {codes}")


@contextlib.contextmanager
def _on_cores(cores: Sequence[int]) -> Iterator[None]:
    """A child inherits them before its libraries count cores and start threads.

    Threads that pass the interpreter's lock from core to core lose half their speed.
    """
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _open_port(
    reserved: socket.socket, pipes: Sequence[Connection], settings: process.Settings
) -> None:
    """Once all have loaded, give each a socket. Linux spreads connections over them."""
    for pipe in pipes:
        if error := pipe.recv():
            raise error
    address, family = reserved.getsockname(), reserved.family
    reserved.listen()  # Fails if another server took the port meanwhile. Ours would share it.
    reserved.close()
    for pipe in pipes:
        with socket.create_server(
            address, family=family, backlog=process.BACKLOG, reuse_port=True
        ) as listener:
            pipe.send(listener)
    for pipe in pipes:
        pipe.recv()
    process.announce(address, settings)


def _work(
    make: Callable[[], Server],
    settings: process.Settings,
    sockets: Sequence[str],
    number: int,
    pipe: Connection,
) -> None:
    os.setpgrp()  # Ctrl-C must come once, from the parent, since a second one ends the draining.
    server = make()

    def orphaned() -> None:
        asyncio.get_running_loop().remove_reader(pipe.fileno())
        signal.raise_signal(signal.SIGTERM)

    @contextlib.asynccontextmanager
    async def listening() -> AsyncIterator[socket.socket]:
        async with Team(server, sockets).joined(number):
            pipe.send(None)
            listener = pipe.recv()
            pipe.send(None)
            asyncio.get_running_loop().add_reader(pipe.fileno(), orphaned)
            yield listener

    with process.logs(settings.log_level), contextlib.suppress(EOFError, BrokenPipeError):
        try:
            process.run(server, listening, settings.drain)
        except Error as error:
            pipe.send(error)
