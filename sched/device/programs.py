"""Builds kernels, several to a program and several programs at once, and keeps their binaries."""

import contextlib
import functools
import hashlib
import itertools
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from ctypes import byref, c_char_p, c_size_t, c_void_p
from importlib.resources import files
from queue import SimpleQueue

import jinja2
import pyopencl as cl
from jinja2.bccache import Bucket

from clsched import ptx
from clsched.device import api
from clsched.device.builders import Builder, builder, most_builders
from clsched.device.cache import Cache
from clsched.device.program import Program
from clsched.device.workers import CORES, Workers
from clsched.errors import DeviceError
from clsched.kernel import DeviceInfo, Launch, program_source, templates
from clsched.log import log

_LOG_CHARACTERS = 4000
_BODIES_A_BUILDER = 6
"""So many kernels take about as long to build as a process does to start."""


class _StoredTemplates(jinja2.BytecodeCache):
    """Parsing the kernels' templates takes longer than compiling a model with them."""

    def __init__(self) -> None:
        settings = files("clsched").joinpath("kernel.py").read_text("utf-8")
        identity = hashlib.sha256(f"{sys.version} {jinja2.__version__} {settings}".encode())
        self._cache = Cache("templates", identity.hexdigest())

    def load_bytecode(self, bucket: Bucket) -> None:
        bucket.bytecode_from_string(self._cache.read(bucket.key) or b"")

    def dump_bytecode(self, bucket: Bucket) -> None:
        self._cache.write(bucket.key, bucket.bytecode_to_string())


type _Built = dict[str, Program | DeviceError]


