"""Flights that the requests' own tasks stage, enqueue and poll for, as they do on a GPU."""

import asyncio
import random
import threading
from collections import Counter

import anyio
import numpy as np
import pytest
from traffic import PATIENCE, filled, model_of, plus_one, until

from clsched.device import open_device
from clsched.dispatch import Dispatcher, escort
from clsched.queues import LARGE_BYTES
from support import GPU, engine_for

pytestmark = pytest.mark.anyio
COLUMNS = LARGE_BYTES // 8
"""Two rows make a large transfer."""


@pytest.fixture
def escorted(monkeypatch):
    """The sizes of the flights that ended while a task polled, however slow this device is."""
    sizes, poll = [], escort.Escort.poll

    async def watched(self, flight, *arguments):
        if ended := await poll(self, flight, *arguments):
            sizes.append(len(flight.requests))
        return ended

    monkeypatch.setattr(escort.Escort, "poll", watched)
    monkeypatch.setitem(escort._POLL_SECONDS, "gpu", PATIENCE)
    monkeypatch.setattr(open_device().part(Dispatcher).schedule, "depth", 5)
    return sizes


def maxima(**options):
    graph = model_of(lambda g, x: x.reshape(-1, 4, COLUMNS // 4).max(2), ("batch", COLUMNS))
    return engine_for(graph, facts=GPU, **options)


async def answer(engine, number, rows=1):
    y = (await engine.run(filled(number, rows, COLUMNS)))["y"]
    assert y.shape[0] == rows
    return y.min(), y.max()


@pytest.mark.parametrize(("columns", "clients"), [(4, 12), (4, 50), (COLUMNS, 30)])
async def test_cancellations_among_batches_cost_the_others_nothing(escorted, columns, clients):
    choices, endings = random.Random(0), Counter()

    async def client(number):
        while not (escorted.count(4) > 10 and endings[True] > 20):
            inputs, number = filled(number, 1, columns), number + 100
            want = inputs["x"] + 1
            with anyio.move_on_after(choices.choice([0, 1e-3, *[PATIENCE] * 8])) as scope:
                assert np.array_equal((await engine.run(inputs))["y"], want)
            inputs["x"][:] = np.nan
            endings[scope.cancelled_caught] += 1

    async with engine_for(plus_one(("batch", columns)), facts=GPU, max_batch=4) as engine:
        await engine.warmup(filled(0, 1, columns), tune=False)
        with anyio.fail_after(PATIENCE):
            async with anyio.create_task_group() as group:
                for number in range(clients):
                    group.start_soon(client, number)
        await until(lambda: not engine.stats().running)
        assert engine.stats().completed == endings[False]


async def test_a_streams_loop_sees_its_items_through_in_order(escorted):
    async def frames():
        inputs = filled(0, 2, COLUMNS)
        for number in range(60):
            inputs["x"][:] = number
            yield inputs

    async with maxima(max_batch=1) as engine, engine.stream(frames()) as results:
        got = [(outputs["y"].min(), outputs["y"].max()) async for outputs in results]
    assert got == [(number, number) for number in range(60)]
    assert len(escorted) > 30


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_blocked_loop_does_not_hold_up_anothers_requests(escorted):
    async with maxima(max_batch=1) as engine:
        for _ in range(3):  # Enough slots for all.
            await asyncio.gather(*(answer(engine, 1, 2) for _ in range(8)))
        tasks = [asyncio.ensure_future(answer(engine, number, 2)) for number in range(8)]
        await asyncio.sleep(0)
        answers = []
        other = threading.Thread(target=lambda: answers.append(anyio.run(answer, engine, 9)))
        other.start()
        other.join(PATIENCE)
        assert answers == [(9, 9)]
        assert await asyncio.gather(*tasks) == [(number, number) for number in range(8)]
