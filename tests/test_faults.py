"""Failed builds, launches and devices; several devices; the ends of a process; bad caches."""

import asyncio
import os
import signal
import subprocess
import threading

import anyio
import pytest
from traffic import (
    PATIENCE,
    assert_adds_one,
    calling,
    command_for,
    filled,
    jammed,
    model_of,
    output_of,
    own_device,
    plus_one,
    together,
    until,
)

import clsched
from clsched.device import api
from clsched.device.cache import Cache
from clsched.device.programs import Programs
from clsched.ops.custom import HostStep, Kernel
from support import GPU, assert_close, engine_for

OUT_OF_RESOURCES = -5


class Driver:
    """Makes calls into the driver fail. Slots bind them, so it must be there before an engine."""

    def __init__(self, monkeypatch):
        self.failures = {}
        """How many more calls of each name fail."""
        for library in (api.quick, api.blocking):
            for name in ("clEnqueueNDRangeKernel", "clEnqueueReadBuffer", "clWaitForEvents"):
                monkeypatch.setattr(library, name, self._faulty(name, getattr(library, name)))

    def _faulty(self, name, function):
        def call(*arguments):
            if not self.failures.get(name):
                return function(*arguments)
            self.failures[name] -= 1
            return OUT_OF_RESOURCES

        return call


@pytest.fixture
def driver(monkeypatch):
    return Driver(monkeypatch)


def test_no_program_is_released_while_another_is_being_built(monkeypatch):
    """That would corrupt the compiler of Intel's runtime."""
    source, released, during = "kernel void nothing() {}", [], []
    build, release = api.blocking.clBuildProgram, api.blocking.clReleaseProgram

    def dropping(*arguments):
        dropped.clear()
        during.extend(released)
        return build(*arguments)

    def watched(handle):
        released.append(handle)
        return release(handle)

    with own_device() as device:
        dropped = [device.programs.from_source(source)]
        handle = dropped[0].handle
        monkeypatch.setattr(device.workers, "queue", lambda job: job())
        monkeypatch.setattr(api.blocking, "clBuildProgram", dropping)
        monkeypatch.setattr(api.blocking, "clReleaseProgram", watched)
        kept = device.programs.from_source(source)
        anyio.run(until, lambda: handle in released)  # An earlier test may still be building.
    assert handle not in during and kept.handle not in released


@pytest.mark.anyio
async def test_a_failed_build_fails_only_the_requests_that_need_it(monkeypatch):
    def refuse(*arguments):
        raise clsched.DeviceError("the compiler crashed")

    source = "kernel void broken(global float* x, global float* y, int n) { oops; }"
    broken = model_of(lambda g, x: g.apply(Kernel(source, "broken"), x, name="mine"))
    unseen = model_of(lambda g, x: (x + 1).map("tanh").map("sin").map("abs") * 0 + x + 1)
    async with engine_for(broken) as bad, engine_for(unseen) as good:
        for ending in await together(bad, [filled(0)] * 3):
            assert isinstance(ending, clsched.DeviceError) and "mine" in str(ending)
        await assert_adds_one(good)
        with monkeypatch.context() as patch:
            patch.setattr(Programs, "get", refuse)
            with pytest.raises(clsched.DeviceError, match="crashed"):
                await good.run(filled(0, 5))
            await assert_adds_one(good)
        await assert_adds_one(good, rows=5)


@pytest.mark.anyio
@pytest.mark.parametrize("facts", [None, GPU])
@pytest.mark.parametrize(
    "call", ["clEnqueueNDRangeKernel", "clEnqueueReadBuffer", "clWaitForEvents"]
)
async def test_a_failed_command_fails_one_request(driver, call, facts):
    with own_device() as device:
        async with engine_for(plus_one(), facts=facts, device=device) as engine:
            await assert_adds_one(engine)
            driver.failures[call] = 1
            with pytest.raises(clsched.DeviceError, match="OUT_OF_RESOURCES"):
                await engine.run(filled(0))
            for number in range(3):
                await assert_adds_one(engine, number)
            await until(lambda: engine.stats().running == 0)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("anyio_backend", "error"),
    [("asyncio", asyncio.CancelledError), ("asyncio", StopIteration), ("trio", StopIteration)],
)
async def test_whatever_a_host_step_raises_its_request_ends(error):
    def step(x):
        if x[0, 0] < 0:
            raise error
        return x + 1

    async with engine_for(model_of(lambda g, x: g.apply(HostStep(step), x, name="mine"))) as engine:
        with anyio.fail_after(PATIENCE), pytest.raises(clsched.ModelError, match="mine"):
            await engine.run(filled(-1))
        await assert_adds_one(engine)


