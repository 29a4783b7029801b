"""An opened device: what its engines share."""

import threading
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t
from typing import Any, cast

import numpy as np
import pyopencl as cl

from clsched.device import api
from clsched.device.facts import is_cpu
from clsched.device.programs import Programs
from clsched.device.workers import Workers
from clsched.errors import DeviceError
from clsched.log import log
from clsched.tensor import Array

_PROBE = "kernel void probe(global int* cell, int value) { *cell = value; }"


class Device:
    """A device that has built and run a kernel. Get one from an open engine."""

    def __init__(self, device: cl.Device) -> None:
        self.cl_device = device
        self.name: str = device.name.strip()
        self.is_cpu = is_cpu(device)
        platform = device.platform
        self.identity = f"{platform.name} {platform.version} {self.name} {device.driver_version}"
        properties = api.handles([cl.context_properties.PLATFORM, platform.int_ptr, 0])
        devices = api.handles([device.int_ptr])
        context = api.create("clCreateContext", properties, 1, devices, None, None)
        self.context = cl.Context.from_int_ptr(context.value or 0, retain=False)
        self.queue = self.new_queue()
        """For the caller's own pyopencl arrays. No request runs on it."""
        self.memory_budget: int = device.global_mem_size * (2 if self.is_cpu else 3) // 4
        """The bytes that all engines on this device may hold together. It can be changed."""
        self.workers = Workers()
        self.programs = Programs(self.context, device, self.identity, self.workers)
        self.failure: str | None = None
        """Why the device can no longer be used."""
        self.forked = False
        """Whether this is the child of a fork, where no lock or driver may be touched."""
        self.on_failure: list[Callable[[], None]] = []
        self._mapping_queue = self.new_queue()
        self._parts: dict[object, Any] = {}
        self._lock = threading.RLock()
        self._probe_program = self.programs.stored(_PROBE)
        self.probe()

    def __repr__(self) -> str:
        return f"<Device {self.name!r}>"

    def part[T](self, kind: Callable[[Device], T]) -> T:
        """This device's one instance of a class from a higher layer, such as its dispatcher."""
        with self._lock:
            if kind not in self._parts:
                self._parts[kind] = kind(self)
            return cast(T, self._parts[kind])

    def new_queue(self, *, profiled: bool = False) -> cl.CommandQueue:
        properties: Any = cl.command_queue_properties.PROFILING_ENABLE if profiled else 0
        return cl.CommandQueue(self.context, self.cl_device, properties)

    def buffer(self, nbytes: int) -> cl.Buffer:
        """OpenCL has no empty buffers, so an empty one gets a stand-in."""
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, max(nbytes, 16))

    def pinned(self, nbytes: int) -> Array:
        """Host bytes that the device can copy without the driver's help. Blocks."""
        flags, size = cl.mem_flags, (nbytes,)
        access: Any = cl.map_flags.READ | cl.map_flags.WRITE
        buffer = cl.Buffer(self.context, flags.READ_WRITE | flags.ALLOC_HOST_PTR, max(nbytes, 16))
        mapped = cl.enqueue_map_buffer(self._mapping_queue, buffer, access, 0, size, np.dtype("u1"))
        return cast(Array, mapped[0])

    def probe(self) -> None:
        """Raise `DeviceError` unless a kernel runs and its result comes back. Blocks."""
        kernel, one, cell = self._probe_program.kernel("probe"), c_size_t(1), c_int()
        try:
            queue, buffer = self.new_queue(), self.buffer(4)
            api.set_argument(kernel, 0, api.handle(buffer))
            api.set_argument(kernel, 1, c_int(42))
            status = api.blocking.clEnqueueNDRangeKernel(
                api.handle(queue), kernel, 1, None, byref(one), byref(one), 0, None, None
            ) or api.blocking.clEnqueueReadBuffer(
                api.handle(queue), api.handle(buffer), 1, api.ZERO, api.INT_BYTES, byref(cell),
                0, None, None,
            )  # fmt: skip
            api.check(status, "running a test kernel")
        except cl.Error as error:
            raise DeviceError(str(error)) from error
        finally:
            api.quick.clReleaseKernel(kernel)
        if cell.value != 42:
            raise DeviceError("a test kernel gave a wrong result")

    def fail(self, reason: str) -> None:
        """Refuse all work from now on."""
        if self.failure is None:
            self.failure = reason
            log("info", "device out of use", device=self.name, reason=reason)
            for listener in self.on_failure:
                listener()

    def check(self) -> None:
        if self.failure:
            raise DeviceError(f"{self.name}: {self.failure}")
