"""Small models, and ways to hold requests up and to collect how they end."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import anyio
import numpy as np
import pyopencl as cl
from pyopencl.array import to_device

from clsched import Engine, GraphBuilder
from clsched.device import Device, open_device
from clsched.dispatch import Dispatcher
from clsched.ops.custom import HostStep
from clsched.ops.gather import Gather

PATIENCE = 120
"""Seconds after which a test has hung, however loaded the machine is."""
TABLE = np.arange(48, dtype=np.float32).reshape(12, 4)


def model_of(function, shape=("batch", 4), dtype=np.float32, name="model"):
    """The graph of y = function(builder, x)."""
    g = GraphBuilder(name)
    g.output("y", function(g, g.input("x", shape, dtype)))
    return g.build()


def plus_one(shape=("batch", 4)):
    return model_of(lambda g, x: x + 1, shape, name="plus one")


def lookup(index=lambda x: x):
    def rows(g, x):
        return g.apply(Gather(), TABLE, index(x), name="lookup")

    return model_of(rows, ("batch",), np.int64, "lookup")


def filled(number, rows=1, columns=4):
    return {"x": np.full((rows, columns), number, np.float32)}


async def assert_adds_one(engine, number=7, rows=1, **options):
    outputs = await engine.run(filled(number, rows), **options)
    np.testing.assert_array_equal(outputs["y"], filled(number + 1, rows)["x"], strict=True)


async def until(condition):
    with anyio.fail_after(PATIENCE):
        while not condition():  # noqa: ASYNC110
            await anyio.sleep(0.001)


class Calls:
    """Requests on tasks of their own."""

    def __init__(self, group):
        self._group = group
        self.endings = []
        """Each one's outputs or exception; None if it has not ended or was cancelled."""
        self.scopes = []
        self.order = []
        """Their numbers, as they end."""

    async def start(self, engine, inputs, **options):
        """Returns once the request has been made, so that they arrive in order."""
        number, scope = len(self.endings), anyio.CancelScope()
        self.endings.append(None)
        self.scopes.append(scope)

        async def call(task_status):
            task_status.started()
            with scope:
                try:
                    self.endings[number] = await engine.run(inputs, **options)
                except Exception as error:
                    self.endings[number] = error
            self.order.append(number)

        await self._group.start(call)


@contextlib.asynccontextmanager
async def calling():
    with anyio.fail_after(PATIENCE):
        async with anyio.create_task_group() as group:
            yield Calls(group)


@contextlib.asynccontextmanager
async def jammed(device, then=1):
    """Within the block, new requests for the device wait. After it, `then` fly at a time."""
    schedule, entered, opened = device.part(Dispatcher).schedule, anyio.Event(), anyio.Event()

    async def hold(x):
        entered.set()
        await opened.wait()
        return x

    depth, graph = schedule.depth, model_of(lambda g, x: g.apply(HostStep(hold), x))
    try:
        async with Engine(graph, device=device) as blocker, calling() as own:
            await own.start(blocker, filled(0))
            await entered.wait()
            schedule.depth = 0
            async with calling() as calls:
                try:
                    yield calls
                finally:
                    schedule.depth = then
                    opened.set()
    finally:
        schedule.depth = depth


async def together(engine, requests):
    """How each of some requests ends, if all are waiting when the device becomes free."""
    async with jammed(engine.device) as calls:
        for inputs in requests:
            await calls.start(engine, inputs)
        await until(lambda: len(calls.order) + queued(engine) == len(requests))
    return calls.endings


def queued(engine):
    """Unlike `stats().waiting`, without the requests that still need converting or a plan."""
    return sum(len(runner.tenant.waiting) for runner in engine._model.runners)


@contextlib.contextmanager
def late_array(device, array):
    """A device array that has its contents only after the block."""
    queue, gate = device.new_queue(), cl.UserEvent(device.context)
    source, late = to_device(device.queue, array), to_device(device.queue, np.zeros_like(array))
    # A blocking write may land after it returns, and its zeros would then replace the copy.
    before = [gate, *source.events, *late.events]
    late.add_event(cl.enqueue_copy(queue, late.data, source.data, wait_for=before))
    late.origin = queue, source  # They must outlive the copy.
    try:
        yield late
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)


def command_for(script):
    """It can use this module's names."""
    here = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
    return [sys.executable, "-c", here + textwrap.dedent(script)]


def output_of(script, **environment):
    """What a new process prints. It must end well and without a word on stderr."""
    ended = subprocess.run(
        command_for(script),
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert (ended.returncode, ended.stderr) == (0, "")
    return ended.stdout.strip()


@contextlib.contextmanager
def own_device():
    """The usual device with a context, a budget and a fate of its own."""
    device = Device(open_device().cl_device)
    try:
        yield device
    finally:
        device.fail("the test has ended")
        device.workers.join()
