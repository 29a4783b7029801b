"""Large outputs that are downloaded straight into memory which the caller then keeps."""

import gc
import os
from functools import partial

import anyio
import numpy as np
import pytest
from traffic import filled, plus_one, together

from clsched.queues import loans
from support import GPU, engine_for

pytestmark = pytest.mark.anyio
COLUMNS = loans.LEAST_BYTES // 4


def lending_engine(**options):
    return engine_for(plus_one(("batch", COLUMNS)), facts=GPU, **options)


async def result(engine, number):
    return (await engine.run(filled(number, columns=COLUMNS)))["y"]


def is_lent(array):
    return any(np.shares_memory(array, block.memory) for block in [*loans._trusted])


async def first_lent(make):
    with anyio.fail_after(60):
        while not is_lent(array := await make()):  # noqa: ASYNC110
            await anyio.sleep(0.001)
    return array


async def test_a_result_stays_as_it_is_while_any_view_of_it_lives():
    async with lending_engine() as engine:
        corner = (await first_lent(lambda: result(engine, 6)))[0, -3:].view(np.int32)
        kept = [await result(engine, number) for number in range(30)]
        assert not all(map(is_lent, kept))
    gc.collect()
    assert [(y.min(), y.max()) for y in kept] == [(n, n) for n in range(1, 31)]
    assert corner.view(np.float32).tolist() == [7, 7, 7]


async def test_memory_that_was_dropped_is_lent_again():
    async with lending_engine() as engine:
        await first_lent(lambda: result(engine, 0))
        places = []
        for number in range(40):
            y = await first_lent(partial(result, engine, number))
            assert (y == number + 1).all() and y.flags.carray
            places.append(y.ctypes.data)
        assert len(set(places)) <= 4


async def test_the_requests_of_a_batch_get_their_own_rows():
    requests = [filled(number, columns=COLUMNS) for number in range(8)]
    async with lending_engine(max_batch=8) as engine:
        await engine.warmup(requests[0], tune=False)
        batches = []

        async def last_of_a_batch():
            batches[:] = [outputs["y"] for outputs in await together(engine, requests)]
            return batches[-1]

        await first_lent(last_of_a_batch)
        assert max(engine.stats().batches) > 1
        batches[-1][:] = -1
        await together(engine, requests[::-1])
    assert [(y.min(), y.max()) for y in batches] == [(n, n) for n in (1, 2, 3, 4, 5, 6, 7, -1)]


async def test_no_more_than_the_limit_is_pinned(monkeypatch):
    monkeypatch.setattr(loans, "_MOST_BYTES", loans.LEAST_BYTES - 1)
    async with lending_engine() as engine:
        for number in range(20):
            assert not is_lent(await result(engine, number))
            await anyio.sleep(0.001)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
async def test_a_forked_child_has_its_own_copy_and_the_parent_pins_anew():
    async with lending_engine() as engine:
        y = await first_lent(lambda: result(engine, 1))
        if not (child := os.fork()):
            intact = (y == 2).all()
            y[:] = 0
            os._exit(0 if intact else 1)
        assert os.waitpid(child, 0)[1] == 0  # noqa: ASYNC222
        assert (y == 2).all() and not is_lent(y)
        assert ((await first_lent(lambda: result(engine, 4))) == 5).all()
