"""Products on any GPU, in OpenCL 1.2: tiles of both operands pass through local memory."""

import math

from attrs import frozen

from clsched.codegen import Access, Code, image_choices, lanes
from clsched.extent import Extent, ceil_div, multiple_of, product, same, typical
from clsched.formula import Result
from clsched.kernel import DeviceInfo
from clsched.ops.products.problem import Product
from clsched.ops.weights import WeightLayout
from clsched.site import Site
from clsched.tensor import FLOAT32, View

_LAYOUT = WeightLayout((("g", None), ("r", None), ("o", None), ("o", 4)))


@frozen
class TileShape:
    """A work-group has `rows` by `columns` results, and adds `depth` terms to them in a step.

    A work-item has `own_rows` by `own_columns` of them, and one of `slices` parts of each step.
    """

    rows: int
    columns: int
    depth: int
    own_rows: int
    own_columns: int
    slices: int = 1

    @property
    def threads(self) -> int:
        return self.rows // self.own_rows * (self.columns // self.own_columns) * self.slices

    @property
    def local_bytes(self) -> int:
        stage = self.rows * (self.depth + 4) + self.depth * self.columns
        return 4 * max(2 * stage, (self.slices > 1) * self.slices * self.rows * self.columns)


SHAPES = (
    TileShape(128, 128, 16, 8, 8),
    TileShape(128, 64, 16, 8, 8),
    TileShape(128, 64, 16, 8, 4),
    TileShape(64, 64, 8, 8, 8),
    TileShape(64, 64, 16, 8, 4),
    TileShape(64, 64, 32, 4, 4),
    TileShape(128, 32, 16, 8, 4),
    TileShape(128, 16, 16, 4, 4),
    TileShape(64, 32, 32, 4, 4, 2),
    TileShape(32, 32, 64, 4, 4, 4),
    TileShape(32, 32, 16, 4, 4),
    TileShape(16, 32, 64, 4, 4, 8),
    TileShape(4, 32, 64, 4, 4, 16),
    TileShape(16, 16, 16, 4, 4, 2),
)


@frozen
class Tiled:
    """With several `splits` of the sum, a second launch adds up their results."""

    shape: TileShape
    splits: int = 1
    image: bool = False

    def lower(self, problem: Product, site: Site) -> None:
        shape, code = self.shape, site.code()
        weights = _weight_matrix(problem, site, code)
        span = None
        splits: Extent
        if self.splits == 1:
            splits, out = 1, problem.write_result(code)
        else:
            terms = ceil_div(problem.depth, shape.depth * self.splits) * shape.depth
            span, splits = code.argument(terms), ceil_div(problem.depth, terms)
            parts = View.fresh(FLOAT32, (splits, problem.batches, problem.rows, problem.columns))
            out = code.result(Result(parts, FLOAT32), (0, 1), (2,), (3,))
        plane = (ceil_div(problem.rows, shape.rows), ceil_div(problem.columns, shape.columns))
        launch = code.launch(
            "products/tiled",
            tiles=splits * problem.batches * product(plane),
            threads=shape.threads,
            local_bytes=shape.local_bytes,
            flops=problem.flops,
            variant=self,
            problem=problem,
            grid=code.unravel("tile", (splits * problem.batches, *plane)),
            span=span,
            whole_quads=multiple_of(problem.channels, 4),
            whole_steps=multiple_of(problem.depth, shape.depth),
            along_rows=not same(problem.source.strides[-1], 1),
            ragged=not multiple_of(problem.columns, 4),
            source=problem.read_source(code).through_image(self.image),
            weights=weights,
            out=out,
        )
        site.emit(launch)
        if self.splits > 1:
            _sum_parts(problem, parts, site)

    def seconds(self, problem: Product, device: DeviceInfo) -> float:
        """An estimate, for compute units of 128 lanes at 1.7 GHz."""
        shape = self.shape
        rows, columns, batches = map(typical, (problem.rows, problem.columns, problem.batches))
        steps = math.ceil(typical(problem.depth) / (shape.depth * self.splits))
        groups = batches * math.ceil(rows / shape.rows) * math.ceil(columns / shape.columns)
        queued = math.ceil(groups * self.splits / device.compute_units)
        own = shape.own_rows * shape.own_columns
        resident = max(1, min(65536 // (shape.threads * (2 * own + 40)), queued))
        # Cycles that a step keeps a compute unit busy, and that it takes when it is alone there.
        reads = (shape.own_rows + shape.own_columns) / own
        busy = shape.depth * (
            shape.rows * shape.columns * (1 + 1.6 * reads) / 128 + (shape.rows + shape.columns) / 10
        )
        alone = 400 + busy * max(1, 192 / shape.threads)
        ends = 1500 + shape.rows * shape.columns * shape.slices / 8
        cycles = max(queued * (steps * busy + ends / 3), queued / resident * (steps * alone + ends))
        if self.splits > 1:
            cycles += 6000 + self.splits * batches * rows * columns / device.compute_units / 2
        return cycles / 1.7e9


def _weight_matrix(problem: Product, site: Site, code: Code) -> Access:
    """With the coordinates batch, term and column, in whole quads of columns."""
    batch, column, tap, channel = problem.weight_groups
    weights = problem.weights
    if problem.weights_in_place(4):
        return code.read(weights, batch, (*tap, *channel), column)
    weights = problem.pack_weights(site, _LAYOUT, problem.operand_dtype)
    return code.read(weights, (0,), (1,), (2, 3))


def _sum_parts(problem: Product, parts: View, site: Site) -> None:
    code, width = site.code(), lanes(problem.columns, FLOAT32, site.device)
    grid = (problem.batches, problem.rows, problem.columns // width)
    launch = code.launch_items(
        "products/sum_parts",
        product(grid),
        width=width,
        grid=code.unravel("item", grid),
        splits=code.argument(parts.shape[0]),
        parts=code.read(parts),
        out=problem.write_result(code),
    )
    site.emit(launch)


def every_variant(problem: Product, device: DeviceInfo) -> list[Tiled]:
    """All that the device can run, with the fastest estimate first."""
    rows = typical(problem.batches * problem.rows)
    found = [
        Tiled(shape, splits)
        for shape in SHAPES
        if shape.threads <= device.max_threads and shape.local_bytes <= device.local_bytes
        for splits in (1, 2, 3, 4, 6, 8, 12, 16)
        if splits == 1
        or (
            typical(problem.depth) >= 2 * splits * shape.depth
            and splits * rows * typical(problem.columns) <= device.compute_units << 16
        )
    ]
    return sorted(found, key=lambda variant: variant.seconds(problem, device))


def variants(problem: Product, device: DeviceInfo) -> list[Tiled]:
    best: dict[TileShape, Tiled] = {}
    for variant in every_variant(problem, device):
        best.setdefault(variant.shape, variant)
    found = list(best.values())[:4]
    if found and True in image_choices(problem.source, device):
        found.append(Tiled(found[0].shape, found[0].splits, image=True))
    return found
