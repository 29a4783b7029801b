"""Convolutions with one input and one output channel in each group."""

from attrs import frozen

from clsched.extent import ceil_div, multiple_of, product, same
from clsched.kernel import DeviceInfo
from clsched.ops.products.problem import Product
from clsched.ops.weights import WeightLayout
from clsched.ops.window import tap_count
from clsched.site import Site
from clsched.tensor import FLOAT32

_LAYOUT = WeightLayout((("k", None), ("g", None)))


@frozen
class Depthwise:
    """A work-item has `width` channels of `pixels` neighbours along the last axis."""

    width: int
    pixels: int

    def lower(self, problem: Product, site: Site) -> None:
        # The groups are the channels here, so they go last.
        order = (*range(1, problem.source.rank), 0)
        result = problem.result.rearranged(lambda view: view.transposed(order))
        *outer, line = problem.row_shape
        grid = (*outer, ceil_div(line, self.pixels), problem.batches // self.width)
        code = site.code()
        launch = code.launch_items(
            "products/depthwise",
            product(grid),
            self.width * self.pixels * tap_count(problem.window),
            flops=problem.flops,
            variant=self,
            window=problem.window,
            grid=code.unravel("item", grid),
            source=code.read(problem.source.transposed(order)),
            weights=code.read(problem.pack_weights(site, _LAYOUT, FLOAT32)),
            out=code.result(result),
        )
        site.emit(launch)


def variants(problem: Product, device: DeviceInfo) -> list[Depthwise]:
    one_to_one = same(problem.channels, 1) and same(problem.columns, 1)
    if not (one_to_one and problem.window and problem.batch_rank == 1):
        return []
    width = device.vector_width
    while not multiple_of(problem.batches, width):
        width //= 2
    return [Depthwise(width, pixels) for pixels in ((4, 2) if device.is_cpu else (2, 1, 4))]
