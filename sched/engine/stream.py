"""Keeps several items of a source in flight, and delivers their results in order."""

import contextlib
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Self

import anyio
import anyio.abc

from clsched.engine.model import Model, Turns
from clsched.engine.snapshots import Snapshot, Snapshots
from clsched.engine.sources import Inputs, Reader, Source, reader_of
from clsched.errors import EngineClosed


class _Item:
    def __init__(self) -> None:
        self.ready = anyio.Event()
        self.result: dict[str, Any] | Exception = StopAsyncIteration()

    def end(self, result: dict[str, Any] | Exception) -> None:
        self.result = result
        self.ready.set()


class Results:
    """An async iterator of outputs. After an item's error it can go on with the next item."""

    def __init__(
        self,
        run: Callable[[Inputs], Awaitable[dict[str, Any]]],
        reader: Reader,
        snapshots: Snapshots,
    ) -> None:
        self._run = run
        self._reader = reader
        self._snapshots = snapshots
        self._items = deque([_Item()])
        """The last stands for the item that the source has yet to give, or for its end."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> dict[str, Any]:
        while True:
            item = self._items[0]
            await item.ready.wait()
            if item is self._items[0]:  # Else another reader took it.
                break
        if len(self._items) > 1:
            self._items.popleft()
            self._reader.release()
        if isinstance(item.result, Exception):
            raise item.result
        return item.result

    async def _feed(self, group: anyio.abc.TaskGroup) -> None:
        while True:
            item = self._items[-1]
            try:
                taken = await self._reader.next()
            except Exception as error:
                self._items.append(_Item())
                item.end(error)
                break
            if taken is None:
                break
            self._items.append(_Item())
            if isinstance(taken, Exception):
                item.end(taken)
            else:
                group.start_soon(self._process, item, taken)
        self._items[-1].ready.set()

    async def _process(self, item: _Item, snapshot: Snapshot) -> None:
        try:
            outputs = await self._run(snapshot.inputs)
        except Exception as error:
            item.end(error)  # The device may still be reading its blocks.
        else:
            self._snapshots.give_back(snapshot)
            item.end(outputs)

    def _close(self) -> None:
        for item in self._items:
            item.end(EngineClosed("the stream was closed"))
        self._items = deque([self._items[-1]])


@contextlib.asynccontextmanager
async def streamed(
    model: Model,
    run: Callable[[Inputs, Turns], Awaitable[dict[str, Any]]],
    source: Source,
    in_flight: int,
) -> AsyncIterator[Results]:
    """The block's own exception is raised as it is, and not within a group."""
    snapshots, error = Snapshots(model, in_flight), None
    reader = reader_of(source, snapshots, in_flight)
    depth = sum(runner.dispatcher.schedule.depth - 1 for runner in model.runners)
    turns = anyio.Semaphore(max(depth, 1), fast_acquire=True)
    results = Results(lambda inputs: run(inputs, turns), reader, snapshots)
    try:
        async with anyio.create_task_group() as group:
            reader.start(group)
            group.start_soon(results._feed, group)
            try:
                yield results
            except anyio.get_cancelled_exc_class():
                raise
            except BaseException as raised:
                error = raised
            group.cancel_scope.cancel()
    finally:
        results._close()
        await reader.close()
    if error:
        raise error
