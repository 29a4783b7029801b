"""Convolutions and matrix products as one problem: an implicit GEMM."""

from typing import Protocol

from attrs import evolve, frozen

from clsched.bands import Bands, Lines
from clsched.codegen import Access, Code, Output
from clsched.extent import Extent, multiple_of, product, same
from clsched.formula import Result
from clsched.ops.weights import WeightLayout, packed
from clsched.ops.window import Axis, Window, tap_count
from clsched.site import Site
from clsched.tensor import FLOAT16, FLOAT32, DType, Kind, View

LINE_BYTES = 128
"""A GPU's cache line."""


@frozen
class Product:
    """result[b, s, p, n] = the sum over t and c of source[b, s, p + t, c] * weights[b, n, t, c]

    source is (*batches, *samples, *spatial, channels), with a spatial axis for each of `window`;
    weights is (*batches, *columns, *taps, channels);
    result is (*batches, *samples, *outputs, *columns).
    A matrix product has no window, and a grouped convolution's groups are a batch axis.
    """

    source: View
    weights: View
    result: Result
    batch_rank: int = 0
    window: Window = ()
    half: bool = False
    """Whether operands may be rounded to halves. Sums are in float32 all the same."""
    exact: bool = False
    """Whether the operands are quantised. Sums must then be exact, which rules out Winograd."""
    last_tap_halved: bool = False
    """Whether only the first half of the channels is real at the last tap of the last axis."""
    block: tuple[int, int] | None = None
    """The channels and columns of each block on the weights' diagonal, if all else is filling.

    Filling is zero, but must not meet the source all the same: zero times infinity is NaN.
    """

    @property
    def batches(self) -> Extent:
        return product(self.source.shape[: self.batch_rank])

    @property
    def row_shape(self) -> tuple[Extent, ...]:
        """The samples as one extent, and then the window's outputs."""
        samples = self.source.shape[self.batch_rank : -1 - len(self.window)]
        return (product(samples), *(axis.outputs for axis in self.window))

    @property
    def rows(self) -> Extent:
        return product(self.row_shape)

    @property
    def columns(self) -> Extent:
        return product(self.result.view.shape[self.source.rank - 1 :])

    @property
    def channels(self) -> Extent:
        return self.source.shape[-1]

    @property
    def depth(self) -> Extent:
        return tap_count(self.window) * self.channels

    @property
    def flops(self) -> Extent:
        return 2 * self.batches * self.rows * self.columns * self.depth

    @property
    def operand_dtype(self) -> DType:
        return FLOAT16 if self.half else FLOAT32

    def describe(self) -> tuple[object, ...]:
        """What a tuning choice holds for."""
        window = tuple((a.outputs, a.taps, a.stride, a.dilation) for a in self.window)
        sizes = (self.batches, self.rows, self.columns, self.channels)
        memory = (self.source.dtype, self.result.view.dtype, len(self.result.operands))
        return ("product", *sizes, window, *memory, self.half)

    def read_source(self, code: Code) -> Access:
        """With the coordinates batch, sample, one for each spatial axis, and channel."""
        spatial = self.source.rank - 1 - len(self.window)
        rest = ((axis,) for axis in range(spatial, self.source.rank))
        return code.read(
            self.source, range(self.batch_rank), range(self.batch_rank, spatial), *rest
        )

    @property
    def weight_groups(self) -> tuple[range, ...]:
        """The axes of the weights' batch, column, tap and channel."""
        last = self.weights.rank - 1
        taps = last - len(self.window)
        batch = self.batch_rank
        return range(batch), range(batch, taps), range(taps, last), range(last, last + 1)

    def weights_in_place(self, width: int) -> bool:
        """Whether run-time weights lie in whole vectors of columns, so that packing is waste."""
        return (
            self.weights.storage.kind is Kind.SCRATCH
            and not self.window
            and self.weights.rank == self.batch_rank + 2
            and same(self.weights.strides[-2], 1)
            and multiple_of(self.columns, width)
        )

    def pack_weights(self, site: Site, layout: WeightLayout, dtype: DType) -> View:
        return packed(site, self.weights, self.weight_groups, layout, dtype)

    def weights_in_lines(self, site: Site) -> View:
        """As (batch, line, column, term). A decoder's prompt and its tokens both read these."""
        line = LINE_BYTES // self.operand_dtype.itemsize
        layout = WeightLayout((("g", None), ("r", None), ("o", None), ("r", line)))
        return self.pack_weights(site, layout, self.operand_dtype)

    def bands(self, tile_rows: int) -> Bands | None:
        """For a kernel whose tiles take the rows in order, with all their columns."""
        first = self.batch_rank
        spatial = self.source.rank - first - 2
        if not same(self.batches, 1) or spatial < 2 or len(self.window) not in (0, spatial):
            return None
        height = self.source.shape[first + 1]
        axis = self.window[0] if self.window else Axis(height, height, 1)
        source, target = (Lines.of(view, first) for view in (self.source, self.result.view))
        line = product(self.result.view.shape[first + 2 : self.source.rank - 1])
        return evolve(axis.bands(source, target, line), per_tile=tile_rows)

    def write_result(self, code: Code) -> Output:
        """With the coordinates batch, row and column."""
        columns = self.source.rank - 1
        return code.result(
            self.result,
            range(self.batch_rank),
            range(self.batch_rank, columns),
            range(columns, self.result.view.rank),
        )


class Variant(Protocol):
    """One way to compute a product: a frozen attrs class, whose repr names it in tuning."""

    def lower(self, problem: Product, site: Site) -> None: ...
