"""Products on NVIDIA's tensor cores: halves as they are, float32 as three tf32 products."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from attrs import evolve, frozen

from clsched.extent import Sym, ceil_div, multiple_of, product, same, typical
from clsched.kernel import DeviceInfo, render
from clsched.ops.products.chunks import in_chunks, is_in_chunks
from clsched.ops.products.problem import Product
from clsched.ops.weights import WeightLayout
from clsched.site import Site
from clsched.tensor import FLOAT16, FLOAT32, INT32, DType, Kind, Storage, View

_LINE_BYTES = 128
_CANDIDATES = 8
_TAP_BITS = 30
"""The taps of the padded axes share a word with two flags."""

_WARP_TILINGS = (
    (32, 64, 2, 4, 4), (32, 32, 2, 2, 6), (64, 32, 4, 2, 4), (64, 64, 4, 2, 3),
    (128, 16, 8, 1, 3), (128, 32, 8, 1, 3), (128, 64, 4, 2, 3), (128, 128, 2, 4, 3),
)  # fmt: skip
_HALF_TILINGS = (
    (64, 16, 4, 1, 10), (64, 32, 4, 1, 9), (64, 32, 4, 2, 9), (64, 64, 4, 1, 3), (64, 64, 4, 2, 7),
    (64, 128, 4, 2, 3), (128, 16, 8, 1, 3), (128, 32, 8, 1, 3), (128, 32, 8, 1, 5),
    (128, 64, 8, 1, 3), (128, 96, 8, 1, 4), (128, 128, 8, 1, 3), (128, 128, 8, 1, 6),
    (128, 160, 8, 1, 5), (128, 192, 8, 1, 5), (128, 256, 8, 1, 4), (256, 128, 8, 1, 4),
    (64, 128, 4, 1, 3), (64, 96, 4, 1, 3), (128, 64, 8, 1, 4), (64, 128, 4, 2, 4), (64, 192, 4, 2, 3),
    (64, 256, 4, 2, 5), (256, 64, 8, 1, 5), (64, 64, 4, 1, 4), (128, 48, 8, 1, 4), (64, 32, 4, 1, 4),
)  # fmt: skip
_FLOAT_TILINGS = (
    (64, 16, 4, 1, 8), (64, 32, 4, 1, 6), (64, 32, 4, 2, 6), (64, 64, 4, 1, 3), (64, 64, 4, 2, 5),
    (64, 128, 4, 2, 3), (128, 16, 8, 1, 4), (128, 32, 8, 1, 4), (128, 64, 8, 1, 3),
    (128, 48, 8, 1, 4), (128, 96, 8, 1, 4), (128, 128, 8, 1, 4), (64, 32, 4, 1, 3),
)  # fmt: skip


@frozen
class TensorCores:
    """A work-group computes `rows` x `columns` results over one of `splits` parts of the depth."""

    rows: int
    columns: int
    warps_down: int
    warps_across: int
    stages: int
    splits: int = 1
    warpgroups: bool = False
    """Use wgmma, which reads local memory itself and runs in the background."""
    lag: int = 0
    """How many steps' wgmma may still run when the next begins. Each takes a stage."""
    aligns: bool = False
    """First copy a source that is not in whole chunks, rather than gather its elements."""

    @property
    def threads(self) -> int:
        return 32 * self.warps_down * self.warps_across

    def registers(self, half: bool) -> int:
        """About how many a work-item needs."""
        sums = self.rows * self.columns // self.threads
        if self.warpgroups:
            return 48 + sums if half else 68 + 3 * sums
        return 48 + sums * (5 if half else 10) // 4

    def lower(self, problem: Product, site: Site) -> None:
        dtype = _operand_dtype(problem)
        line = _LINE_BYTES // dtype.itemsize
        if self.aligns:
            problem = in_chunks(problem, site, dtype)
        layout = WeightLayout((("g", None), ("r", None), ("o", None), ("r", line)))
        weights = problem.pack_weights(site, layout, dtype)
        steps = ceil_div(problem.depth, line)
        down, across = ceil_div(problem.rows, self.rows), ceil_div(problem.columns, self.columns)
        grid = (problem.batches, down, across, self.splits)
        warp_columns = self.columns // self.warps_across
        run = 8 if problem.result.view.dtype == FLOAT16 and warp_columns % 32 == 0 else 4
        # A short reduction needs no ring, and more work-groups then fit on a compute unit.
        own_steps = self.stages if isinstance(steps, Sym) else -(-steps // self.splits)
        refills = own_steps >= self.stages - self.lag
        stages = self.stages if refills else own_steps
        variant = self if refills else evolve(self, stages=stages + 1, lag=0)

        code = site.code()
        shared = {}
        if self.splits > 1:
            count = product(grid[:-1])
            parts = View.fresh(FLOAT32, (count * self.splits * self.rows * self.columns,))
            shared["partials"] = code.write(parts)
            shared["arrivals"] = code.write(
                View.whole(Storage(INT32, count, Kind.ZEROED), (count,))
            )
        definitions = ""
        ring_bytes = local_bytes = stages * (self.rows + self.columns) * _LINE_BYTES
        if self.warpgroups:
            definitions = render("wgmma.cl", {"columns": warp_columns, "half": problem.half})
            local_bytes += 0 if problem.half else 2 * self.columns * _LINE_BYTES
        bits = (axis.taps * axis.padded for axis in problem.window)
        launch = code.launch(
            "products/tensor_cores",
            tiles=product(grid),
            threads=self.threads,
            local_bytes=local_bytes,
            flops=problem.flops * (1 if problem.half else 6),
            definitions=definitions,
            variant=variant,
            problem=problem,
            grid=grid,
            line=line,
            steps=steps,
            ring_bytes=ring_bytes,
            run=run,
            refills=refills,
            gathered=not _can_copy(problem),
            whole_lines=multiple_of(problem.depth, line),
            whole_runs=multiple_of(problem.columns, run),
            constant_weights=weights.storage.kind is Kind.WEIGHT,
            prefetch=refills and typical(product(grid)) <= 2 * site.device.compute_units,
            first_bits=list(itertools.accumulate(bits, initial=1)),
            strides=problem.source.strides[-1 - len(problem.window) : -1],
            source=problem.read_source(code),
            weights=code.read(weights),
            out=problem.write_result(code),
            **shared,
        )
        roomy = self.registers(problem.half) > 65536 // (2 * self.threads)
        site.emit(evolve(launch, resident=0 if roomy else 2, chainable=not roomy))


def _operand_dtype(problem: Product) -> DType:
    return FLOAT16 if problem.half else FLOAT32


def _can_copy(problem: Product) -> bool:
    return is_in_chunks(problem.source, _operand_dtype(problem))


def tilings(half: bool, device: DeviceInfo) -> Iterator[TensorCores]:
    """Rows, columns, warps down and across, and stages. Most fit twice in local memory."""
    if device.ptx != 90:
        yield from (TensorCores(*tiling) for tiling in _WARP_TILINGS)
    elif half:
        yield from (TensorCores(*t, warpgroups=True, lag=int(t[-1] > 3)) for t in _HALF_TILINGS)
    else:
        yield from (TensorCores(*tiling, warpgroups=True) for tiling in _FLOAT_TILINGS)


def _microseconds(variant: TensorCores, problem: Product, device: DeviceInfo) -> float:
    """An estimate, fitted to an H100."""
    line = _LINE_BYTES // _operand_dtype(problem).itemsize
    batches, rows, columns, depth = map(
        typical, (problem.batches, problem.rows, problem.columns, problem.depth)
    )
    steps = math.ceil(depth / line / variant.splits)
    tiles = batches * math.ceil(rows / variant.rows) * math.ceil(columns / variant.columns)
    rounds = math.ceil(tiles * variant.splits / device.compute_units)
    area = variant.rows * variant.columns
    loading = (variant.rows + variant.columns) * _LINE_BYTES / 60e3
    rate = 2.5e6 if variant.warpgroups else 1.5e6 if problem.half else 0.25e6
    step = 0.03 + max(loading, area * line / rate)
    merging = 1.5 + variant.splits * area * 4 / 50e3 if variant.splits > 1 else 0
    return rounds * (0.5 + steps * step + area / 10e3 + merging)


def variants(problem: Product, device: DeviceInfo) -> list[TensorCores]:
    if not device.ptx or sum(a.taps for a in problem.window if a.padded) > _TAP_BITS:
        return []
    steps = typical(problem.depth) * _operand_dtype(problem).itemsize // _LINE_BYTES
    candidates = []
    for tiling in tilings(problem.half, device):
        fitting = device.local_bytes // ((tiling.rows + tiling.columns) * _LINE_BYTES)
        tiling = evolve(tiling, stages=min(tiling.stages, fitting))
        down = math.ceil(typical(problem.rows) / tiling.rows)
        tiles = (
            typical(problem.batches) * down * math.ceil(typical(problem.columns) / tiling.columns)
        )
        candidates += [
            evolve(tiling, splits=splits)
            for splits in (1, 2, 3, 4, 6, 8, 12, 16)
            if splits == 1 or (tiles * splits <= 2 * device.compute_units and steps >= 2 * splits)
        ]
    if not _can_copy(problem):
        candidates += [evolve(variant, aligns=True) for variant in candidates]
    candidates.sort(key=lambda variant: _microseconds(variant, problem, device))
    return candidates[:_CANDIDATES]
