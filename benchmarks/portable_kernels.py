"""Time the portable kernels for convolutions on a spread of layers, beside their estimates.

Each line is one variant: microseconds on the device, GFLOP/s, and its rank among the candidates
that tuning would see (0 is the default). Every result is compared with the direct kernel's.
"""

import argparse
import contextlib
import multiprocessing
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from clsched.device.facts import describe
from clsched.extent import traced
from clsched.formula import Result
from clsched.kernel import DeviceInfo, Launch, program_source
from clsched.ops.products import Product, cpu, gpu, tiled
from clsched.ops.products.direct import Direct
from clsched.ops.products.problem import Variant
from clsched.ops.products.winograd import Winograd, patchings
from clsched.ops.window import slide
from clsched.site import Draft, Site
from clsched.tensor import FLOAT32, Array, Kind, Storage, View


class Layer(NamedTuple):
    side: int
    channels: int
    columns: int
    taps: int = 1
    stride: int = 1


LAYERS = [
    Layer(224, 3, 64, 7, 2),
    Layer(112, 16, 96),
    Layer(112, 16, 16, 3),
    Layer(56, 64, 256),
    Layer(56, 256, 64),
    Layer(56, 144, 24),
    Layer(56, 64, 64, 3),
    Layer(56, 128, 128, 3, 2),
    Layer(28, 128, 512),
    Layer(28, 512, 128),
    Layer(28, 128, 128, 3),
    Layer(28, 32, 96, 3),
    Layer(14, 256, 1024),
    Layer(14, 1024, 256),
    Layer(14, 512, 32),
    Layer(14, 256, 256, 3),
    Layer(14, 144, 288, 3),
    Layer(7, 512, 2048),
    Layer(7, 2048, 512),
    Layer(7, 512, 512, 3),
    Layer(7, 48, 128, 3),
    Layer(1, 2048, 1000),
]

_timing: AbstractContextManager[Any] = contextlib.nullcontext()
"""Workers build at once, and take turns on the device."""


