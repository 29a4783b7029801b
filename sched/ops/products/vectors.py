"""Products on a CPU: a block of results stays in SIMD registers for the whole sum."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from attrs import evolve, frozen

from clsched.codegen import Code, worth_prefetching
from clsched.extent import Extent, Sym, ceil_div, multiple_of, product, same, typical
from clsched.kernel import DeviceInfo, render
from clsched.ops.products.bordered import without_padding
from clsched.ops.products.problem import Product
from clsched.ops.weights import WeightLayout
from clsched.ops.window import tap_count
from clsched.site import Site
from clsched.tensor import FLOAT32, DType, Kind

_MOST_ROWS = 8
"""Each row takes a general register for its pointer."""
_MANY_ROWS = 840
"""A multiple of every height."""
_SHORT_RUN = 8
"""With fewer channels, finding each tap's pixels costs more than a padded copy of the source."""
_GENERAL_WORK = 4096
"""Weights for each row, from which on dividing by arguments costs nothing that shows."""
_LONG_SUM = 64
"""From this length on, a sum hides the prefetches for its epilogue."""
_SHORT_EPILOGUE = 6
"""Up to this length, an epilogue for each register repays the time to compile it."""
_PAIRED_USES = 48
"""A cell that is in so many products repays converting it."""
_TILE_FLOPS = 1 << 18
"""Less work than this does not pay for handing a tile to a core."""
_LONGEST_TILE_FLOPS = 1 << 24
"""At the end of a launch, cores wait for the last tile."""