@pytest.mark.anyio
async def test_after_a_lost_device_every_waiter_gets_a_device_error(driver):
    async def never(x):
        entered.set()
        await anyio.sleep_forever()

    entered, parked = anyio.Event(), model_of(lambda g, x: g.apply(HostStep(never), x))
    with own_device() as device:
        first, second, third = (
            engine_for(graph, device=device) for graph in (plus_one(), plus_one(), parked)
        )
        async with first, second, third:
            await first.warmup(filled(0), tune=False)
            await assert_adds_one(second)
            async with calling() as calls:
                await calls.start(third, filled(0))
                await entered.wait()
                driver.failures = dict.fromkeys(["clEnqueueNDRangeKernel"], 10**9)
                for number in range(60):
                    await calls.start((first, second)[number % 2], filled(0, 1 + number // 50))
            assert {type(ending) for ending in calls.endings} == {clsched.DeviceError}
            with pytest.raises(clsched.DeviceError, match=r"lost.*new engine"):
                await first.run(filled(0))
    driver.failures = {}
    async with engine_for(plus_one()) as engine:
        await assert_adds_one(engine)


@pytest.mark.anyio
async def test_each_request_goes_to_the_least_loaded_device_that_works():
    with own_device() as first, own_device() as second:
        async with engine_for(plus_one(), device=[first, second], max_batch=1) as engine:
            await engine.warmup(filled(0), tune=False)
            assert engine.devices == (first, second)
            async with jammed(first) as calls:
                for number in range(10):
                    await calls.start(engine, filled(number))
                    await until(lambda: engine.stats().waiting + len(calls.order) > number)  # noqa: B023
                await until(lambda: len(calls.order) >= 5)
            assert [outputs["y"][0, 0] for outputs in calls.endings] == list(range(1, 11))

            kept = await engine.run(filled(0), keep_on_device=True)
            async with jammed(second):
                assert_close((await engine.run({"x": kept["y"]}))["y"], filled(2)["x"])
            first.fail("it was unplugged")
            await assert_adds_one(engine)
            await engine.warmup(filled(0, 3), tune=False)
            assert (await engine.explain(filled(0))).plans


@pytest.mark.anyio
async def test_an_engine_spans_all_the_runtimes_that_work():
    working = [listing.index for listing in clsched.devices() if not listing.problem]
    async with engine_for(plus_one(), device=working, max_batch=1) as engine:
        await engine.warmup(filled(0), tune=False)
        with engine.trace() as trace:
            async with anyio.create_task_group() as group:
                for number in range(40):
                    group.start_soon(assert_adds_one, engine, number)
    assert len({batch.device for batch in trace.batches}) == len(working)


BUSY = """
import anyio, clsched
from traffic import *

async def client(engine):
    while True:
        await assert_adds_one(engine)

async def busy(engine, group):
    for _ in range(16):
        group.start_soon(client, engine)
    await until(lambda: engine.stats().completed > 200)
"""


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_ctrl_c_ends_a_busy_process(backend):
    script = f"""{BUSY}
async def main():
    async with Engine(plus_one(), max_batch=2) as engine, anyio.create_task_group() as group:
        await engine.warmup(filled(0), tune=False)  # PoCL prints if a build is interrupted.
        await busy(engine, group)
        print("busy", flush=True)
        await anyio.sleep_forever()  # anyio's own exit from a group does not survive Ctrl-C.

import signal, warnings
warnings.filterwarnings("ignore", "coroutine .* never awaited")  # It may strike before an await.
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    anyio.run(main, backend={backend!r})
except* KeyboardInterrupt:
    print("interrupted")
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command_for(script), **pipes) as process:
        try:
            assert process.stdout.readline() == "busy\n"
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=PATIENCE) == ("interrupted\n", "")
        finally:
            process.kill()
    assert process.returncode == 0


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_ctrl_c_amid_the_bookkeeping_leaves_the_device_usable(backend):
    script = f"""{BUSY}
import heapq, signal

def interrupted_push(*arguments, push=heapq.heappush):
    if sys._getframe(1).f_globals["__name__"].startswith("clsched."):
        heapq.heappush = push
        signal.raise_signal(signal.SIGINT)
    push(*arguments)

async def main(interrupted):
    async with Engine(plus_one(), max_batch=2) as engine, anyio.create_task_group() as group:
        await engine.warmup(filled(0), tune=False)
        await busy(engine, group)
        if interrupted:
            heapq.heappush = interrupted_push
            await anyio.sleep_forever()
        group.cancel_scope.cancel()

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    anyio.run(main, True, backend={backend!r})
except* KeyboardInterrupt:
    print("interrupted")
anyio.run(main, False, backend={backend!r})
"""
    assert output_of(script) == "interrupted"


def test_a_process_may_end_with_an_open_engine_and_work_in_flight():
    script = f"""{BUSY}
import asyncio

async def main():
    engine = await clsched.Engine(plus_one()).__aenter__()
    await assert_adds_one(engine, rows=1 << 20)
    tasks = [asyncio.create_task(engine.run(filled(0, rows))) for rows in [1 << 20] * 8 + [77]]
    await asyncio.sleep(0.002)
    print(len(tasks))

asyncio.run(main())
"""
    assert output_of(script) == "9"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_child_of_a_fork_gets_a_clear_error_and_the_parent_goes_on():
    script = f"""{BUSY}
import sys, warnings
warnings.simplefilter("ignore", DeprecationWarning)
engine = anyio.run(clsched.Engine(plus_one()).__aenter__)
anyio.run(assert_adds_one, engine)

async def streamed():
    async with engine.stream([filled(0, 1 << 20)]) as results:
        await anext(results)

async def in_child():
    uses = [lambda: engine.run(filled(0)), lambda: engine.warmup(filled(0)), streamed]
    for use in [*uses, clsched.Engine(plus_one()).__aenter__]:
        try:
            await use()
        except clsched.DeviceError as error:
            print("fork" in str(error), flush=True)
    await engine.aclose()

if not (child := os.fork()):
    anyio.run(in_child)
    sys.exit(3)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
anyio.run(assert_adds_one, engine)
"""
    assert output_of(script).split() == ["True"] * 4 + ["3"]


def test_naming_the_engine_imports_nothing_slow():
    script = """
        import clsched
        clsched.Engine("model.onnx")
        print({"anyio", "numpy", "pyopencl", "structlog"} & set(sys.modules))
    """
    assert output_of(script) == "set()"


TUNED = """
import anyio, clsched
from traffic import *

async def main():
    weights = np.arange(64 * 32, dtype=np.float32).reshape(64, 32) % 7
    x = np.ones((8, 64), np.float32)
    async with clsched.Engine(model_of(lambda g, x: x @ weights, (8, 64)), max_batch=1) as engine:
        await engine.warmup({"x": x})
        assert ((await engine.run({"x": x}))["y"] == x @ weights).all()
        print(engine.stats().tuned)

anyio.run(main)
"""


def files_in(folder):
    return {path: path.stat().st_size for path in folder.rglob("*") if path.is_file()}


def test_later_processes_tune_nothing_and_survive_a_damaged_cache(tmp_path):
    assert int(output_of(TUNED, CLSCHED_CACHE=str(tmp_path))) > 0
    files = files_in(tmp_path)
    for _ in range(2):
        assert output_of(TUNED, CLSCHED_CACHE=str(tmp_path)) == "0"
        assert files_in(tmp_path) == files
    for number, path in enumerate(files):
        contents = path.read_bytes()
        path.write_bytes([contents[:-1], contents[:40] + b"\xff" + contents[41:], b""][number % 3])
    pipes = {"env": os.environ | {"CLSCHED_CACHE": str(tmp_path)}, "stdout": subprocess.DEVNULL}
    sharers = [subprocess.Popen(command_for(TUNED), **pipes) for _ in range(2)]
    assert [process.wait(PATIENCE) for process in sharers] == [0, 0]


def test_an_unwritable_home_never_stops_a_load(tmp_path, monkeypatch):
    (file := tmp_path / "file").touch()  # Permissions would not stop root.
    for name in ("CLSCHED_CACHE", "XDG_CACHE_HOME", "POCL_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    assert int(output_of(TUNED, HOME=str(file / "home"), TMPDIR=str(tmp_path))) > 0
    assert not list(tmp_path.glob("clsched*"))


def test_a_cache_takes_no_lock_and_gives_only_whole_entries(tmp_path, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    monkeypatch.setenv("CLSCHED_CACHE", str(tmp_path))
    versions, cache = [bytes([n]) * 100_000 for n in range(4)], Cache("kind", "device")
    cache.write("key", versions[0])

    def rewrite(contents):
        for _ in range(50):
            Cache("kind", "device").write("key", contents)

    (entry,) = files_in(tmp_path)
    with entry.open("rb") as locked:
        fcntl.flock(locked, fcntl.LOCK_EX)
        writers = [threading.Thread(target=rewrite, args=[each]) for each in versions]
        for writer in writers:
            writer.start()
        while any(writer.is_alive() for writer in writers):
            assert cache.read("key") in versions
    assert list(files_in(tmp_path)) == [entry]
    assert Cache("kind", "another device").read("key") is None
    entry.unlink()
    entry.mkdir()
    cache.write("key", b"new")
    assert cache.read("key") is None and not files_in(tmp_path)
