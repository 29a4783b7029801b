"""Convolutions with one input and one output channel in each group."""

from collections.abc import Callable

from attrs import frozen

from clsched.extent import same
from clsched.kernel import DeviceInfo
from clsched.ops.products.problem import Product
from clsched.ops.sliding import Sliding, sliding_variants
from clsched.ops.weights import COLUMNS_LAST
from clsched.site import Site
from clsched.tensor import FLOAT32, View


@frozen
class Depthwise:
    sliding: Sliding

    def lower(self, problem: Product, site: Site) -> None:
        lower_sliding(self.sliding, problem, site, _groups_as_channels)


def lower_sliding(
    sliding: Sliding, problem: Product, site: Site, as_channels: Callable[[View], View]
) -> None:
    """`as_channels` gives a view as (sample, *spatial, the channels of all groups)."""
    code = site.code()
    launch = sliding.launch(
        "products/depthwise",
        code,
        as_channels(problem.source),
        problem.result.rearranged(as_channels),
        problem.window,
        group=(int(problem.channels), int(problem.columns)),
        flops=problem.flops,
        weights=code.read(problem.pack_weights(site, COLUMNS_LAST, FLOAT32), (0, 1), (2, 3)),
    )
    site.emit(launch)


def _groups_as_channels(view: View) -> View:
    """(group, sample, *spatial, 1) as (sample, *spatial, group)."""
    return view.transposed((*range(1, view.rank - 1), 0))


def variants(problem: Product, device: DeviceInfo) -> list[Depthwise]:
    one_to_one = same(problem.channels, 1) and same(problem.columns, 1)
    if not (one_to_one and problem.window and problem.batch_rank == 1):
        return []
    source, result = map(_groups_as_channels, (problem.source, problem.result.view))
    return [Depthwise(sliding) for sliding in sliding_variants(source, result, device)]