def problem_of(layer: Layer, batch: int) -> Product:
    side, channels, columns, taps, stride = layer
    window = slide((side, side), (taps, taps), stride, 1, taps // 2)
    source = View.fresh(FLOAT32, (1, batch, side, side, channels))
    kernel = (taps, taps) if taps > 1 else ()
    shape = (1, columns, *kernel, channels)
    weights = View.whole(Storage(FLOAT32, columns * taps**2 * channels, Kind.WEIGHT, b"w"), shape)
    target = View.fresh(FLOAT32, (1, batch, *(axis.outputs for axis in window), columns))
    return Product(source, weights, Result(target, FLOAT32), 1, window if kernel else ())


def beyond_candidates(problem: Product, device: DeviceInfo) -> Iterator[Variant]:
    """Variants that the estimates leave out, to show whether they are right to."""
    if device.is_cpu:
        return
    every = tiled.every_variant(problem, device)
    shapes = list(dict.fromkeys(variant.shape for variant in every))[:9]
    yield from (variant for variant in every if variant.shape in shapes)
    for patches in patchings(problem)[:1]:
        yield from (
            Winograd(patches.outputs, v) for v in tiled.variants(patches.products(), device)
        )


class Bench:
    def __init__(self, platform: str, problem: Product) -> None:
        platforms = (p for p in cl.get_platforms() if platform.lower() in p.name.lower())
        device = next(platforms).get_devices()[0]
        self.device, self.problem = describe(device, portable=True), problem
        self.context = cl.Context([device])
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        self.queue = cl.CommandQueue(self.context, properties=profiling)
        self.kernels: dict[str, cl.Kernel] = {}
        rng = np.random.default_rng(0)
        self.operands = {
            view.storage: self.upload(rng.standard_normal(traced(view.size), np.float32))
            for view in (problem.source, problem.weights)
        }

    def upload(self, array: Array) -> cl.Buffer:
        return cl.Buffer(self.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=array)

    def prepare(self, variant: Variant) -> Draft:
        draft = Draft(self.device, {}, half=False)
        variant.lower(self.problem, Site(draft, "", (), (), self.problem.result))
        for launch in (*(step.action for step in draft.steps), *draft.weights.values()):
            if isinstance(launch, Launch) and launch.name not in self.kernels:
                program = cl.Program(self.context, program_source([launch], self.device))
                self.kernels[launch.name] = cl.Kernel(program.build("-w"), launch.name)
        return draft

    def run(self, draft: Draft, repeats: int) -> tuple[float, Array]:
        """The least seconds on the device, and the start and end of the result."""
        buffers = dict(self.operands)

        def buffer(storage: Storage) -> cl.Buffer:
            if storage not in buffers:
                make = draft.weights.get(storage)
                if callable(make):
                    return buffers.setdefault(storage, self.upload(make()))
                buffers[storage] = cl.Buffer(self.context, 0, traced(storage.nbytes))
                if make:
                    enqueue(make).wait()
            return buffers[storage]

        def enqueue(launch: Launch) -> cl.Event:
            bound: list[Any] = [
                buffer(a) if isinstance(a, Storage) else np.int32(traced(a))
                for a in launch.arguments
            ]
            for index in launch.images:
                texel = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT)
                shape, flags = (bound[index].size // 16,), cl.mem_flags.READ_ONLY
                bound[index] = cl.create_image(
                    self.context, flags, texel, shape, buffer=bound[index]
                )
            kept.append(bound)
            size = (traced(launch.tiles) * launch.threads,)
            return self.kernels[launch.name](self.queue, size, (launch.threads,), *bound)

        kept: list[list[Any]] = []
        launches = [step.action for step in draft.steps if isinstance(step.action, Launch)]
        rounds = [list(map(enqueue, launches)) for _ in range(repeats)]
        target = self.problem.result.view.storage
        ends = np.empty((2, min(traced(target.size), 1 << 14)), np.float32)
        for part, offset in zip(ends, (0, traced(target.nbytes) - ends[0].nbytes), strict=True):
            cl.enqueue_copy(self.queue, part, buffer(target), src_offset=offset)
        return min(sum(e.profile.end - e.profile.start for e in r) for r in rounds) / 1e9, ends


def measure(job: tuple[str, Layer, int]) -> str:
    platform, layer, batch = job
    problem = problem_of(layer, batch)
    bench = Bench(platform, problem)
    candidates = (cpu if bench.device.is_cpu else gpu).variants(problem, bench.device)
    variants = dict.fromkeys([Direct(), *candidates, *beyond_candidates(problem, bench.device)])
    direct, *drafts = map(bench.prepare, variants)
    with _timing:
        _, expected = bench.run(direct, 1)
        timed = [bench.run(draft, 9 if bench.device.is_cpu else 3) for draft in drafts]
    lines = [f"## {layer} batch {batch}"]
    for (seconds, got), variant in sorted(
        zip(timed, list(variants)[1:], strict=True), key=lambda p: p[0][0]
    ):
        error = np.linalg.norm(got - expected) / np.linalg.norm(expected)
        rank = candidates.index(variant) if variant in candidates else "-"
        rate = traced(problem.flops) / seconds / 1e9
        verdict = "" if error < 1e-5 else "WRONG "
        lines.append(f"{seconds * 1e6:8.1f} {rate:6.0f} {rank} {verdict}{error:.0e} {variant}")
    return "\n".join(lines)


def _share(lock: AbstractContextManager[Any]) -> None:
    global _timing
    _timing = lock


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("platform", help="part of the OpenCL platform's name")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--layers", type=int, nargs="+", default=range(len(LAYERS)))
    parser.add_argument("--processes", type=int, default=os.cpu_count(), help="1 for a CPU device")
    args = parser.parse_args()
    jobs = [(args.platform, LAYERS[n], batch) for n in args.layers for batch in args.batches]
    spawn = multiprocessing.get_context("spawn")
    with spawn.Pool(args.processes, _share, (spawn.Lock(),)) as pool:
        for report in pool.imap_unordered(measure, jobs):
            print(report, flush=True)


if __name__ == "__main__":
    main()
