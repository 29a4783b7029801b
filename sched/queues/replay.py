"""One pass over a plan's steps. It knows no op."""

import bisect
import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_size_t, c_void_p
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np
import pyopencl as cl
from attrs import frozen

from clsched.device import api
from clsched.errors import Error, InputError, ModelError
from clsched.plan import FAULT_WORDS, HOST, HostCall, Upload
from clsched.queues.copies import Copier, Copying, Pinned, is_pinned
from clsched.queues.lanes import Lane
from clsched.queues.script import LARGE_BYTES, Binding, Segment
from clsched.queues.slot import Slot
from clsched.tensor import Array, Storage

_SLICE_STEPS = 512
"""Enqueueing more at once would hold up an event loop."""


@frozen
class Chore:
    """A user's host step, for the request's own task to run. It gets copies of its arrays."""

    call: Callable[[], Any]
    reply: Callable[[Any], None]
    """Takes the result, or the exception."""


class Replay:
    """Call `advance` until `enqueued`, then `wait`, read the outputs and `release`.

    One thread at a time drives it, and tasks on other threads report to that one's inbox.
    """

    def __init__(
        self,
        slot: Slot,
        lane: Lane,
        binding: Binding,
        inputs: Mapping[Storage, Sequence[Array]],
        ask: Callable[[Chore], None],
        *,
        alone: bool,
    ) -> None:
        if slot.binding is not binding:
            slot.bind(binding)
        if slot.lane is not lane:
            lane.attach(slot)
        slot.borrow()
        slot.host.update(inputs)
        self.slot = slot
        self.lane = lane
        self.binding = binding
        self.script = binding.script
        self.enqueued = False
        self.blocked = False
        """Whether nothing more can be enqueued until `receive` returns."""
        self.chores = 0
        """How many of a user's host steps are running."""
        self.host_times: dict[int, tuple[float, float]] = {}
        self.enqueue_times: dict[int, float] = {}
        self._ask = ask
        self._alone = alone
        self._staging: dict[Storage, tuple[Copying, int]] = {}
        """The copies that fill an upload's staging, and where among their bytes it starts."""
        self._commands, self._starts = slot.commands(profiled=lane.profiled)
        self._pending = self.script.segments
        self._ended = 0
        self._running = 0
        self._jobs = 0
        """The tasks on worker threads, which use the slot."""
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._markers: deque[c_void_p] = deque()

    def after(self, events: Sequence[cl.Event]) -> None:
        """Hold every step back until events from outside have ended."""
        api.submit(events)
        awaited = api.handles([event.int_ptr for event in events])
        for queue in self.slot.queues.values():
            status = api.quick.clEnqueueBarrierWithWaitList(queue, len(events), awaited, None)
            api.check(status, "waiting for an input's events")

    async def stage(self) -> None:
        """Have large inputs staged while the event loop goes on. That must be brief."""
        host, large = self.slot.host, {}
        for transfer in self.slot.transfers.values():
            parts = host.get(transfer.storage)
            if parts and transfer.nbytes.value >= LARGE_BYTES and not is_pinned(parts):
                large[transfer.storage] = transfer.elements, parts
        if large:
            await self.lane.device.part(Copier).start([*large.values()]).polled()
            host.update({storage: [staged.view(Pinned)] for storage, (staged, _) in large.items()})

    def advance(self, seconds: float = math.inf, *, stages: bool = True) -> None:
        """Enqueue whatever is ready, up to about so much device time. It waits for no step.

        Unless it `stages`, large inputs are always left to other threads.
        """
        elapsed, calls, steps = self.script.elapsed, self.binding.calls, _SLICE_STEPS
        while True:
            left: list[Segment] = []
            own: list[Segment] = []
            uploads: list[Segment] = []
            last, launched = None, False
            for segment in self._pending:
                gates, start, stop, bit = segment
                if gates & ~self._ended or steps <= 0:
                    left.append(segment)
                elif not bit:
                    if elapsed[stop] - elapsed[start] > seconds or stop - start > steps:
                        end = bisect.bisect(elapsed, elapsed[start] + seconds, start + 1, stop)
                        end, steps = min(end, start + steps), 0
                        if end < stop:
                            left.append(Segment(gates, end, stop, 0))
                        stop = end
                    self._enqueue(start, stop)
                    launched |= elapsed[stop] > elapsed[start]
                    seconds -= elapsed[stop] - elapsed[start]
                    steps -= stop - start
                    last = stop - 1
                elif start not in calls:
                    uploads.append(segment)
                elif calls[start].brief:
                    own.append(segment)
                else:
                    self._start_task(segment)
            self._pending = left
            if stages and len(uploads) == 1 and not (own or self._running):
                own = uploads  # With nothing else to do meanwhile, a thread would only delay it.
            else:
                for segment in uploads:
                    self._start_task(segment)
            if left and last is not None and (launched or steps <= 0 or not own):
                if steps <= 0:
                    self._mark(last)
                for queue in self.slot.queues.values():
                    api.check(api.quick.clFlush(queue), "flushing a queue")
            for segment in own:
                work = self._call if segment.start in calls else self._upload
                self._accept(segment, work(segment.start))
                steps -= _SLICE_STEPS // 32
            if steps <= 0 or not own:
                break
        self.enqueued = not self._pending and not self._running
        self.blocked = not self.enqueued and (steps > 0 or not self._pending)

    def receive(self) -> None:
        """Wait for a task to end, or for `interrupt`. Raises what the task raised."""
        self._inbox.get()()

    def interrupt(self) -> None:
        self._inbox.put(lambda: None)

    def pace(self, backlog: int) -> None:
        """Wait until at most `backlog` slices are left on the device."""
        while len(self._markers) > backlog:
            api.wait([self._markers[0].value])
            api.quick.clReleaseEvent(self._markers.popleft())

    def poll(self, seconds: float) -> bool:
        """Spin for a while, and say whether the device has ended all the steps."""
        deadline = time.perf_counter() + seconds
        for index in self.script.tails:
            event = c_void_p(self.slot.events[index])
            while not api.has_ended(event):
                if time.perf_counter() > deadline:
                    return False
        return True

    def wait(self, *, ended: bool = False) -> None:
        """Raises `DeviceError` if a command failed, and `InputError` if a kernel's check did."""
        # A thread that waits is one of the workers of Intel's CPU runtime, but only if no marker
        # holds the awaited command back.
        if self._markers:
            self.pace(0)
        events = self.slot.events
        api.wait([events[n] for n in self.script.tails], api.quick if ended else api.blocking)
        plan = self.script.plan
        if plan.faults is not None and np.count_nonzero(words := self.contents(plan.faults)):
            for check, cell in zip(plan.checks, words.reshape(-1, FAULT_WORDS), strict=False):
                if cell[0]:
                    raise InputError(check(self.binding.sizes, int(cell.view(np.int64)[1])))

    def contents(self, storage: Storage) -> Array:
        """A storage that is on the host, contiguous. It may be the slot's or the caller's."""
        if parts := self.slot.host.get(storage):
            return parts[0] if len(parts) == 1 else np.concatenate(parts)
        transfer = self.slot.downloads.get(storage)
        return transfer.elements if transfer else np.empty(0, storage.dtype)

    def is_fresh(self, storage: Storage) -> bool:
        """Whether `contents` gives an array that was made for this request's download."""
        return storage in self.slot.host and storage in self.slot.downloads

    def bytes_to_copy_out(self) -> int:
        """Of the downloads, once they are enqueued."""
        downloads = self.slot.downloads.items()
        return sum([t.nbytes.value for storage, t in downloads if storage not in self.slot.host])

    def drain(self) -> None:
        """Wait until nothing uses the slot, and make it fit for the next request."""
        while self._jobs:
            try:
                self.receive()
            except Exception:  # The request has already failed.
                continue
        statuses = [api.blocking.clFinish(queue) for queue in self.slot.queues.values()]
        for status in statuses:
            api.check(status, "running on the device")
        if self.slot.queues:
            self.slot.clear(next(iter(self.slot.queues.values())))

    def release(self) -> None:
        for copying, _ in self._staging.values():
            copying.wait()
        events, release = self.slot.events, api.quick.clReleaseEvent
        for index in range(len(events)) if self.lane.profiled else self.script.awaited:
            if event := events[index]:
                events[index] = None
                release(c_void_p(event))
        for marker in self._markers:
            release(marker)
        self.slot.host.clear()

    def _enqueue(self, start: int, stop: int) -> None:
        if self.lane.profiled:
            self.enqueue_times[start] = time.perf_counter()
        for command in self._commands[self._starts[start] : self._starts[stop]]:
            if status := command():
                index = bisect.bisect(self._starts, self._commands.index(command)) - 1
                label = self.script.plan.steps[index].label
                raise api.failure(status, f"node {label!r}: enqueueing it")

    def _mark(self, index: int) -> None:
        queue, marker = self.slot.queues[self.script.plan.steps[index].queue], c_void_p()
        status = api.quick.clEnqueueMarkerWithWaitList(queue, 0, None, byref(marker))
        api.check(status, "ending a slice")
        self._markers.append(marker)

    def _start_task(self, task: Segment) -> None:
        step = self.script.plan.steps[task.start]
        self._running += 1
        if isinstance(step.action, Upload):
            self._job(partial(self._upload, task.start), partial(self._end, task))
        elif isinstance(step.action, HostCall) and step.action.work is None:
            self._job(partial(self._copied_operands, task.start), partial(self._delegate, task))
        else:
            self._job(partial(self._call, task.start), partial(self._end, task))

    def _job(self, work: Callable[[], Any], then: Callable[[Any], None]) -> None:
        def end(result: object) -> None:
            self._jobs -= 1
            if isinstance(result, Exception):
                raise result
            then(result)

        def run() -> None:
            try:
                result = work()
            except Exception as error:
                result = error
            self._inbox.put(partial(end, result))

        self.lane.device.workers.start(run)
        self._jobs += 1

    def _end(self, task: Segment, results: Sequence[Array] | None) -> None:
        self._running -= 1
        self._accept(task, results)

    def _accept(self, task: Segment, results: Sequence[Array] | None) -> None:
        if results is not None:
            writes = self.binding.calls[task.start].writes
            for (storage, _), result in zip(writes, results, strict=True):
                self.slot.host[storage] = (result,)
        self._ended |= task.bit

    def _operands(self, index: int) -> list[Array]:
        call = self.binding.calls[index]
        if call.device_waits:
            api.wait([self.slot.events[n] for n in call.device_waits])
        return [pick(self.contents(storage)) for storage, pick in call.reads]

    def _copied_operands(self, index: int) -> list[Array]:
        return [array.copy() for array in self._operands(index)]

    def _call(self, index: int) -> Sequence[Array]:
        """Run one of the compiler's own host steps."""
        operands, began = self._operands(index), time.perf_counter()
        try:
            results = self.binding.calls[index].function(*operands)
        except Exception as error:
            results = error
        return self._results(index, results, began, copy=None)

    def _delegate(self, task: Segment, operands: Sequence[Array]) -> None:
        began = time.perf_counter()

        def end(results: object) -> None:
            self.chores -= 1
            self._end(task, self._results(task.start, results, began, copy=True))

        self.chores += 1
        call = partial(self.binding.calls[task.start].function, *operands)
        self._ask(Chore(call, lambda results: self._inbox.put(partial(end, results))))

    def _results(self, index: int, results: Any, began: float, copy: bool | None) -> list[Array]:
        """What a host step returned, as whole storages. Raises what it raised."""
        label = self.script.plan.steps[index].label
        self.host_times[index] = began, time.perf_counter()
        if isinstance(results, Error):
            named = repr(label) in str(results)
            raise results if named else type(results)(f"node {label!r}: {results}")
        try:
            if isinstance(results, Exception):
                raise results
            arrays, writes = [], self.binding.calls[index].writes
            for (storage, size), result in zip(writes, results, strict=True):
                arrays.append(array := np.array(result, storage.dtype, order="C", copy=copy))
                if array.size != size:
                    raise ValueError(f"a result has {array.size} elements instead of {size}")
        except Exception as error:
            raise ModelError(f"node {label!r}: its host step failed: {error!r}") from error
        return arrays

    def _begin_staging(self, storage: Storage) -> tuple[Copying, int]:
        """An input's later pieces are staged along with its first."""
        slot, inputs = self.slot, self.script.plan.inputs.values()
        pieces = next((each for each in inputs if each[0] is storage), (storage,))
        transfers = [t for t in slot.transfers.values() if t.storage in pieces]
        transfers = [t for t in transfers if not is_pinned(slot.host[t.storage])]
        fills = [(t.elements, slot.host[t.storage]) for t in transfers]
        copying, start = self.lane.device.part(Copier).start(fills, in_chunks=self._alone), 0
        for transfer in transfers:
            self._staging[transfer.storage] = copying, start
            start += transfer.nbytes.value
        return self._staging[storage]

    def _upload(self, index: int) -> None:
        """On an idle device, each chunk goes to it as soon as it is staged."""
        slot, step = self.slot, self.script.plan.steps[index]
        assert isinstance(step.action, Upload) and step.queue != HOST
        storage, transfer = step.action.storage, slot.transfers[step.action]
        queue, staging, parts = slot.queues[step.queue], transfer.staging, slot.host[storage]
        waits = [slot.events[n] for n in self.script.plan.device_waits(step)]
        order = (len(waits), api.handles(waits) if waits else None, None)
        write = slot.transfer_call(step.action)

        def send(address: int, start: int, stop: int) -> None:
            region = (c_size_t(start), c_size_t(stop - start), c_void_p(address + start))
            status = write(queue, slot.handles[storage], 0, *region, *order)
            api.check(status or api.quick.clFlush(queue), f"node {step.label!r}: uploading")

        began, start = time.perf_counter(), 0
        if staging is None or is_pinned(parts):
            for part in filter(np.size, parts):
                send(part.ctypes.data - start, start, start + part.nbytes)
                start += part.nbytes
        else:
            copying, start = self._staging.get(storage) or self._begin_staging(storage)
            if not self._alone:
                copying.wait()
            stop = start + transfer.nbytes.value
            copying.follow(start, stop, partial(send, staging.ctypes.data))
        self.host_times[index] = began, time.perf_counter()
        if step.flush or self.lane.profiled:
            self.enqueue_times[index] = time.perf_counter()
            status = api.quick.clEnqueueMarkerWithWaitList(queue, 0, None, slot.event(index))
            api.check(status or api.quick.clFlush(queue), f"node {step.label!r}: uploading")
