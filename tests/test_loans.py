"""Large outputs that arrive in memory which the caller then keeps."""

import gc
import os
from functools import partial

import anyio
import numpy as np
import pytest
from traffic import filled, plus_one, together

from clsched.ops.custom import HostStep
from clsched.queues import loans
from support import CPU, GPU, assert_close, engine_for, graph_of, normal, reference

pytestmark = pytest.mark.anyio
COLUMNS = loans.LEAST_BYTES // 4


@pytest.fixture(params=[CPU, GPU], ids=["cpu", "gpu"])
def lending_engine(request):
    return partial(engine_for, plus_one(("batch", COLUMNS)), facts=request.param)


async def result(engine, number):
    return (await engine.run(filled(number, columns=COLUMNS)))["y"]


def is_lent(array):
    return any(np.shares_memory(array, block.memory) for block in [*loans._trusted])


async def first_lent(make):
    with anyio.fail_after(60):
        while not is_lent(array := await make()):  # noqa: ASYNC110
            await anyio.sleep(0.001)
    return array


async def test_a_result_stays_as_it_is_while_any_view_of_it_lives(lending_engine):
    async with lending_engine() as engine:
        corner = (await first_lent(lambda: result(engine, 6)))[0, -3:].view(np.int32)
        kept = [await result(engine, number) for number in range(30)]
        assert not all(map(is_lent, kept))
    gc.collect()
    assert [(y.min(), y.max()) for y in kept] == [(n, n) for n in range(1, 31)]
    assert corner.view(np.float32).tolist() == [7, 7, 7]


async def test_memory_that_was_dropped_is_lent_again(lending_engine):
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
    async with engine_for(plus_one(("batch", COLUMNS)), facts=GPU, max_batch=8) as engine:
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


def after_others(g, x):
    """Both outputs take the last turns in their buffers."""
    results = [x]
    for _ in range(14):
        results.append(results[-1].softmax() * 100 + x)
    return results[3], results[-1]


def before_others(g, x):
    """The first output is downloaded early, and other tensors then take its buffer."""
    y = g.apply(HostStep(np.negative), early := x + 1)
    for _ in range(3):
        y = y.softmax() * 100 + x
    return early, y


@pytest.mark.parametrize("function", [after_others, before_others])
async def test_a_cpu_computes_in_the_memory_that_it_lends(rng, function):
    graph, _ = graph_of(function, normal(rng, 7, COLUMNS // 4))
    async with engine_for(graph, facts=CPU) as engine:

        async def checked():
            inputs = {"x0": normal(rng, 6, COLUMNS // 4) / 10}
            assert_close(got := await engine.run(inputs), reference(graph, inputs))
            return got["y1"]

        held = [await first_lent(checked) for _ in range(4)]
        copies = [y.copy() for y in held]
        assert not is_lent(await checked())
    np.testing.assert_equal(held, copies)


async def test_no_more_than_the_limit_is_pinned(monkeypatch, lending_engine):
    monkeypatch.setattr(loans, "_MOST_BYTES", loans.LEAST_BYTES - 1)
    async with lending_engine() as engine:
        for number in range(20):
            assert not is_lent(await result(engine, number))
            await anyio.sleep(0.001)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
async def test_a_forked_child_has_its_own_copy_and_the_parent_pins_anew(lending_engine):
    async with lending_engine() as engine:
        y = await first_lent(lambda: result(engine, 1))
        if not (child := os.fork()):
            intact = (y == 2).all()
            y[:] = 0
            os._exit(0 if intact else 1)
        assert os.waitpid(child, 0)[1] == 0  # noqa: ASYNC222
        assert (y == 2).all() and not is_lent(y)
        assert ((await first_lent(lambda: result(engine, 4))) == 5).all()
