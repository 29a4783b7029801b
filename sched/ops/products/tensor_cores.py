"""Products on NVIDIA's tensor cores: halves as they are, float32 as three tf32 products."""

from __future__ import annotations

import itertools

from attrs import evolve, frozen

from clsched.extent import Sym, ceil_div, multiple_of, product, same, typical
from clsched.kernel import DeviceInfo, render
from clsched.ops.products.problem import Product
from clsched.ops.weights import WeightLayout
from clsched.site import Site
from clsched.tensor import FLOAT16, FLOAT32, INT32, DType, Kind, Storage, View

_LINE_BYTES = 128
_TAP_BITS = 30
"""The taps of the padded axes share a word with two flags."""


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

    @property
    def threads(self) -> int:
        return 32 * self.warps_down * self.warps_across

    def lower(self, problem: Product, site: Site) -> None:
        dtype = _operand_dtype(problem)
        line = _LINE_BYTES // dtype.itemsize
        if not _can_copy(problem) and _worth_arranging(problem):
            problem = evolve(problem, source=site.arranged(problem.source, dtype=dtype))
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
            shared["arrivals"] = code.write(View.whole(Storage(INT32, count, Kind.ZEROED), (count,)))
        definitions = "" if problem.half else render("tf32.cl", {})
        if self.warpgroups:
            definitions = render("wgmma.cl", {"columns": warp_columns})
        bits = (axis.taps * axis.padded for axis in problem.window)
        launch = code.launch(
            "products/tensor_cores",
            tiles=product(grid),
            threads=self.threads,
            local_bytes=stages * (self.rows + self.columns) * _LINE_BYTES,
            flops=problem.flops * (1 if problem.half else 6),
            definitions=definitions,
            variant=variant,
            problem=problem,
            grid=grid,
            line=line,
            steps=steps,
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
        site.emit(launch)


def _operand_dtype(problem: Product) -> DType:
    return FLOAT16 if problem.half else FLOAT32


def _can_copy(problem: Product) -> bool:
    """Whether the source is made of aligned 16-byte chunks that can be copied as they are."""
    source, dtype = problem.source, _operand_dtype(problem)
    outer = zip(source.shape[:-1], source.strides[:-1], strict=True)
    strides = (stride for extent, stride in outer if not same(extent, 1))
    return (
        source.dtype == dtype
        and same(source.strides[-1], 1)
        and all(
            multiple_of(extent, 16 // dtype.itemsize)
            for extent in (problem.channels, source.offset, *strides)
        )
    )


def _worth_arranging(problem: Product) -> bool:
    """Gathering waits for memory at each step, so a long reduction repays a copy first."""
    chunk = 16 // _operand_dtype(problem).itemsize
    return multiple_of(problem.channels, chunk) and typical(problem.depth) > 256


def variants(problem: Product, device: DeviceInfo) -> list[TensorCores]:
    if not device.ptx or sum(a.taps for a in problem.window if a.padded) > _TAP_BITS:
        return []
    return [TensorCores(64, 64, 4, 2, 4)]
