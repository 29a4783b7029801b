"""Winograd's convolution: transform patches, multiply at each point, and transform back."""

from typing import Any

from attrs import field, frozen

from clsched.codegen import Access, Code, lanes
from clsched.extent import Extent, Sym, ceil_div, product, same, typical
from clsched.formula import Result
from clsched.kernel import Launch
from clsched.ops.products.minimal_filter import MinimalFilter, minimal_filter, transformed
from clsched.ops.products.problem import Product, Variant
from clsched.ops.weights import COLUMNS_LAST, WeightLayout, packed
from clsched.site import Site
from clsched.tensor import FLOAT32, DType, View

_OUTPUTS = {1: (1,), 3: (4, 2), 5: (2,), 7: (4, 2)}
"""For a number of taps, the extents that a patch of results may have."""
_MOST_POINTS = 36
"""Beyond this, rounding errors are no longer those of float32."""
_FEWEST_CHANNELS = 8


@frozen
class Patches:
    """A two-dimensional convolution, cut into patches of `outputs` results.

    A patch's cells and results lie a dilation apart, and so many patches interleave.
    """

    problem: Product
    outputs: tuple[int, ...]

    @property
    def filters(self) -> list[MinimalFilter]:
        taps = (axis.taps for axis in self.problem.window)
        return list(map(minimal_filter, self.outputs, taps, strict=True))

    @property
    def points(self) -> int:
        return self.filters[0].points * self.filters[1].points

    @property
    def grid(self) -> tuple[Extent, ...]:
        axes = zip(self.problem.window, self.outputs, strict=True)
        counts = (a.dilation * ceil_div(a.outputs, n * a.dilation) for a, n in axes)
        return (self.problem.row_shape[0], *counts)

    @property
    def count(self) -> Extent:
        return product(self.grid)

    def products(self) -> Transformed:
        """The matrix products at all points, between two new tensors."""
        problem = self.problem
        cells, sums = (
            View.fresh(FLOAT32, (self.points, self.count, n))
            for n in (problem.channels, problem.columns)
        )
        shape = (self.points, problem.columns, problem.channels)
        weights = View(problem.weights.storage, shape, (0, 0, 0))
        return Transformed(cells, weights, Result(sums, FLOAT32), 1, patches=self)

    def plain_weights(self, site: Site, code: Code) -> Access:
        """With the coordinates tap, channel and column."""
        weights = self.problem.pack_weights(site, COLUMNS_LAST, self.problem.weights.dtype)
        return code.read(weights, (0,), (1,), (2, 3))

    def context(self) -> dict[str, Any]:
        """What the macros of patches.cl need."""
        return {"patches": self, "problem": self.problem, "transformed": transformed}


@frozen
class Transformed(Product):
    """Products with the transformed weights of `patches`, which exist only in packed layouts."""

    patches: Patches = field(kw_only=True)

    def weights_in_place(self, width: int) -> bool:
        return False

    def pack_weights(self, site: Site, layout: WeightLayout, dtype: DType) -> View:
        """Packs each tap as if it were a point. The transform then needs to know no layout."""
        problem = self.patches.problem
        _, columns, taps, channels = problem.weight_groups
        by_tap = packed(site, problem.weights, (taps, columns, (), channels), layout, FLOAT32)

        def make(target: View) -> Launch:
            size = product(target.shape[1:])
            code, width = site.code(), lanes(size, FLOAT32, site.device)
            return code.launch_items(
                "products/winograd_weights",
                size // width,
                width * self.patches.points,
                width=width,
                size=code.argument(size),
                weights=code.read(by_tap, range(by_tap.rank)),
                target=code.write(target, range(target.rank)),
                **self.patches.context(),
            )

        shape = (self.patches.points, *by_tap.shape[1:])
        recipe = ("winograd", self.patches.outputs, [axis.taps for axis in problem.window])
        return site.derived(by_tap, repr(recipe), dtype, shape, make)


@frozen
class Winograd:
    """Three launches, of which `inner` is the second."""

    outputs: tuple[int, ...]
    inner: Variant

    def lower(self, problem: Product, site: Site) -> None:
        patches = Patches(problem, self.outputs)
        products = patches.products()
        code = site.code()
        source, cells = problem.read_source(code), code.write(products.source)
        site.emit(_launch("cells", code, patches, problem.channels, source=source, cells=cells))
        self.inner.lower(products, site)
        code = site.code()
        operands = {
            "sums": code.read(products.result.view),
            "source": problem.read_source(code),
            "plain_weights": patches.plain_weights(site, code),
            "out": code.result(problem.result),
        }
        site.emit(_launch("results", code, patches, problem.columns, **operands))


def _launch(name: str, code: Code, patches: Patches, channels: Extent, **context: Any) -> Launch:
    width = lanes(channels, FLOAT32, code.device)
    if not code.device.is_cpu:  # A whole patch is in registers.
        busy = typical(patches.count * channels) >= 2048 * code.device.compute_units
        width = min(width, 2 if busy else 1)
    grid = (patches.count, channels // width)
    return code.launch_items(
        f"products/winograd_{name}",
        product(grid),
        width * patches.points,
        width=width,
        grid=code.unravel("item", grid),
        **patches.context(),
        **context,
    )


def patchings(problem: Product) -> list[Patches]:
    """The ways in which Winograd's method applies."""
    window, channels = problem.window, (problem.channels, problem.columns)
    if (
        problem.exact
        or len(window) != 2
        or not same(problem.batches, 1)
        or (problem.batch_rank, problem.source.rank, problem.result.view.rank) != (1, 5, 5)
        or any(isinstance(count, Sym) or count < _FEWEST_CHANNELS for count in channels)
        or any(a.stride != 1 or a.taps not in _OUTPUTS for a in window)
        or all(axis.taps == 1 for axis in window)
    ):
        return []
    down, across = (_OUTPUTS[axis.taps] for axis in window)
    found = (Patches(problem, (a, b)) for a in down for b in across)
    return [patches for patches in found if patches.points <= _MOST_POINTS]