@frozen
class Vectors:
    """A block is `rows` by `panels`. A panel of the weights is `vectors` of `width` columns."""

    rows: int
    vectors: int
    width: int
    panels: int = 1

    terms: ClassVar[int] = 1
    """That a lane takes in one step."""

    @property
    def panel(self) -> int:
        return self.vectors * self.width

    @property
    def columns(self) -> int:
        return self.panels * self.panel

    @property
    def layout(self) -> WeightLayout:
        return WeightLayout((("g", None), ("o", None), ("r", None), ("o", self.panel)))

    def dtypes(self, problem: Product) -> tuple[DType, DType]:
        """Of the source, and of the weights. With few rows, the time is that of reading those."""
        constant = problem.weights.storage.kind is Kind.WEIGHT
        return FLOAT32, problem.operand_dtype if constant else FLOAT32

    def lower(self, problem: Product, site: Site) -> None:
        source_dtype, dtype = self.dtypes(problem)
        weights = problem.pack_weights(site, self.layout, dtype)
        depth, flops = problem.depth, problem.flops
        problem = _as_runs(problem, site, source_dtype)
        # A general kernel serves many layers, so that fewer programs are built.
        code = Code(site.device, general=typical(depth * problem.columns) >= _GENERAL_WORK)
        zeros = None
        if any(axis.padded for axis in problem.window):
            zeros = code.read(site.table(np.zeros(int(problem.channels), source_dtype)))
        rows, columns = self._tile(problem, site.device)
        grid = (ceil_div(problem.rows, rows), ceil_div(problem.columns, columns))
        # Neighbouring tiles go to one core. They share whichever operand is the larger.
        by_rows = typical(problem.rows * problem.channels) >= typical(problem.columns * depth)
        steps = (product(grid), *((grid[1], 1) if by_rows else (1, grid[0])))
        place = [
            f"(uint)tile / {code.argument(step)} % {code.argument(count)}"
            for step, count in zip(steps, (problem.batches, *grid), strict=True)
        ]
        out, ragged = problem.write_result(code), not multiple_of(problem.columns, self.width)
        pace = self._pace(problem, columns, by_rows, self.terms * dtype.itemsize)
        long_sum = not problem.window and typical(depth) >= _LONG_SUM and self.vectors > 1
        streams = [
            access
            for access in (out.target, *out.operands.values())
            if site.device.prefetch
            and not problem.window
            and access.contiguous(self.width)
            and access.view.storage.kind is not Kind.WEIGHT
            and (long_sum or worth_prefetching(access.view, site.device))
        ]
        # A narrow block has no loads to spare. Wide ones all prefetch, and so share a program.
        wanted = self.vectors > 1 or not by_rows or worth_prefetching(problem.source, site.device)
        prefetches = site.device.prefetch and wanted and self.panels == 1
        launch = code.launch(
            "products/vectors",
            tiles=problem.batches * product(grid),
            threads=1,
            flops=flops,
            bands=problem.bands(rows) if same(grid[1], 1) else None,
            definitions=render("products/pairs.cl", {}) if self.terms == 2 else "",
            block=self,
            pace=prefetches and code.argument(pace),
            by_rows=code.argument(int(by_rows)),
            problem=problem,
            place=place,
            tile_rows=code.argument(rows),
            tile_columns=code.argument(columns),
            ragged=ragged,
            unrolled=not ragged
            and out.target.contiguous(self.width)
            and len(problem.result.assignments) <= _SHORT_EPILOGUE,
            streams=streams,
            whole_blocks=multiple_of(problem.columns, self.columns),
            source=problem.read_source(code),
            weights=code.read(weights, (0,), (1,), (2,), range(3, weights.rank)),
            zeros=zeros,
            out=out,
        )
        site.emit(launch)

    def cycles(self, rows: int, columns: int) -> float:
        """For one term of all sums, on a core that does two loads and two FMAs in a cycle."""
        weights = self.panels * self.vectors
        sums, loads = self.rows * weights, self.rows + weights
        each = (max(sums, loads, 9) + (self.rows + 3 * weights) / 8) / 2
        return _blocks(rows, self.rows) * _blocks(columns, self.columns) * each

    def _pace(
        self, problem: Product, tile_columns: int, by_rows: bool, weight_bytes: int
    ) -> Extent:
        """The bytes to prefetch for each term: of the next rows, or of the next tile's weights."""
        if not by_rows:
            return -(-weight_bytes * self.panel // _blocks(problem.rows, self.rows))
        if problem.window or not problem.source.is_dense():
            return 0
        return -(-4 * self.rows * self.columns // tile_columns)

    def _tile(self, problem: Product, device: DeviceInfo) -> tuple[int, int]:
        """A tile's rows and columns. Its weights stay in the core's cache while its rows pass."""
        depth, batches = typical(problem.depth), typical(problem.batches)
        down = _blocks(problem.rows, self.rows)
        across = _blocks(problem.columns, self.columns)
        fitting = max(1, device.cache_bytes // 4 // (4 * depth * self.columns))
        wanted = min(16 * device.compute_units, typical(problem.flops) // _TILE_FLOPS)
        wanted = max(wanted, typical(problem.flops) // _LONGEST_TILE_FLOPS)
        tiles = [1, -(-across // fitting)]
        enough = -(-2 * _TILE_FLOPS // (2 * self.rows * across * self.columns * max(depth, 1)))
        if tiles[1] == 1 and down >= enough * wanted:  # Short tiles let a reader follow closely.
            return enough * self.rows, across * self.columns
        while batches * tiles[0] * tiles[1] < wanted and (tiles[0] < down or tiles[1] < across):
            tall = down * self.rows / tiles[0] > across * self.columns / tiles[1] / 2
            tiles[0 if tiles[1] >= across or (tall and tiles[0] < down) else 1] *= 2
        return -(-down // tiles[0]) * self.rows, -(-across // tiles[1]) * self.columns


@frozen
class Pairs(Vectors):
    """For quantised operands. As 16-bit integers, two terms take one multiplication."""

    terms = 2

    @property
    def layout(self) -> WeightLayout:
        return WeightLayout((*super().layout.axes, ("r", 2)))

    def dtypes(self, problem: Product) -> tuple[DType, DType]:
        return np.dtype(np.int16), np.dtype(np.int16)


def _blocks(extent: Extent, size: int) -> int:
    return max(1, -(-typical(extent) // size))


def _as_runs(problem: Product, site: Site, dtype: DType) -> Product:
    """The problem with a source of that dtype, and as many taps as possible as channels.

    The weights are left as they were. Where padding remains, channels are contiguous and fixed.
    """
    source, channels = problem.source, problem.channels
    short = isinstance(channels, Sym) or channels < _SHORT_RUN
    scattered = not same(source.strides[-1], 1) and not same(channels, 1)
    padded = any(axis.padded for axis in problem.window)
    if (padded and (short or scattered)) or (problem.window and short and scattered):
        problem = without_padding(problem, site, dtype)
    elif source.dtype != dtype:
        problem = evolve(problem, source=site.arranged(source, dtype=dtype))
    if not problem.window or any(axis.padded for axis in problem.window):
        return problem
    source, (*outer, line) = problem.source, problem.window
    if not same(source.strides[-2] * line.dilation, channels * source.strides[-1]):
        return problem
    starts = source.shape[-2] - (line.taps - 1) * line.dilation
    source = evolve(source, shape=(*source.shape[:-2], starts, channels * line.taps))
    return evolve(problem, source=source, window=(*outer, evolve(line, taps=1)))


def _suits_pairs(problem: Product, device: DeviceInfo) -> bool:
    uses = typical(problem.columns * tap_count(problem.window))
    offered = problem.exact and device.pairs and uses >= _PAIRED_USES
    return offered and multiple_of(problem.channels, 2)


def variants(problem: Product, device: DeviceInfo) -> list[Vectors]:
    width, rows, columns = device.vector_width, typical(problem.rows), typical(problem.columns)
    while width > 2 and width >= 2 * columns:
        width //= 2
    paired = width == 8 and _suits_pairs(problem, device)
    kind = Pairs if paired else Vectors
    # Products of pairs pass through registers of their own.
    registers = device.vector_registers - 3 * paired

    def blocks(vectors: int) -> Iterator[Vectors]:
        for height in range(min(_MOST_ROWS, (registers - 1) // vectors - 1), 0, -1):
            # Few rows leave registers for more panels, and need them to hide a sum's latency.
            panels = min(max(1, 8 // (height * vectors)), _blocks(columns, vectors * width))
            yield kind(height, vectors, width, panels)

    def cost(vectors: int) -> float:
        """A panel and the next one should leave half of the cache to the rows."""
        crowding = 16 * typical(problem.depth) * vectors * width / device.cache_bytes
        return next(blocks(vectors)).cycles(_MANY_ROWS, columns) * (9 + min(max(crowding, 1), 8))

    # The panel ignores the number of rows, so that all batch sizes share one layout.
    counts = range(2 if columns > width else 1, device.vector_registers // 16 + 3)
    ranked = sorted(counts, key=cost)
    return [min(blocks(n), key=lambda block: block.cycles(rows, columns)) for n in ranked[:2]]
