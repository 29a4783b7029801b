"""Products on a GPU that are too thin for tiles: a few rows, or many small matrices."""

from attrs import frozen

from clsched.codegen import lanes
from clsched.extent import ceil_div, product, same, size_class, typical
from clsched.kernel import DeviceInfo
from clsched.ops.products.problem import LINE_BYTES, Product
from clsched.ops.rows import Rows
from clsched.site import Site
from clsched.tensor import FLOAT32, Kind

_FEW_ROWS, _SOME_ROWS = 4, 32
_SMALL_MATRIX = 1 << 17
"""Multiplications in one product of run-time operands, below which packing costs more."""


@frozen
class Dots:
    """`lanes` work-items share a column of the weights, and take it through `rows` rows."""

    rows: int
    lanes: int

    def lower(self, problem: Product, site: Site) -> None:
        code, dtype = site.code(), problem.operand_dtype
        line = LINE_BYTES // dtype.itemsize if _is_constant(problem) else 0
        if line:
            weights = code.read(problem.weights_in_lines(site))
        else:
            batch, column, _, channel = problem.weight_groups
            weights = code.read(problem.weights, batch, column, channel)
        grid = (problem.batches, ceil_div(problem.rows, self.rows), problem.columns)
        width = lanes(problem.depth, dtype, site.device)
        rows = Rows.along(product(grid), problem.depth, width, self.lanes, site.device)
        launch = rows.launch(
            code,
            "products/dots",
            FLOAT32,
            flops=problem.flops,
            variant=self,
            problem=problem,
            grid=code.unravel("row", grid),
            line=line,
            held=(held := rows.held_steps(site.device)),
            early=held and weights.view.storage.kind is Kind.WEIGHT,
            source=problem.read_source(code),
            weights=weights,
            out=problem.write_result(code),
        )
        site.emit(launch)


def _is_constant(problem: Product) -> bool:
    return problem.weights.storage.kind is Kind.WEIGHT


def is_thin(problem: Product) -> bool:
    """Whether these kernels are the best guess, rather than only worth timing."""
    if _is_constant(problem):
        return typical(problem.rows) <= _FEW_ROWS
    return typical(problem.rows * problem.columns * problem.depth) <= _SMALL_MATRIX


def variants(problem: Product, device: DeviceInfo) -> list[Dots]:
    count = typical(problem.rows)
    if device.is_cpu or problem.window or not (is_thin(problem) or count <= _SOME_ROWS):
        return []
    dots = typical(problem.batches * problem.columns) * count
    rows = min(count, _FEW_ROWS) if _is_constant(problem) or dots > 1 << 16 else 1
    width = lanes(problem.depth, problem.operand_dtype, device)
    steps = size_class(-(-typical(problem.depth) // width))
    filling = size_class(max(1, 256 * device.compute_units * rows // dots))
    # Lanes should cover whole cache lines, unless it is the columns that are neighbours.
    least = 8 if _is_constant(problem) else 2 if same(problem.weights.strides[-1], 1) else 1
    shared = min(max(filling, least), steps, 32, 1 << (device.max_threads.bit_length() - 1))
    return [Dots(rows, shared)]