class Programs:
    """A device's programs, by the names of their launches."""

    def __init__(
        self, context: cl.Context, device: cl.Device, identity: str, workers: Workers
    ) -> None:
        self._context = context
        self._device = device
        self._workers = workers
        exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = b"-w -cl-fp32-correctly-rounded-divide-sqrt" if exact else b"-w"
        self._cache = Cache("programs", f"{identity} {self._options!r}")
        # PoCL has a cache of its own, and would compile each kernel twice to hand out a binary.
        self._stores = device.platform.name not in ("Portable Computing Language", "Oclgrind")
        self._builds_serially = "cl_nv_compiler_options" in device.extensions.split()
        templates().bytecode_cache = _StoredTemplates()
        self._live = weakref.WeakValueDictionary[tuple[DeviceInfo, str], Program]()
        self._lock = threading.Lock()
        self.built = 0
        """How many programs were compiled from source."""

    def get(self, launches: Iterable[Launch], info: DeviceInfo) -> _Built:
        """For each launch's name, its program or why it has none."""
        distinct = {launch.name: launch for launch in launches}
        found: _Built = {}
        with self._lock:
            found.update((name, p) for name in distinct if (p := self._live.get((info, name))))
        if len(found) == len(distinct):
            return found

        start = time.perf_counter()
        stored: dict[bytes, list[str]] = {}
        for name in distinct:
            if name not in found and (key := self._cache.read(_entry(name, info))):
                stored.setdefault(key, []).append(name)
        loaded = self._workers.map(functools.partial(self._load, info), list(stored), CORES)
        for names, program in zip(stored.values(), loaded, strict=True):
            found.update((name, program) for name in names if program)

        missing = [launch for name, launch in distinct.items() if name not in found]
        for built in self._build_all(_shares(missing), info):
            found.update(built)
        with self._lock:
            self._live.update({(info, n): p for n, p in found.items() if isinstance(p, Program)})
        seconds = time.perf_counter() - start
        log("info", "built kernels", compiled=len(missing), stored=len(stored), seconds=seconds)
        return found

    def compiled(self, source: str, *, finishes: bool) -> tuple[Program, bytes]:
        """The program, and a binary to store if this driver's are stored."""
        program = self.from_source(source)
        binary = program.binary() if self._stores or finishes else b""
        if finishes and (finished := ptx.finished(binary)) != binary:
            program = self.from_binary(finished)
        return program, binary

    def stored(self, source: str) -> Program:
        """From the cache if it is there: merely waking Intel's compiler takes 120 MB."""
        key = hashlib.sha256(source.encode()).digest()
        if program := self._load(DeviceInfo(), key):
            return program
        program = self.from_source(source)
        if self._stores:
            self._cache.write(key.hex(), program.binary())
        return program

    def from_source(self, source: str) -> Program:
        texts = (c_char_p * 1)(source.encode())
        context = api.handle(self._context)
        return self._linked(api.create("clCreateProgramWithSource", context, 1, texts, None))

    def from_binary(self, binary: bytes) -> Program:
        context, devices = api.handle(self._context), api.handles([self._device.int_ptr])
        size, binaries = c_size_t(len(binary)), (c_char_p * 1)(binary)
        return self._linked(
            api.create(
                "clCreateProgramWithBinary", context, 1, devices, byref(size), binaries, None
            )
        )

    def _linked(self, handle: c_void_p) -> Program:
        program = Program(handle, self._workers)
        if status := program.build(self._options):
            wrapped = cl.Program.from_int_ptr(handle.value or 0)
            report = str(wrapped.get_build_info(self._device, cl.program_build_info.LOG))
            error = api.failure(status, f"building for {self._device.name.strip()}")
            raise DeviceError(f"{error}:\n{report.strip()[:_LOG_CHARACTERS]}")
        return program

    def _load(self, info: DeviceInfo, key: bytes) -> Program | None:
        if binary := self._cache.read(key.hex()):
            with contextlib.suppress(DeviceError):
                return self.from_binary(ptx.finished(binary) if info.ptx else binary)
        return None

    def _build_all(self, shares: Sequence[Sequence[Launch]], info: DeviceInfo) -> list[_Built]:
        if not self._builds_serially:
            return self._workers.map(functools.partial(self._build, info), shares, CORES)
        todo, built = iter(shares), SimpleQueue[_Built | Exception]()

        def work(elsewhere: Builder | None) -> None:
            for share in todo:
                try:
                    built.put(self._build(info, share, elsewhere))
                except Exception as error:
                    built.put(error)

        def assist(seat: int) -> None:
            with contextlib.suppress(OSError, EOFError), builder(self._device, seat) as elsewhere:
                work(elsewhere)

        bodies = sum(map(_bodies, itertools.chain(*shares)))
        wanted = min(len(shares) - 1, bodies // _BODIES_A_BUILDER - 1)
        for seat in range(min(wanted, most_builders(self._device))):
            self._workers.start(functools.partial(assist, seat))
        work(None)
        results = [built.get() for _ in shares]
        if errors := [result for result in results if isinstance(result, Exception)]:
            raise errors[0]
        return [result for result in results if isinstance(result, dict)]

    def _build(
        self, info: DeviceInfo, launches: Sequence[Launch], elsewhere: Builder | None = None
    ) -> _Built:
        source, finishes = program_source(launches, info), bool(info.ptx)
        try:
            binary = b""
            if elsewhere:
                with contextlib.suppress(OSError, EOFError):
                    binary = elsewhere.binary(source, finishes=finishes)
            if binary:
                program = self.from_binary(ptx.finished(binary) if finishes else binary)
            else:
                program, binary = self.compiled(source, finishes=finishes)
        except DeviceError as error:
            if len(launches) == 1:
                return {launches[0].name: error}
            half = len(launches) // 2
            return self._build(info, launches[:half]) | self._build(info, launches[half:])
        self.built += 1
        if self._stores:
            key = hashlib.sha256(source.encode()).digest()
            self._cache.write(key.hex(), binary)
            for launch in launches:
                self._cache.write(_entry(launch.name, info), key)
        return {launch.name: program for launch in launches}


def _shares(launches: Sequence[Launch]) -> list[list[Launch]]:
    """What to build together, the largest first.

    Each program has a fixed cost, so there are few. But one launch's definitions, which may be a
    user's macros, must not reach another.
    """
    kin: dict[str, list[Launch]] = {}
    for launch in sorted(launches, key=lambda launch: (-len(launch.stages), -len(launch.body))):
        kin.setdefault(launch.name if launch.stages else launch.definitions, []).append(launch)
    return [each[n::CORES] for each in kin.values() for n in range(min(CORES, len(each)))]


def _bodies(launch: Launch) -> int:
    return len({stage.launch.name for stage in launch.stages}) or 1


def _entry(name: str, info: DeviceInfo) -> str:
    """The cache entry that says which binary has a kernel."""
    return f"{name} {_surroundings(info)}"


@functools.cache
def _surroundings(info: DeviceInfo) -> str:
    """A digest of the source that a launch's name does not cover."""
    template = files("clsched.kernels").joinpath("program.cl").read_text("utf-8")
    return hashlib.sha256(f"{info}{template}{program_source([], info)}".encode()).hexdigest()
