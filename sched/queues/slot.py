"""The memory and the bound kernels of one request in flight."""

import ctypes
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes import byref, c_int, c_size_t, c_void_p
from functools import partial
from typing import cast

import numpy as np
import pyopencl as cl
from attrs import frozen

from clsched.device import Device, api
from clsched.extent import typical
from clsched.kernel import Launch
from clsched.plan import HOST, Download, Step, Upload, allocations
from clsched.queues.copies import Pinned
from clsched.queues.loans import LEAST_BYTES, Loans
from clsched.queues.script import Binding, extent_key
from clsched.tensor import FLOAT16, Array, Kind, Storage

type Command = Callable[[], int | None]
"""Returns OpenCL's status."""

_EVENT_BYTES = ctypes.sizeof(c_void_p)


@frozen
class Capacity:
    """The bytes of each of a slot's buffers, and of the staging for each transfer."""

    buffers: tuple[int, ...]
    staging: tuple[int, ...]
    nests: Mapping[int, tuple[int, ...]]

    @property
    def nbytes(self) -> int:
        return sum(self.allocations()) + sum(self.staging)

    def allocations(self) -> list[int]:
        return [*allocations(self.buffers, self.nests).values()]

    def allocate(self, device: Device) -> list[cl.Buffer]:
        sizes, unit = [*self.buffers], device.cl_device.mem_base_addr_align // 8
        for guest in itertools.chain(*self.nests.values()):
            sizes[guest] = -(-max(sizes[guest], 1) // unit) * unit
        buffers = {n: device.buffer(size) for n, size in allocations(sizes, self.nests).items()}
        for host, guests in self.nests.items():
            starts = itertools.accumulate((sizes[guest] for guest in guests), initial=0)
            for guest, start in zip(guests, starts, strict=False):
                buffers[guest] = buffers[host].get_sub_region(start, sizes[guest])
        return [buffers[n] for n in range(len(sizes))]

    @staticmethod
    def of(binding: Binding) -> Capacity:
        """A device that shares the host's memory copies straight from and to the arrays."""
        staging = () if binding.script.info.is_cpu else binding.transfer_bytes
        return Capacity(binding.buffer_bytes, staging, binding.script.plan.nests)

    def holds(self, binding: Binding) -> bool:
        return all(map(int.__ge__, self.buffers, binding.buffer_bytes, strict=True)) and all(
            map(int.__ge__, self.staging, binding.transfer_bytes, strict=False)
        )


class Transfer:
    """The host's end of an upload or a download."""

    def __init__(self, storage: Storage, staging: Array | None) -> None:
        self.storage = storage
        self.staging = staging
        self.staging_address = None if staging is None else staging.ctypes.data
        self.nbytes = c_size_t()
        self.address = c_void_p(self.staging_address)
        self.elements = np.empty(0)
        """As much of the staging as this request uses."""
        self.lent: Array | None = None

    def resize(self, nbytes: int) -> None:
        self.nbytes.value = nbytes
        if self.staging is not None:
            self.elements = self.staging[:nbytes].view(self.storage.dtype)


class Slot:
    """Every argument of every command is a ctypes object that is changed in place, if at all."""

    def __init__(
        self,
        device: Device,
        binding: Binding,
        capacity: Capacity,
        weights: Mapping[Storage, cl.Buffer],
        queue: c_void_p,
    ) -> None:
        script = self.script = binding.script
        plan = script.plan
        self.capacity = capacity
        self.binding: Binding | None = None
        self.lane: object = None
        self.queues = {number: c_void_p() for number in script.queues}
        self.events = (c_void_p * len(plan.steps))()
        self.host: dict[Storage, Sequence[Array]] = {}
        """The contents of the storages that are on the host, as parts laid end to end."""
        self._buffers = [*capacity.allocate(device), device.buffer(0)]
        self.handles = {storage: api.handle(buffer) for storage, buffer in weights.items()}
        self._zeroed: list[cl.Buffer] = []
        for turns, buffer in zip(plan.buffers, self._buffers, strict=False):
            self.handles.update(dict.fromkeys(turns, api.handle(buffer)))
            if turns[0].kind is Kind.ZEROED:
                self._zeroed.append(buffer)
        self.transfers = {
            action: Transfer(
                action.storage, device.pinned(capacity.staging[n]) if capacity.staging else None
            )
            for n, action in enumerate(script.transfers)
        }
        self.downloads = {a.storage: t for a, t in self.transfers.items() if type(a) is Download}
        self._loans: dict[Transfer, tuple[Loans, int | None]] = {}
        """For each large output, with the buffer that a loan stands in for, if any."""
        replaceable = _replaceable(binding, capacity) if script.info.is_cpu else {}
        for view in plan.outputs.values():
            if output := self.downloads.get(view.storage):
                number = replaceable.get(view.storage)
                staged = 0 if output.staging is None else output.staging.size
                nbytes = staged if number is None else capacity.buffers[number]
                if nbytes >= LEAST_BYTES:
                    self._loans[output] = Loans(device, nbytes), number
        self._kernels: dict[Launch, c_void_p] = {}
        self._grids: dict[tuple[object, int], c_size_t] = {}
        self._uses: defaultdict[object, list[tuple[c_void_p, int]]] = defaultdict(list)
        self._operands: defaultdict[Storage, list[tuple[c_void_p, int, bool]]] = defaultdict(list)
        self._images: dict[Storage, cl.Image] = {}
        self._commands: dict[bool, tuple[list[Command], list[int]]] = {}
        try:
            for launch in dict.fromkeys(script.launches):
                self._add_kernel(launch)
            for buffer in self._buffers:  # Drivers allocate at first use, which may be slow.
                api.zero(queue, api.handle(buffer), 1)
            self.clear(queue)
            self.bind(binding)
            self.commands(profiled=False)
        except BaseException:
            self.close()
            raise

    def bind(self, binding: Binding) -> None:
        """Take on other extents that fit."""
        old, self.binding = self.binding.integers if self.binding else {}, None
        for key, value in binding.integers.items():
            if old.get(key) != value:
                cell = c_int(value)
                for kernel, index in self._uses.get(key, ()):
                    api.set_argument(kernel, index, cell)
        for (key, threads), grid in self._grids.items():
            grid.value = binding.integers[key] * threads
        for transfer, nbytes in zip(self.transfers.values(), binding.transfer_bytes, strict=True):
            transfer.resize(nbytes)
        self.binding = binding

    def bring(self, storage: Storage, buffer: cl.MemoryObjectHolder) -> None:
        """Use a request's own buffer, such as that of an input that is on the device."""
        self._handle(storage).value = buffer.int_ptr
        self._images.pop(storage, None)
        for kernel, index, as_image in self._operands.get(storage, ()):
            api.set_argument(kernel, index, self._argument(storage, as_image))

    def borrow(self) -> None:
        """Find memory for this request's large outputs. Call it before any command."""
        for output, (loans, number) in self._loans.items():
            output.lent = None  # That of a request which failed.
            output.lent, buffer = loans.take() or (None, None)
            if number is not None:
                # Reading a buffer into its own host memory is legal, and then copies nothing.
                for storage in self.script.plan.buffers[number]:
                    self.bring(storage, buffer or self._buffers[number])

    def clear(self, queue: c_void_p) -> None:
        """Zero what a request that did not end well may have left. Blocks."""
        for buffer in self._zeroed:
            api.zero(queue, api.handle(buffer), buffer.size)
        api.finish(queue)

    def close(self) -> None:
        while self._kernels:
            api.quick.clReleaseKernel(self._kernels.popitem()[1])
        self._images.clear()
        while self._buffers:
            api.free(self._buffers.pop())
        self._commands.clear()
        self.transfers.clear()
        self.downloads.clear()
        self._loans.clear()

    def commands(self, *, profiled: bool) -> tuple[list[Command], list[int]]:
        """All the commands, and where each step's begin. Profiled, every step has an event."""
        if profiled not in self._commands:
            commands: list[Command] = []
            starts = []
            launches = 0
            for index, step in enumerate(self.script.plan.steps):
                starts.append(len(commands))
                if step.queue == HOST:
                    continue
                commands += self._step(step, index if step.flush or profiled else None)
                launched = isinstance(step.action, Launch)
                launches += launched
                # Early flushes start the device; from then on it has a backlog to work on.
                if step.flush or (launched and (launches in (1, 3, 8, 16) or launches % 32 == 0)):
                    commands.append(partial(api.quick.clFlush, self.queues[step.queue]))
            self._commands[profiled] = commands, [*starts, len(commands)]
        return self._commands[profiled]

    def event(self, index: int) -> object:
        """A pointer to a step's event."""
        return byref(self.events, index * _EVENT_BYTES)

    def transfer_call(self, action: Upload | Download) -> Callable[..., int]:
        uploads = isinstance(action, Upload)
        call = api.quick.clEnqueueWriteBuffer if uploads else api.quick.clEnqueueReadBuffer
        if self.script.info.is_cpu and typical(action.storage.nbytes) > 2 * api.ROUND_BYTES:
            return api.in_round_sizes(call)
        return call

    def _add_kernel(self, launch: Launch) -> None:
        kernel = self._kernels[launch] = self.script.programs[launch.name].kernel(launch.name)
        self._grids.setdefault((extent_key(launch.tiles), launch.threads), c_size_t())
        for index, argument in enumerate(launch.arguments):
            if isinstance(argument, Storage):
                as_image = index in launch.images
                self._operands[argument].append((kernel, index, as_image))
                api.set_argument(kernel, index, self._argument(argument, as_image))
            else:
                self._uses[extent_key(argument)].append((kernel, index))

    def _argument(self, storage: Storage, as_image: bool) -> c_void_p:
        handle = self._handle(storage)
        if not as_image:
            return handle
        if storage not in self._images:
            buffer = cast(cl.Buffer, cl.Buffer.from_int_ptr(handle.value or 0))
            half = storage.dtype == FLOAT16
            channels = cl.channel_type.HALF_FLOAT if half else cl.channel_type.FLOAT
            width = min(buffer.size // (4 * storage.dtype.itemsize), self.script.info.image_texels)
            self._images[storage] = cl.create_image(
                buffer.context,
                cl.mem_flags.READ_ONLY,
                cl.ImageFormat(cl.channel_order.RGBA, channels),
                shape=(width,),
                buffer=buffer,
            )
        return api.handle(self._images[storage])

    def _handle(self, storage: Storage) -> c_void_p:
        """A storage without a buffer is empty, or is yet to be brought."""
        return self.handles.setdefault(storage, api.handle(self._buffers[-1]))

    def _step(self, step: Step, event: int | None) -> Iterator[Command]:
        action, queue = step.action, self.queues[step.queue]
        waits = self.script.plan.device_waits(step)
        awaited = self.event(waits[0]) if waits else None
        if len(waits) > 1:
            awaited = (c_void_p * len(waits))()
            yield partial(self._gather, awaited, waits)
        order = (len(waits), awaited, None if event is None else self.event(event))
        if isinstance(action, Launch):
            grid = self._grids[extent_key(action.tiles), action.threads]
            shape = (1, None, byref(grid), byref(c_size_t(action.threads)))
            yield partial(
                api.quick.clEnqueueNDRangeKernel, queue, self._kernels[action], *shape, *order
            )
            return
        assert isinstance(action, Upload | Download)
        transfer = self.transfers[action]
        if isinstance(action, Upload):
            yield partial(self._stage, transfer)
        elif transfer.staging is None or transfer in self._loans:
            yield partial(self._aim, transfer)
        region = (self._handle(action.storage), 0, api.ZERO, transfer.nbytes, transfer.address)
        yield partial(self.transfer_call(action), queue, *region, *order)

    def _gather(self, target: ctypes.Array[c_void_p], waits: Sequence[int]) -> None:
        for position, index in enumerate(waits):
            target[position] = self.events[index]

    def _stage(self, transfer: Transfer) -> None:
        parts = self.host[transfer.storage]
        if len(parts) > 1:
            if transfer.staging is not None:
                np.concatenate(parts, out=transfer.elements.reshape(-1, *parts[0].shape[1:]))
                transfer.address.value = transfer.staging_address
                return
            parts = self.host[transfer.storage] = (np.concatenate(parts),)
        if transfer.staging is None or type(parts[0]) is Pinned:
            transfer.address.value = parts[0].ctypes.data
        else:
            transfer.elements[:] = parts[0].ravel()
            transfer.address.value = transfer.staging_address

    def _aim(self, transfer: Transfer) -> None:
        """Have a download go to memory that the caller can keep, or else to its staging."""
        dtype, nbytes = transfer.storage.dtype, transfer.nbytes.value
        if transfer.lent is not None:
            target, transfer.lent = transfer.lent[:nbytes].view(dtype), None
        elif transfer.staging is None:
            target = np.empty(nbytes // dtype.itemsize, dtype)
        else:
            transfer.address.value = transfer.staging_address
            return
        self.host[transfer.storage] = (target,)
        transfer.address.value = target.ctypes.data


def _replaceable(binding: Binding, capacity: Capacity) -> dict[Storage, int]:
    """Each buffer's number, by the storage that takes its last turn, if that fills most of it."""
    return {
        last: number
        for number, (*_, last) in enumerate(binding.script.plan.buffers)
        if last.kind is Kind.SCRATCH and 2 * binding.sizes(last.nbytes) >= capacity.buffers[number]
    }
