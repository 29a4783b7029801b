"""OpenCL's C interface, for what pyopencl does too slowly or with the GIL held.

Arguments go unconverted: pass a handle as `c_void_p` and a size as `c_size_t`.
"""

import ctypes
import sys
from collections.abc import Callable, Iterable, Sequence
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any, Protocol

import pyopencl as cl
from pyopencl import _cl

from clsched.errors import DeviceError

# Symbols are also found in an extension's dependencies, so this is the loader that pyopencl uses.
_LIBRARY = "OpenCL" if sys.platform == "win32" else _cl.__file__

blocking = ctypes.CDLL(_LIBRARY)
"""Calls that may take long. They release the GIL."""
quick = ctypes.PyDLL(_LIBRARY)
"""Calls that return in microseconds. Winning the GIL back from a busy thread would take longer."""

ZERO = c_size_t(0)
INT_BYTES, HANDLE_BYTES = c_size_t(4), c_size_t(ctypes.sizeof(c_void_p))
ROUND_BYTES = 2048
_EXECUTION_STATUS = int(cl.event_info.COMMAND_EXECUTION_STATUS)
_COMMAND_QUEUE = int(cl.event_info.COMMAND_QUEUE)


class _Wrapped(Protocol):
    @property
    def int_ptr(self) -> int: ...


def handle(item: _Wrapped) -> c_void_p:
    return c_void_p(item.int_ptr)


def failure(status: int, doing: str) -> DeviceError:
    codes: Any = cl.status_code  # Its stub lacks `to_string`.
    return DeviceError(f"{doing} failed with {codes.to_string(status, 'status %d')}")


def check(status: int, doing: str) -> None:
    if status:
        raise failure(status, doing)


def create(function: str, *arguments: object) -> c_void_p:
    """Call one of the functions that return an object and report through their last argument."""
    call, status = getattr(blocking, function), c_int()
    call.restype = c_void_p
    made = call(*arguments, byref(status))
    check(status.value, function)
    return c_void_p(made)


def handles(values: Sequence[int | None]) -> ctypes.Array[c_void_p]:
    return (c_void_p * len(values))(*values)


def wait(events: Sequence[int | None], library: ctypes.CDLL = blocking) -> None:
    """The one way to learn of a failed command that works on every runtime."""
    if events:
        check(library.clWaitForEvents(len(events), handles(events)), "running on the device")


def has_ended(event: c_void_p) -> bool:
    """Whether `wait` would return at once."""
    state = c_int()
    status = quick.clGetEventInfo(event, _EXECUTION_STATUS, INT_BYTES, byref(state), None)
    return bool(status) or state.value <= 0


def submit(events: Iterable[_Wrapped]) -> None:
    """Flush the queues of a caller's events. That of one which has ended may be gone."""
    for event in map(handle, events):
        if not has_ended(event):
            queue = c_void_p()
            quick.clGetEventInfo(event, _COMMAND_QUEUE, HANDLE_BYTES, byref(queue), None)
            if queue:  # A user event has none.
                quick.clFlush(queue)


def timestamp(event: int | None, moment: int) -> float:
    """One of a profiled command's times, in seconds on the device's clock."""
    time = c_uint64()
    status = quick.clGetEventProfilingInfo(
        c_void_p(event), int(moment), c_size_t(8), byref(time), None
    )
    check(status, "reading a profile")
    return time.value * 1e-9


def set_argument(kernel: c_void_p, index: int, value: Any) -> None:
    size = c_size_t(ctypes.sizeof(value))
    check(quick.clSetKernelArg(kernel, index, size, byref(value)), "binding a kernel's argument")


def free(buffer: cl.Buffer) -> None:
    """Blocks, but unlike pyopencl not with the GIL: the driver may wait for the device."""
    held = handle(buffer)
    quick.clRetainMemObject(held)
    buffer.release()
    blocking.clReleaseMemObject(held)


def zero(queue: c_void_p, buffer: c_void_p, nbytes: int) -> None:
    status = blocking.clEnqueueFillBuffer(
        queue, buffer, b"\0", c_size_t(1), ZERO, c_size_t(nbytes), 0, None, None
    )
    check(status, "allocating a buffer")


def in_round_sizes(transfer: Callable[..., int]) -> Callable[..., int]:
    """clEnqueueReadBuffer or clEnqueueWriteBuffer, with any odd bytes as a command of their own.

    Intel's CPU runtime copies with a kernel whose work-groups must divide the size. A large prime
    factor makes that up to 50 times slower.
    """

    def enqueue(
        queue: c_void_p,
        buffer: c_void_p,
        blocks: int,
        start: c_size_t,
        nbytes: c_size_t,
        address: c_void_p,
        *order: object,
    ) -> int:
        odd = nbytes.value % ROUND_BYTES
        if odd and (whole := nbytes.value - odd):
            offset, host = c_size_t(start.value + whole), c_void_p((address.value or 0) + whole)
            if status := transfer(queue, buffer, 0, offset, c_size_t(odd), host, *order[:2], None):
                return status
            nbytes = c_size_t(whole)
        return transfer(queue, buffer, blocks, start, nbytes, address, *order)

    return enqueue


def finish(queue: c_void_p) -> None:
    """Wait for a queue's commands, and report a failure among them."""
    event = c_void_p()
    check(blocking.clEnqueueMarkerWithWaitList(queue, 0, None, byref(event)), "ending a queue")
    try:
        wait([event.value])
    finally:
        quick.clReleaseEvent(event)
