"""Profiles one request, and checks from its measured times that four things happen at once:
an upload, LoopGather's offset preparation on the host, and kernels on two queues.
"""

import argparse
import asyncio
import itertools
from collections.abc import Sequence

import numpy as np

import clsched
from benchmarks.branches import WIDTH, branch, expected
from benchmarks.peers import TOLERANCES
from benchmarks.samples import relative_error
from clsched.builder import GraphBuilder
from clsched.queues.timeline import Span

_COLUMNS = 90
_REQUESTS = 9


def seconds_at_once(spans: Sequence[Span]) -> float:
    """How long an upload, a host step and kernels on two queues were all running."""
    total = 0.0
    for start, end in itertools.pairwise(sorted({t for s in spans for t in (s.start, s.end)})):
        running = [span for span in spans if span.start <= start and end <= span.end]
        queues = {span.queue for span in running if span.kind == "launch"}
        if len(queues) > 1 and {"upload", "host"} <= {span.kind for span in running}:
            total += end - start
    return total


def print_timeline(spans: Sequence[Span]) -> None:
    origin = min(span.start for span in spans)
    length = max(span.end for span in spans) - origin
    lines: dict[str, list[str]] = {}
    for span in spans:
        line = lines.setdefault(f"{span.queue}: {span.kind}", [" "] * _COLUMNS)
        first, last = (int((t - origin) / length * (_COLUMNS - 1)) for t in (span.start, span.end))
        line[first : last + 1] = "#" * (last + 1 - first)
    for name, line in sorted(lines.items()):
        print(f"{name:>22} |{''.join(line)}|")
    print(f"{'':>22} 0{f'{length * 1e3:.2f} ms':>{_COLUMNS + 1}}")


async def main(options: argparse.Namespace) -> int:
    rng = np.random.default_rng(0)
    table = rng.standard_normal(1000, np.float32)
    inputs = {
        "x": rng.standard_normal(WIDTH, np.float32),
        "rows": rng.integers(-len(table), len(table), (options.lookups // WIDTH, WIDTH)),
        "frames": rng.standard_normal((options.megabytes * 256, WIDTH), np.float32),
    }
    sizes = [(number, 1024, options.depth) for number in range(2)]
    want = [
        *(expected(inputs["x"], *size) for size in sizes),
        table[inputs["rows"]].max(0),
        inputs["frames"].max(0),
    ]
    g = GraphBuilder("overlap")
    x, rows, frames = (g.input(name, array.shape, array.dtype) for name, array in inputs.items())
    results = [*(branch(x, *size) for size in sizes), g.gather(table, rows).max(0), frames.max(0)]
    g.output("y", g.concat(results, 0))

    async with clsched.Engine(g.build(), queues=4, device=options.device) as engine:
        error = relative_error((await engine.run(inputs))["y"], np.concatenate(want))
        profiles = [await engine.profile(inputs) for _ in range(_REQUESTS)]
        print(f"On {engine.device.name}, with a relative error of {error:.1e}:")
    median = sorted(profiles, key=seconds_at_once)[_REQUESTS // 2]
    print_timeline(median)
    print(
        "An upload, offset preparation and kernels on two queues ran at once in "
        f"{sum(seconds_at_once(spans) > 0 for spans in profiles)} of {_REQUESTS} requests; "
        f"for {seconds_at_once(median) * 1e3:.3f} ms in the median one, above."
    )
    return int(error > TOLERANCES["fp32"] or not seconds_at_once(median))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.overlap", description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--lookups", type=int, default=4 << 20)
    parser.add_argument("--megabytes", type=int, default=32, help="of the uploaded input")
    parser.add_argument("--depth", type=int, default=60, help="kernels on each of the two queues")
    raise SystemExit(asyncio.run(main(parser.parse_args())))
