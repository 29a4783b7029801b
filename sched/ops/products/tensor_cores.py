"""Products on NVIDIA's tensor cores: halves as they are, float32 as three tf32 products."""

import functools
import itertools
import math
from typing import Any

from attrs import evolve, frozen

from clsched.extent import Sym, ceil_div, multiple_of, product, typical
from clsched.kernel import CHAIN_THREADS, DeviceInfo, render
from clsched.ops.products.chunks import in_chunks, is_in_chunks, padded_depth
from clsched.ops.products.problem import LINE_BYTES, Product
from clsched.site import Site
from clsched.tensor import FLOAT16, FLOAT32, INT32, Kind, Storage, View

_CANDIDATES = 6
_CHAIN_REGISTERS = 65536 // (2 * CHAIN_THREADS)
_TAP_BITS = 30
"""The taps of the padded axes share a word with two flags."""

_WARP_TILINGS = (
    (32, 64, 2, 4, 4), (32, 32, 2, 2, 6), (64, 32, 4, 2, 4), (64, 64, 4, 2, 3),
    (128, 16, 8, 1, 3), (128, 32, 8, 1, 3), (128, 64, 4, 2, 3), (128, 128, 2, 4, 3),
)  # fmt: skip
_HALF_TILINGS = (
    (64, 16, 4, 1, 10), (64, 32, 4, 1, 9), (64, 64, 4, 1, 3), (64, 64, 4, 1, 4), (64, 64, 4, 2, 7),
    (64, 96, 4, 1, 3), (64, 128, 4, 1, 3), (64, 128, 4, 2, 4), (128, 16, 8, 1, 3),
    (128, 32, 8, 1, 3), (128, 48, 8, 1, 4), (128, 64, 8, 1, 3), (128, 64, 8, 1, 4),
    (128, 96, 8, 1, 4), (128, 128, 8, 1, 3), (128, 128, 8, 1, 6), (128, 192, 8, 1, 5),
    (128, 256, 8, 1, 4), (256, 64, 8, 1, 5), (256, 128, 8, 1, 4),
)  # fmt: skip
_FLOAT_TILINGS = (
    (64, 16, 4, 1, 8), (64, 32, 4, 1, 3), (64, 32, 4, 1, 6), (64, 32, 4, 2, 6), (64, 64, 4, 1, 3),
    (64, 64, 4, 2, 5), (128, 16, 8, 1, 4), (128, 32, 8, 1, 4), (128, 48, 8, 1, 4),
    (128, 64, 8, 1, 3), (128, 96, 8, 1, 4), (128, 128, 8, 1, 4),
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
        dtype = problem.operand_dtype
        line = LINE_BYTES // dtype.itemsize
        if self.aligns:
            problem = in_chunks(problem, site, dtype)
        weights = problem.weights_in_lines(site)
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
        shared: dict[str, Any] = {}
        if self.splits > 1:
            count = product(grid[:-1])
            parts = View.fresh(FLOAT32, (count * self.splits * self.rows * self.columns,))
            shared["partials"] = code.write(parts)
            shared["arrivals"] = code.write(
                View.whole(Storage(INT32, count, Kind.ZEROED), (count,))
            )
        definitions = ""
        ring_bytes = local_bytes = stages * (self.rows + self.columns) * LINE_BYTES
        if self.warpgroups:
            definitions = render("wgmma.cl", {"columns": warp_columns, "half": problem.half})
            local_bytes += 0 if problem.half else 2 * self.columns * LINE_BYTES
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
        registers = self.registers(problem.half)
        resident = 2 if 2 * self.threads * registers <= 65536 else 0
        site.emit(evolve(launch, resident=resident, chainable=registers <= _CHAIN_REGISTERS))


def _can_copy(problem: Product) -> bool:
    return is_in_chunks(problem.source, problem.operand_dtype)


@functools.cache
def tilings(half: bool, device: DeviceInfo) -> list[TensorCores]:
    """Rows, columns, warps down and across, and stages. Most fit twice in local memory."""
    if device.ptx != 90:
        found = [TensorCores(*tiling) for tiling in _WARP_TILINGS]
    elif half:
        found = [TensorCores(*t, warpgroups=True, lag=int(t[-1] > 3)) for t in _HALF_TILINGS]
    else:
        found = [TensorCores(*tiling, warpgroups=True) for tiling in _FLOAT_TILINGS]
    room = device.local_bytes // LINE_BYTES
    fitted = (evolve(t, stages=min(t.stages, room // (t.rows + t.columns))) for t in found)
    return [tiling for tiling in fitted if tiling.stages > 1 + tiling.lag]


class _Estimates:
    """Microseconds, fitted to timings of 1,500 pairs of a layer and a variant on an H100."""

    def __init__(self, problem: Product, device: DeviceInfo) -> None:
        self._half, self._device = problem.half, device
        dtype = problem.operand_dtype
        self._line = LINE_BYTES // dtype.itemsize
        self._extents = [typical(n) for n in (problem.batches, problem.rows, problem.columns)]
        self._depths = {False: typical(problem.depth), True: typical(padded_depth(problem, dtype))}
        self._gathers = not _can_copy(problem)
        self._source_bytes = problem.source.footprint
        views = (problem.result.view, *(view for _, view in problem.result.operands))
        self._result_bytes = sum(view.footprint for view in views)

    def tiles(self, variant: TensorCores) -> int:
        batches, rows, columns = self._extents
        return batches * -(-rows // variant.rows) * -(-columns // variant.columns) * variant.splits

    def steps(self, variant: TensorCores) -> int:
        return -(-self._depths[variant.aligns] // (self._line * variant.splits))

    def microseconds(self, v: TensorCores) -> float:
        """A smooth maximum of three limits: a unit's rate, its groups' latency, and memory."""
        device, steps, area, lines = (
            self._device,
            self.steps(v),
            v.rows * v.columns,
            v.rows + v.columns,
        )
        multiplying = (1.5e-5 if self._half else 5.7e-5) * (1 if v.warpgroups else 2)
        step = math.hypot(1.4e-3 * lines, multiplying * area)
        if self._gathers and not v.aligns:
            step += 1e-4 * v.rows * self._line
        storing = 3e-5 * area * self._result_bytes / max(math.prod(self._extents), 1)
        alone = max(step + (0.04 if self._half else 0.2), 0.36 / (v.stages - 1 - v.lag))
        merging = 2 + 2.4e-5 * area * v.splits if v.splits > 1 else 0

        local_bytes = min(v.stages, steps) * lines * LINE_BYTES + 1024
        registers = v.threads * min(255, v.registers(self._half))
        resident = max(
            1, min(device.local_bytes // local_bytes, 65536 // registers, 2048 // v.threads)
        )
        queued = math.ceil(self.tiles(v) / device.compute_units)
        limits = (
            queued * (0.03 + steps * step + storing),
            math.ceil(queued / resident) * (0.8 + steps * alone + storing + merging),
            3.4e-5 * (self._source_bytes + self._result_bytes) / device.compute_units,
        )
        total: float = sum(limit**4 for limit in limits) ** 0.25
        if v.aligns:
            total += 5 + 1.6e-6 * self._source_bytes
        chainable = (
            v.registers(self._half) <= _CHAIN_REGISTERS and 2 * local_bytes < device.local_bytes
        )
        return total + (0 if chainable else 2)  # It would need a launch of its own.


def variants(problem: Product, device: DeviceInfo) -> list[TensorCores]:
    if not device.ptx or sum(a.taps for a in problem.window if a.padded) > _TAP_BITS:
        return []
    estimates, candidates = _Estimates(problem, device), []
    for tiling in tilings(problem.half, device):
        steps, room = estimates.steps(tiling), device.compute_units / estimates.tiles(tiling)
        candidates += [
            evolve(tiling, splits=splits, aligns=aligns)
            for splits in (1, 2, 3, 4, 6, 8, 12, 16)
            if splits == 1 or (room > 1.5 and splits <= 2 * room and steps >= 2 * splits)
            for aligns in ((False,) if _can_copy(problem) else (False, True))
        ]
    return sorted(candidates, key=estimates.microseconds)[:_CANDIDATES]
