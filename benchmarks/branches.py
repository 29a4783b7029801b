"""Times eight independent branches of narrow kernels, with the same launches on 1 to 8 queues.

Each kernel is a softmax over one long row, which keeps one work-group busy.
"""

import argparse
import asyncio
import statistics

import numpy as np

import clsched
from benchmarks.peers import TOLERANCES
from benchmarks.peers.own import request_times
from benchmarks.report import print_table
from benchmarks.samples import relative_error
from clsched.builder import GraphBuilder, Tensor
from clsched.kernel import Launch

BRANCHES, WIDTH = 8, 1024
_ROUNDS = 5


def branch(x: Tensor, number: int, repeats: int, depth: int) -> Tensor:
    """From `WIDTH` numbers to as many, through `depth` kernels on a row `repeats` times as long."""
    row = (x * _factors(number, repeats)).reshape(-1)
    for _ in range(depth):
        row = (row.softmax() * (repeats * WIDTH)).map("tanh")
    return row[-WIDTH:]


def expected(x: np.ndarray, number: int, repeats: int, depth: int) -> np.ndarray:
    row = (x.astype(np.float64) * _factors(number, repeats)).ravel()
    for _ in range(depth):
        row = np.tanh(np.exp(row) / np.exp(row).mean())
    return row[-WIDTH:]


def _factors(number: int, repeats: int) -> np.ndarray:
    return np.linspace(0, 1 + number / 8, repeats, dtype=np.float32)[:, None]


async def main(options: argparse.Namespace) -> None:
    x = np.random.default_rng(0).standard_normal(WIDTH, np.float32)
    sizes = [(number, options.length // WIDTH, options.depth) for number in range(BRANCHES)]
    g = GraphBuilder("branches")
    source = g.input("x", x.shape)
    g.output("y", g.concat([branch(source, *size) for size in sizes], 0))
    graph, want = g.build(), np.concatenate([expected(x, *size) for size in sizes])

    times: dict[int | None, list[float]] = {queues: [] for queues in (1, 2, 4, 8, None)}
    launches = {}
    for queues in [*times] * _ROUNDS:
        async with clsched.Engine(graph, queues=queues, device=options.device) as engine:
            times[queues] += await request_times(engine, {"x": x}, options.seconds / _ROUNDS)
            error = relative_error((await engine.run({"x": x}))["y"], want)
            if error > TOLERANCES["fp32"]:
                raise SystemExit(f"with queues={queues} the relative error is {error:.1e}")
            actions = [step.action for step in (await engine.plan({"x": x})).steps]
            launches[queues] = sorted(a.name for a in actions if isinstance(a, Launch))
            title = f"{BRANCHES} narrow branches on {engine.device.name}"
    if launches[8] != launches[1]:
        raise SystemExit("the plans for 1 and 8 queues have different launches")
    medians = {queues: statistics.median(each) for queues, each in times.items()}
    rows = [
        [str(q or "default"), str(len(launches[q])), f"{t * 1e3:.3f}", f"{medians[1] / t:.2f}"]
        for q, t in medians.items()
    ]
    print_table(title, ["queues", "launches", "median ms", "speed-up"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.branches", description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--length", type=int, default=1 << 18, help="of a row")
    parser.add_argument("--depth", type=int, default=6, help="softmaxes in a branch")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each number of queues")
    asyncio.run(main(parser.parse_args()))
