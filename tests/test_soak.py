"""Requests to three models, a third of them cancelled and some bad."""

import gc
import mmap
import random
import sys
import threading
from collections import Counter
from pathlib import Path

import anyio
import anyio.lowlevel
import numpy as np
import pytest
from traffic import PATIENCE, TABLE, model_of, until

import clsched
from clsched.ops.custom import HostStep
from clsched.ops.gather import Gather
from support import engine_for, normal, reference

CLIENTS, ROUNDS = 50, 5


def models(rng):
    """Each with its requests and their answers, and with requests that must fail."""
    filters, matrix = normal(rng, 8, 3, 3, 3), normal(rng, 4, 16)

    def vision(g, x):
        features = g.conv(x, filters, pads=1).relu()
        return g.concat([features, g.pool(features, "max", 3, pads=1)], 1).mean(2, 3)

    def text(g, x):
        return (g.apply(Gather(), TABLE / 48, x) @ matrix).softmax()

    async def picky(x):
        await anyio.lowlevel.checkpoint()
        if np.isnan(x).any():
            raise ValueError("not a number")
        return x * 2

    def hosted(g, x):
        return g.apply(HostStep(picky, batchable=True), x + 1) @ matrix

    def answered(graph, arrays):
        return [(x, reference(graph, {"x": x})["y"]) for x in arrays]

    rows = [1, 1, 1, 2] * 16
    graph = model_of(vision, ("batch", 3, 8, 8))
    yield graph, answered(graph, [normal(rng, n, 3, 8, 8) for n in rows]), normal(rng, 1, 8, 8, 3)
    graph = model_of(text, ("batch", "length"), np.int64)
    tokens = [rng.integers(12, size=(n, rng.integers(5, 9))) for n in rows]
    yield graph, answered(graph, tokens), np.full((1, 6), 12)
    good = [(x, (x + 1) * 2 @ matrix) for x in (normal(rng, n, 4) for n in rows)]
    yield model_of(hosted), good, np.full((1, 4), np.nan, np.float32)


async def client(served, count, choices, endings):
    for _ in range(count):
        engine, good, bad = choices.choice(served)
        x, want = (bad, None) if choices.random() < 0.02 else choices.choice(good)
        x, doomed = x.copy(), choices.random() < 0.4
        # A deadline of 0 always strikes. The others find a request at any stage, or too late.
        seconds = choices.choice([0, 0, 1e-4, 1e-3, 3e-3]) if doomed else PATIENCE
        with anyio.move_on_after(seconds) as scope:
            try:
                got = (await engine.run({"x": x}, priority=choices.choice([0, 0, 0, 1])))["y"]
            except clsched.InputError, clsched.ModelError:
                assert want is None
                endings["failed"] += 1
            else:
                assert got.shape == want.shape and abs(got - want).max() < 1e-4
                endings["completed"] += 1
        assert doomed or not scope.cancelled_caught, "a request hung"
        endings["cancelled"] += scope.cancelled_caught
        x[...] = 99  # It is the caller's again.


def footprint(engine):
    gc.collect()
    return {
        "device": sum(engine.stats().memory.values()),
        "objects": len(gc.get_objects()),
        "threads": threading.active_count(),
        "resident": int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE,
    }


@pytest.mark.anyio
@pytest.mark.filterwarnings(
    "error::RuntimeWarning", "error::pytest.PytestUnraisableExceptionWarning"
)
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("requests", [3000, pytest.param(100_000, marks=pytest.mark.soak)])
async def test_no_wrong_result_no_hang_and_flat_memory(rng, requests):
    choices, endings, footprints = random.Random(0), Counter(), []
    cases = list(models(rng))
    first, second, third = engines = [engine_for(graph, max_batch=4) for graph, _, _ in cases]
    served = [(engine, *case[1:]) for engine, case in zip(engines, cases, strict=True)]
    async with first, second, third:
        for engine, good, _ in served:
            await engine.warmup({"x": good[0][0]}, tune=False)
        for _ in range(ROUNDS):
            async with anyio.create_task_group() as group:
                for _ in range(CLIENTS):
                    group.start_soon(
                        client, served, requests // ROUNDS // CLIENTS, choices, endings
                    )
            await until(lambda: not any(e.stats().running or e.stats().waiting for e in engines))
            footprints.append(footprint(first))
        stats = [engine.stats() for engine in engines]
    print(dict(endings), *footprints, sep="\n")
    assert endings.total() == requests
    assert endings["cancelled"] > requests / 10 and endings["failed"] > requests / 200
    assert {kind: sum(getattr(each, kind) for each in stats) for kind in endings} == endings
    assert all(max(each.batches) > 1 for each in stats)

    # Slots and threads are made as the most in flight at once rises, which has a bound.
    growth = {name: footprints[-1][name] - early for name, early in footprints[1].items()}
    assert growth["device"] < 1 << 20 and growth["threads"] < 40
    assert growth["objects"] < 20_000 and growth["resident"] < 40 << 20
