"""Takes a bounded number of items from a stream's source."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Generator,
    Iterable,
    Iterator,
    Mapping,
)
from functools import partial
from queue import SimpleQueue
from typing import Any

import anyio
import anyio.abc
import anyio.to_thread

from clsched.engine.snapshots import Snapshot, Snapshots
from clsched.outcome import Outcome, wake

type Inputs = Mapping[str, Any]
type Source = Iterable[Inputs] | AsyncIterable[Inputs]
type Taken = Snapshot | Exception | None
"""An item, what is wrong with it, or None at the source's end."""
_END: Any = object()


class Reader(ABC):
    def start(self, group: anyio.abc.TaskGroup) -> None:  # noqa: B027
        """Start what it does in the background, if anything."""

    @abstractmethod
    async def next(self) -> Taken:
        """Raises what the source raises."""

    @abstractmethod
    def release(self) -> None:
        """Make room for one more item."""

    @abstractmethod
    async def close(self) -> None: ...


def reader_of(source: Source, snapshots: Snapshots, in_flight: int) -> Reader:
    if isinstance(source, list | tuple):
        source = _each(source)
    if isinstance(source, AsyncIterable):
        return _TaskReader(aiter(source), snapshots, in_flight)
    return _ThreadReader(iter(source), snapshots, in_flight)


async def _each(items: Iterable[Inputs]) -> AsyncIterator[Inputs]:
    for item in items:
        yield item


class _TaskReader(Reader):
    def __init__(self, items: AsyncIterator[Inputs], snapshots: Snapshots, in_flight: int) -> None:
        self._items = items
        self._snapshots = snapshots
        self._room = anyio.Semaphore(in_flight, fast_acquire=True)

    async def next(self) -> Taken:
        await self._room.acquire()
        if (inputs := await anext(self._items, _END)) is _END:
            return None
        try:
            return await self._snapshots.take(inputs)
        except Exception as error:
            return error

    def release(self) -> None:
        self._room.release()

    async def close(self) -> None:
        if isinstance(self._items, AsyncGenerator):
            await self._items.aclose()


class _Link(Outcome[tuple[Taken, "_Link"]]):
    """An item, and where the next one will be."""


class _ThreadReader(Reader):
    """A plain iterator may block, as a camera does. Its thread does not wait for the loop."""

    def __init__(self, items: Iterator[Inputs], snapshots: Snapshots, in_flight: int) -> None:
        self._items = items
        self._snapshots = snapshots
        self._room = in_flight
        self._released = SimpleQueue[None]()
        self._first = self._last = _Link()
        self._closed = False

    def start(self, group: anyio.abc.TaskGroup) -> None:
        limiter = anyio.CapacityLimiter(math.inf)
        on_thread = partial(anyio.to_thread.run_sync, abandon_on_cancel=True, limiter=limiter)
        group.start_soon(on_thread, self._read)

    async def next(self) -> Taken:
        link = self._first
        taken, self._first = link.result() if link.done else await link.wait()
        return taken

    def release(self) -> None:
        self._released.put(None)

    async def close(self) -> None:
        self._closed = True
        self.release()
        self._close_generator()

    def _read(self) -> None:
        try:
            while self._has_room() and (inputs := next(self._items, _END)) is not _END:
                if not self._closed:
                    self._deliver(self._snapshot(inputs))
                del inputs
            self._deliver(None)
        except Exception as error:
            self._last.fail(error)
            wake([self._last])
        if self._closed:
            self._close_generator()

    def _has_room(self) -> bool:
        if self._room:
            self._room -= 1
        elif not self._closed:
            self._released.get()
        return not self._closed

    def _snapshot(self, inputs: Inputs) -> Taken:
        try:
            return self._snapshots.take_here(inputs)
        except Exception as error:
            return error

    def _deliver(self, taken: Taken) -> None:
        link, self._last = self._last, _Link()
        link.succeed((taken, self._last))
        wake([link])

    def _close_generator(self) -> None:
        if isinstance(self._items, Generator):
            with contextlib.suppress(ValueError):  # It is running, and `_read` will close it.
                self._items.close()
