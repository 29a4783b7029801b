"""Times engines under load, and checks what they return against ONNX Runtime.

clients   128 tasks with one sample each, beside torch.compile with CUDA graphs on 4 and 8 threads
stream    a stream of batches, beside each of its stages alone and as a trace shows them in it
priority  the last model's latency at a high priority, idle and under a flood of the first
overhead  `run` on a graph of one node, and the CPU time of an idle engine
"""

import argparse
import asyncio
import contextlib
import itertools
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import to_device

import clsched
from benchmarks.peers import PEERS, TOLERANCES
from benchmarks.peers.base import timed
from benchmarks.peers.own import kernel_span, request_times
from benchmarks.peers.threaded import THREADS, ThreadedTorch
from benchmarks.report import print_table
from benchmarks.samples import Sample, add_arguments, make_samples, relative_error
from clsched.queues.copies import Copier

PARTS = ("clients", "stream", "priority", "overhead")
_SETTLING = 0.3
"""The share of a timing that runs first, untimed: slots and queues are made at their first use."""
_IN_FLIGHT = 8
_STAGES = ("upload", "launch", "download")
_PAUSE_SECONDS = 1e-3
"""Between urgent requests, so that they meet the flood at any point of its batches."""


@dataclass(frozen=True)
class Served:
    engine: clsched.Engine
    sample: Sample
    tolerance: float

    def check(self, outputs: Mapping[str, Any], row: int | None = None) -> None:
        arrays = [a if isinstance(a, np.ndarray) else a.get() for a in outputs.values()]
        error = self.sample.error(arrays) if row is None else self.sample.row_error(row, arrays)
        if error > self.tolerance:
            raise SystemExit(f"{self.engine.name} has a relative error of {error:.1e}")


@contextlib.asynccontextmanager
async def flood(served: Served, clients: int) -> AsyncIterator[None]:
    """Each client sends its next request when it has its answer. The last answers are checked."""
    going = True

    async def client(inputs: Mapping[str, Any]) -> dict[str, Any]:
        outputs = await served.engine.run(inputs)
        while going:
            outputs = await served.engine.run(inputs)
        return outputs

    rows = [number % served.sample.batch for number in range(clients)]
    tasks = [asyncio.create_task(client(served.sample.row(row))) for row in rows]
    try:
        yield
    finally:
        going = False
    for row, outputs in zip(rows, await asyncio.gather(*tasks), strict=True):
        served.check(outputs, row)


async def load_of(engine: clsched.Engine, seconds: float) -> tuple[float, float]:
    """Requests a second, and requests a batch."""
    await asyncio.sleep(_SETTLING * seconds)
    before, start = engine.stats(), time.perf_counter()
    await asyncio.sleep(seconds)
    after, elapsed = engine.stats(), time.perf_counter() - start
    completed = after.completed - before.completed
    batches = (Counter(after.batches) - Counter(before.batches)).total()
    return completed / elapsed, completed / max(batches, 1)


async def clients(
    models: Sequence[Served], peers: Sequence[ThreadedTorch], options: argparse.Namespace
) -> None:
    rows = []
    for number, served in enumerate(models):
        async with flood(served, options.clients):
            rate, batch = await load_of(served.engine, options.seconds)
        latency = served.engine.stats().latency[0.99]
        rows.append([served.engine.name, f"{rate:,.0f}", f"{batch:.1f}", f"{latency * 1e3:.1f}"])
        if peers:
            rates = [peers[number].rate(threads, options.seconds) for threads in THREADS]
            rows[-1] += [*(f"{each:,.0f}" for each in rates), f"{rate / max(rates):.2f}"]
    heads = ["model", "clsched", "mean batch", "p99 ms"]
    if peers:
        heads += [*(f"torch.compile, {threads} threads" for threads in THREADS), "ratio"]
    print_table(f"Requests a second from {options.clients} clients", heads, rows)


async def stream_seconds(served: Served, inputs: Mapping[str, Any], seconds: float) -> float:
    """For each item, once the stream is full."""

    async def endless() -> AsyncIterator[Mapping[str, Any]]:
        while True:
            yield inputs

    times: list[float] = []
    async with served.engine.stream(endless(), in_flight=_IN_FLIGHT) as results:
        async for outputs in results:
            times.append(time.perf_counter())
            if len(times) > 24 and times[-1] - times[0] > (1 + _SETTLING) * seconds:
                served.check(outputs)
                break
    steady = times[int(_SETTLING * len(times)) :]
    return (steady[-1] - steady[0]) / (len(steady) - 1)


