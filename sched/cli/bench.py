"""Measures latency and throughput, from NumPy inputs to NumPy outputs."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Sequence

import numpy as np
from attrs import asdict, frozen

from clsched import Engine
from clsched.cli import text
from clsched.cli.arrays import Arrays
from clsched.cli.inputs import described


@frozen
class Round:
    clients: int
    requests: int
    requests_per_second: float
    requests_per_batch: float
    p50_seconds: float
    p90_seconds: float
    p99_seconds: float


async def measure(
    engine: Engine, inputs: Arrays, clients: Sequence[int], seconds: float, as_json: bool
) -> None:
    start = time.perf_counter()
    await engine.run(inputs)
    first = time.perf_counter() - start
    if not as_json:
        print(f"{text.printable(engine.name)} on {engine.device.name}, with {described(inputs)}")
        print(f"The first request took {text.duration(first)}, compiling included.\n", flush=True)
    if max(clients) > 1:
        await engine.warmup(inputs, tune=False)
    rounds = []
    for count in clients:
        await _round(engine, inputs, count, seconds / 10)  # Allocates what so many need.
        rounds.append(await _round(engine, inputs, count, seconds))
    if as_json:
        report = {
            "model": engine.name,
            "device": engine.device.name,
            "shapes": {name: array.shape for name, array in inputs.items()},
            "first_request_seconds": first,
            "rounds": [asdict(each) for each in rounds],
        }
        print(json.dumps(report, indent=2))
        return
    text.print_table(
        [">Clients", ">Requests", ">p50", ">p90", ">p99", ">Requests/s", ">Requests/batch"],
        [
            [
                *(each.clients, f"{each.requests:,}"),
                *map(text.duration, (each.p50_seconds, each.p90_seconds, each.p99_seconds)),
                *(f"{each.requests_per_second:,.1f}", f"{each.requests_per_batch:.1f}"),
            ]
            for each in rounds
        ],
    )


async def _round(engine: Engine, inputs: Arrays, clients: int, seconds: float) -> Round:
    """Each client sends its next request when it has the answer to its last."""
    latencies: list[float] = []

    async def client() -> None:
        while True:
            sent = time.perf_counter()
            await engine.run(inputs)
            answered = time.perf_counter()
            latencies.append(answered - sent)
            if not answered - start < seconds:
                return

    before = Counter(engine.stats().batches)
    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    elapsed = time.perf_counter() - start
    batches = Counter(engine.stats().batches) - before
    merged = sum(n * count for n, count in batches.items()) / batches.total() if batches else 1
    quantiles = np.quantile(latencies, [0.5, 0.9, 0.99], method="inverted_cdf").tolist()
    return Round(clients, len(latencies), len(latencies) / elapsed, merged, *quantiles)
