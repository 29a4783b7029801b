"""Keeps several items of a source in flight, and delivers their results in order."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Mapping,
)
from functools import partial
from typing import Any, Self, TypeAlias

import anyio
import anyio.abc
import anyio.to_thread
import numpy as np
import pyopencl as cl

from clsched.device import api
from clsched.engine.inputs import converted, is_clean, is_on_device, is_quick, named
from clsched.engine.model import Model
from clsched.errors import EngineClosed
from clsched.outcome import offload
from clsched.queues import LARGE_BYTES
from clsched.queues.copies import Copier, Pinned
from clsched.tensor import Array, TensorSpec

Inputs: TypeAlias = Mapping[str, Any]
Source: TypeAlias = Iterable[Inputs] | AsyncIterable[Inputs]
_END = object()


class _Item:
    def __init__(self) -> None:
        self.ready = anyio.Event()
        self.result: dict[str, Any] | Exception = StopAsyncIteration()
        self.blocks: list[Array] = []
        """The memory that holds the copies of its large inputs."""

    def end(self, result: dict[str, Any] | Exception) -> None:
        self.result = result
        self.ready.set()


class Results:
    """An async iterator of outputs. After an item's error it can go on with the next item."""

    def __init__(
        self, model: Model, run: Callable[[Inputs], Awaitable[dict[str, Any]]], in_flight: int
    ) -> None:
        self._model = model
        self._run = run
        self._room = anyio.Semaphore(in_flight, fast_acquire=True)
        self._items = deque([_Item()])
        """The last stands for the item that the source has yet to give, or for its end."""
        self._blocks: deque[Array] = deque(maxlen=in_flight * len(model.graph.inputs))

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
            self._room.release()
        if isinstance(item.result, Exception):
            raise item.result
        return item.result

    @contextlib.asynccontextmanager
    async def fed(self, source: Source) -> AsyncIterator[Self]:
        """The block's own exception is raised as it is, and not within a group."""
        reader, error = _Reader(source), None
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(self._feed, reader, group)
                try:
                    yield self
                except anyio.get_cancelled_exc_class():
                    raise
                except BaseException as raised:
                    error = raised
                group.cancel_scope.cancel()
        finally:
            for item in self._items:
                item.end(EngineClosed("the stream was closed"))
            self._items = deque([self._items[-1]])
            await reader.close()
        if error:
            raise error

    async def _feed(self, reader: _Reader, group: anyio.abc.TaskGroup) -> None:
        while True:
            await self._room.acquire()
            item = self._items[-1]
            try:
                inputs = await reader.next()
            except Exception as error:
                self._items.append(_Item())
                item.end(error)
                break
            if inputs is _END:
                break
            self._items.append(_Item())
            try:
                group.start_soon(self._process, item, await self._snapshot(item, inputs))
            except Exception as error:
                item.end(error)
        self._items[-1].ready.set()

    async def _process(self, item: _Item, inputs: Inputs) -> None:
        try:
            outputs = await self._run(inputs)
        except Exception as error:
            item.end(error)  # The device may still be reading its blocks.
        else:
            self._blocks += item.blocks
            item.end(outputs)

    async def _snapshot(self, item: _Item, inputs: Inputs) -> dict[str, Any]:
        """The source may write to its arrays again once it is asked for the next item."""
        specs, device = self._model.graph.inputs, self._model.runners[0].device
        if device.forked:
            device.check()
        values = [*named(specs, inputs).values()]

        def copy() -> dict[str, Any]:
            return {s.name: self._copy(item, s, v) for s, v in zip(specs, values, strict=True)}

        if all(is_quick(v) and not is_on_device(v) for v in values):
            return copy()
        return await offload(device.workers.start, copy)

    def _copy(self, item: _Item, spec: TensorSpec, value: Any) -> Any:
        runner = self._model.runners_for([value])[0]
        device = runner.device
        array = value if is_clean(spec, value) else converted(spec, value, device)
        if is_on_device(array):
            target = runner.plans.memory.array(array.shape, array.dtype)
            if array.size:
                size, events = array.nbytes, array.events
                api.submit(events)
                cl.enqueue_copy(
                    device.queue, target.data, array.base_data, byte_count=size, wait_for=events
                ).wait()
            return target
        if array.nbytes < LARGE_BYTES:
            return array.copy()
        # Copying into pinned memory here saves staging it later.
        block = self._block(array.nbytes)
        if block is None:
            shared = runner.plans.info.is_cpu
            block = np.empty(array.nbytes, np.uint8) if shared else device.pinned(array.nbytes)
        item.blocks.append(block)
        target = block[: array.nbytes].view(array.dtype).reshape(array.shape)
        device.part(Copier).copy([(target, array)])
        return target.view(Pinned)

    def _block(self, nbytes: int) -> Array | None:
        """The loop only adds to the spare blocks meanwhile."""
        for _ in range(len(self._blocks)):
            if (block := self._blocks.popleft()).size >= nbytes:
                return block
            self._blocks.append(block)
        return None


class _Reader:
    """A plain iterator may block, as a camera does, so it is asked on a thread."""

    def __init__(self, source: Source) -> None:
        self._iterator = aiter(source) if isinstance(source, AsyncIterable) else iter(source)
        self._blocks = not isinstance(source, list | tuple)
        self._closed = False
        self._limiter = anyio.CapacityLimiter(math.inf)

    async def next(self) -> Any:
        if isinstance(self._iterator, AsyncIterator):
            return await anext(self._iterator, _END)
        pull = partial(self._pull, self._iterator)
        if self._blocks:
            return await anyio.to_thread.run_sync(
                pull, abandon_on_cancel=True, limiter=self._limiter
            )
        return pull()

    async def close(self) -> None:
        self._closed = True
        if isinstance(self._iterator, AsyncGenerator):
            await self._iterator.aclose()
        self._close_generator()

    def _pull(self, iterator: Any) -> Any:
        inputs = next(iterator, _END)
        if self._closed:
            self._close_generator()
        return inputs

    def _close_generator(self) -> None:
        if isinstance(self._iterator, Generator):
            with contextlib.suppress(ValueError):  # It is running, and `_pull` will close it.
                self._iterator.close()