async def compute_seconds(served: Served, seconds: float) -> float:
    """With inputs on the device: one request's kernels, or requests that leave it no gap."""
    engine = served.engine
    inputs = {n: to_device(engine.device.queue, a) for n, a in served.sample.inputs().items()}

    async def client(until: float) -> int:
        count = 0
        while time.perf_counter() < until:
            await engine.run(inputs, keep_on_device=True)
            count += 1
        return count

    served.check(await engine.run(inputs, keep_on_device=True))
    for share in (_SETTLING, 1):
        start = time.perf_counter()
        counts = await asyncio.gather(*(client(start + share * seconds) for _ in range(4)))
    together = (time.perf_counter() - start) / sum(counts)
    alone = [kernel_span(await engine.profile(inputs)) for _ in range(9)]
    return min(together, statistics.median(alone))


def copy_seconds(
    device: clsched.Device, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]
) -> dict[str, float]:
    """Into pinned memory and on to the device, and back."""

    def pinned(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [device.pinned(a.nbytes).view(a.dtype).reshape(a.shape) for a in arrays]

    # A stream needs at least two: one is filled while the other is uploaded.
    blocks, received = itertools.cycle([pinned(inputs), pinned(inputs)]), pinned(outputs)
    buffer = device.buffer(max(array.nbytes for array in (*inputs, *outputs)))
    copier = device.part(Copier)
    stages: dict[str, Callable[[], object]] = {
        "staging": lambda: copier.fill(
            [(b, [a]) for b, a in zip(next(blocks), inputs, strict=True)]
        ),
        "upload": lambda: [cl.enqueue_copy(device.queue, buffer, a) for a in next(blocks)],
        "download": lambda: [cl.enqueue_copy(device.queue, array, buffer) for array in received],
    }
    for _ in range(2):
        stages["staging"]()  # The first touch of a page is slow.
    return {name: statistics.median(timed(stage, 0.05)) for name, stage in stages.items()}


def busy_share(spans: Sequence[clsched.Span], kinds: Sequence[str]) -> float:
    """Of the time that all the spans cover, the part in which one of those kinds was running."""
    reached = start = min(span.start for span in spans)
    busy = 0.0
    for begun, ended in sorted((span.start, span.end) for span in spans if span.kind in kinds):
        busy += max(0.0, ended - max(begun, reached))
        reached = max(reached, ended)
    return busy / (max(span.end for span in spans) - start)


async def traced_stream(served: Served, seconds: float) -> list[str]:
    """An idle device points to the host, and shares that add up to `any` to stages in turn."""
    with served.engine.trace() as trace:
        whole = await stream_seconds(served, served.sample.inputs(), seconds)
    steady = trace.batches[int(_SETTLING * len(trace.batches)) :]
    spans = [span for batch in steady for span in batch.spans]
    shares = (busy_share(spans, kinds) for kinds in (*([kind] for kind in _STAGES), _STAGES))
    return [served.engine.name, f"{whole * 1e3:.3f}", *(f"{share:.0%}" for share in shares)]


async def stream(models: Sequence[Served], seconds: float) -> None:
    rows = []
    for served in models:
        engine, inputs = served.engine, served.sample.inputs()
        outputs = await engine.run(inputs)
        stages = copy_seconds(engine.device, [*inputs.values()], [*outputs.values()])
        stages["compute"] = await compute_seconds(served, seconds / 2)
        whole = await stream_seconds(served, inputs, seconds)
        times = [f"{each * 1e3:.3f}" for each in (*stages.values(), whole)]
        rows.append([engine.name, *times, f"{max(stages.values()) / whole:.0%}"])
    heads = ["model", *stages, "stream", "of the slowest stage's rate"]
    print_table(f"ms for each batch of {models[0].sample.batch}", heads, rows)
    rows = [await traced_stream(served, seconds / 2) for served in models]
    print_table("Busy in a traced stream", ["model", "ms a batch", *_STAGES, "any"], rows)


async def urgent_quantiles(served: Served, seconds: float) -> np.ndarray:
    """The median and the p99, in ms."""
    inputs, times, until = served.sample.row(0), [], time.perf_counter() + seconds
    while len(times) < 20 or time.perf_counter() < until:
        await asyncio.sleep(_PAUSE_SECONDS)
        start = time.perf_counter()
        outputs = await served.engine.run(inputs, priority=1)
        times.append(time.perf_counter() - start)
    served.check(outputs, 0)
    return np.quantile(times[int(_SETTLING * len(times)) :], [0.5, 0.99]) * 1e3


async def priority(bulk: Served, urgent: Served, options: argparse.Namespace) -> None:
    idle = await urgent_quantiles(urgent, options.seconds)
    async with flood(bulk, options.clients):
        (rate, _), busy = await asyncio.gather(
            load_of(bulk.engine, options.seconds), urgent_quantiles(urgent, 1.3 * options.seconds)
        )
    named = {"idle": idle, f"beside {rate:,.0f} {bulk.engine.name} a second": busy}
    rows = [[name, *(f"{ms:.3f}" for ms in each)] for name, each in named.items()]
    rows.append(["ratio", *(f"{ratio:.2f}" for ratio in busy / idle)])
    print_table(f"ms for an urgent {urgent.engine.name} request", ["", "median", "p99"], rows)


async def overhead(options: argparse.Namespace) -> None:
    g = clsched.GraphBuilder()
    g.output("y", g.input("x", ("batch", 16)) + 1)
    x = np.arange(16, dtype=np.float32)[None]
    async with clsched.Engine(g.build(), device=options.device) as engine:
        if relative_error((await engine.run({"x": x}))["y"], x + 1):
            raise SystemExit("the graph of one node gave a wrong result")
        times = await request_times(engine, {"x": x}, options.seconds / 2)
        await asyncio.sleep(0.2)
        start = time.process_time()
        await asyncio.sleep(0.5)
        busy = (time.process_time() - start) / 0.5
    cells = [*(f"{us:.1f}" for us in np.quantile(times, [0.5, 0.99]) * 1e6), f"{busy:.2%}"]
    print_table("A graph of one node", ["median µs", "p99 µs", "CPU when idle"], [cells])


async def main(options: argparse.Namespace, samples: Sequence[Sample]) -> None:
    async with contextlib.AsyncExitStack() as stack:
        wanted = "clients" in options.parts and options.peer
        peers = [ThreadedTorch(sample) for sample in samples if wanted]
        for peer in peers:
            stack.callback(peer.close)

        async def serve(sample: Sample) -> Served:
            settings = {
                name: getattr(options, name) for name in ("device", "portable", "max_batch")
            }
            engine = clsched.Engine(sample.model, precision=options.precision, **settings)
            await stack.enter_async_context(engine)
            await engine.warmup(sample.row(0), tune=False)
            return Served(engine, sample, TOLERANCES[options.precision])

        models = await asyncio.gather(*map(serve, samples))
        for peer in peers:
            peer.prepared.result()
        for served in models if options.tune else ():
            await served.engine.warmup(served.sample.row(0))
        if models:
            print(f"{models[0].engine.device.name}, {options.precision}")
        if "clients" in options.parts:
            await clients(models, peers, options)
        if "stream" in options.parts:
            await stream(models, options.seconds)
        if "priority" in options.parts:
            await priority(models[0], models[-1], options)
    if "overhead" in options.parts:
        await overhead(options)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.serving",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_arguments(parser, ["resnet50", "googlenet", "bert"], [32])
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--precision", choices=TOLERANCES, default="fp16")
    add("--clients", type=int, default=128)
    add("--max-batch", type=int)
    add("--seconds", type=float, default=1.0, help="for each timing")
    add("--tune", action="store_true", help="tune every size of batch first")
    add("--no-peer", dest="peer", action="store_false")
    options = parser.parse_args()
    options.peer &= PEERS["torch-compile-fp16"].installed()
    if set(options.parts) == {"overhead"}:
        options.models = []
    return options


if __name__ == "__main__":
    chosen = arguments()
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(chosen, make_samples(chosen, Path(folder))))
