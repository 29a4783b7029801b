"""Finds the devices, and opens each once for the process."""

import atexit
import contextlib
import ctypes
import functools
import importlib.metadata
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from ctypes import byref, c_uint, c_uint64
from typing import Literal

import platformdirs
import pyopencl as cl
from attrs import frozen

from clsched.device import api
from clsched.device.device import Device
from clsched.device.facts import is_cpu
from clsched.errors import DeviceError
from clsched.log import log

type DeviceChoice = int | str | cl.Device | Device | None

_ADVICE = (
    "Install your GPU's OpenCL driver, or a runtime for the CPU: PoCL "
    "(`apt install pocl-opencl-icd`) or Intel's (`pip install 'clsched[cpu]'`)."
)
_FORKED = (
    "OpenCL cannot be used after a fork. Open engines only in the child, or start processes "
    "with multiprocessing's 'spawn' method."
)
_opened: list[Device] = []
_lent_folders: dict[int, str] = {}
"""By process, since the child of a fork must leave its parent's alone."""
_lock = threading.Lock()


@frozen
class DeviceListing:
    index: int
    """What `device=` and `CLSCHED_DEVICE` take."""
    name: str
    platform: str
    kind: Literal["cpu", "gpu"]
    driver: str
    compute_units: int
    memory_bytes: int
    problem: str | None
    """Why the device does not work, if so."""


def devices() -> list[DeviceListing]:
    """Every device, in order of preference. Blocks, since it tries a kernel on each."""
    listings = []
    for index, device in enumerate(_ranked()):
        try:
            _open(device)
            problem = None
        except DeviceError as error:
            problem = str(error)
        listings.append(
            DeviceListing(
                index,
                device.name.strip(),
                device.platform.name,
                "cpu" if is_cpu(device) else "gpu",
                device.driver_version,
                device.max_compute_units,
                device.global_mem_size,
                problem,
            )
        )
    return listings


def open_device(choice: DeviceChoice = None) -> Device:
    """The best working device among those that `choice`, or else `CLSCHED_DEVICE`, names."""
    ranked = _ranked()
    if isinstance(choice, Device):
        choice.check()
        return choice
    if isinstance(choice, cl.Device):
        return _open(choice)
    wanted = str(os.environ.get("CLSCHED_DEVICE", "") if choice is None else choice).lower()
    names = [_full_name(device) for device in ranked]
    if wanted.isdecimal() and len(wanted) < 3:  # Longer numbers are parts of names, like 4090.
        matches = ranked[int(wanted) : int(wanted) + 1]
    else:
        matches = [d for d, name in zip(ranked, names, strict=True) if wanted in name.lower()]
    if ranked and not matches:
        listed = "; ".join(f"{index}: {name}" for index, name in enumerate(names))
        raise DeviceError(f"no OpenCL device matches {wanted!r}. There are {listed}")
    problems = []
    for device in matches:
        try:
            return _open(device)
        except DeviceError as error:
            log("warning", "skipped a device", error=str(error))
            problems.append(f"{error}\n")
    raise DeviceError(f"no OpenCL device works. {''.join(problems)}{_ADVICE}")


def _full_name(device: cl.Device) -> str:
    platform = device.platform.name.replace("Portable", "PoCL, the Portable")
    return f"{device.name.strip()} ({'CPU' if is_cpu(device) else 'GPU'}, {platform})"


def _open(device: cl.Device) -> Device:
    with _lock:
        for known in _opened:
            if known.cl_device == device and not known.failure:
                return known
        try:
            _opened.append(Device(device))
        except (DeviceError, cl.Error) as error:
            raise DeviceError(f"{device.name.strip()} does not work: {error}") from error
        log("info", "opened device", device=_opened[-1].identity)
        return _opened[-1]


def _ranked() -> list[cl.Device]:
    if _first_process() != os.getpid():
        raise DeviceError(_FORKED)
    with _lock:
        return _discover()


@functools.cache
def _first_process() -> int:
    return os.getpid()


@functools.cache
def _discover() -> list[cl.Device]:
    def rank(device: cl.Device) -> tuple[bool, ...]:
        name = device.platform.name
        return name == "Oclgrind", is_cpu(device), _shares_memory(device), "Portable" in name

    return sorted(_all_devices(), key=rank)


def _shares_memory(device: cl.Device) -> bool:
    """A discrete GPU goes before an integrated one."""
    return is_cpu(device) or bool(device.get_info(cl.device_info.HOST_UNIFIED_MEMORY))


def _all_devices() -> Iterator[cl.Device]:
    _announce_intel_runtime()
    _lend_pocl_a_cache()
    # Loading the drivers takes long, and pyopencl would hold the GIL meanwhile.
    count = c_uint()
    if api.blocking.clGetPlatformIDs(0, None, byref(count)) or not count.value:
        return
    for platform in {(p.name, p.version): p for p in cl.get_platforms()}.values():
        every = c_uint64(cl.device_type.ALL)
        if not api.blocking.clGetDeviceIDs(api.handle(platform), every, 0, None, byref(count)):
            yield from platform.get_devices()


def _announce_intel_runtime() -> None:
    """The wheel's own ICD file holds a placeholder for a path."""
    for distribution in importlib.metadata.distributions(name="intel-opencl-rt"):
        for file in distribution.files or ():
            if file.name in ("libintelocl.so", "intelocl64.dll"):
                listed = os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep)
                paths = dict.fromkeys([*listed, os.path.realpath(file.locate())])
                os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join(filter(None, paths))


def _lend_pocl_a_cache() -> None:
    """It lists no device if it cannot write to its own, as in a container without a home."""
    if "POCL_CACHE_DIR" in os.environ or sys.platform != "linux":
        return
    folder = platformdirs.user_cache_path("pocl")
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        with contextlib.suppress(OSError):
            os.environ["POCL_CACHE_DIR"] = tempfile.mkdtemp(prefix="clsched-pocl-")
            _lent_folders[os.getpid()] = os.environ["POCL_CACHE_DIR"]


@atexit.register
def _stop() -> None:
    for device in _opened:
        if not device.forked:
            device.fail("the process is ending")
            device.workers.join()
    if folder := _lent_folders.get(os.getpid()):
        shutil.rmtree(folder, ignore_errors=True)


def _disown() -> None:
    """The child of a fork has none of the drivers' threads, and its locks may be held for ever."""
    for device in _opened:
        device.failure, device.forked = _FORKED, True
        device.workers.disown()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(device))  # Freeing it at exit would crash.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
