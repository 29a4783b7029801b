"""Serve three small models from one event loop: a flood, steady traffic and urgent requests.

Usage: three_models.py [TRACE.json]

The trace, of a few more requests, opens at ui.perfetto.dev.
"""

import asyncio
import contextlib
import sys

import numpy as np

import clsched

rng = np.random.default_rng(0)


def weights(*shape):
    return rng.standard_normal(shape, np.float32) / 8


def photos():
    g = clsched.GraphBuilder("photos")
    x = g.conv(g.input("image", ("batch", 3, 64, 64)), weights(16, 3, 3, 3), strides=2).relu()
    x = g.conv(x, weights(32, 16, 3, 3), strides=2).relu()
    g.output("labels", (x.mean(2, 3) @ weights(32, 10)).softmax())
    return g.build(), lambda: {"image": rng.standard_normal((1, 3, 64, 64), np.float32)}


def search():
    g = clsched.GraphBuilder("search")
    words = g.gather(weights(1000, 64), g.input("tokens", ("batch", 16), np.int64))
    g.output("embedding", words.mean(1) @ weights(64, 32))
    return g.build(), lambda: {"tokens": rng.integers(1000, size=(1, 16))}


def fraud():
    g = clsched.GraphBuilder("fraud")
    hidden = (g.input("payment", ("batch", 24)) @ weights(24, 64)).relu()
    g.output("risk", (hidden @ weights(64, 1)).map("sigmoid"))
    return g.build(), lambda: {"payment": rng.standard_normal((1, 24), np.float32)}


TRAFFIC = [(photos, 32, -1), (search, 8, 0), (fraud, 1, 1)]
"""Each model with its number of clients and their priority."""


async def client(engine, request, priority, count):
    for _ in range(count):
        # A deadline cancels the request, and a real service would then answer with an error.
        with contextlib.suppress(TimeoutError, clsched.Overloaded):
            async with asyncio.timeout(10):
                await engine.run(request(), priority=priority)


async def main(trace_path=None):
    async with contextlib.AsyncExitStack() as stack:
        engines, clients = [], []
        for model, count, priority in TRAFFIC:
            graph, request = model()
            engine = await stack.enter_async_context(clsched.Engine(graph, max_batch=8))
            await engine.warmup(request(), tune=False)
            engines.append(engine)
            clients += [(engine, request, priority)] * count

        await asyncio.gather(*(client(*each, 50) for each in clients))
        for engine in engines:
            stats = engine.stats()
            print(
                f"{engine.name}: {stats.completed} requests in {sum(stats.batches.values())} "
                f"batches, median {stats.latency[0.5] * 1e3:.2f} ms, "
                f"p99 {stats.latency[0.99] * 1e3:.2f} ms"
            )

        if trace_path:
            with engines[0].trace() as trace:
                await asyncio.gather(*(client(*each, 3) for each in clients))
            trace.save(trace_path)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:2]))
