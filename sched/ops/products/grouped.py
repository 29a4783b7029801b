"""Convolutions on a CPU whose groups are too narrow for a block of products.

They slide like depthwise ones. Each cell of a group is spread over the lanes of its results.
"""

from attrs import frozen

from clsched.codegen import lanes
from clsched.extent import Sym, typical
from clsched.kernel import DeviceInfo
from clsched.ops.products import cpu
from clsched.ops.products.depthwise import lower_sliding
from clsched.ops.products.groups import can_join, joined
from clsched.ops.products.problem import Product, Variant
from clsched.ops.sliding import Sliding, pixel_counts
from clsched.site import Site
from clsched.tensor import FLOAT32, View

_MOST_PIXELS = 14


@frozen
class Grouped:
    """A vector lies within a group, or is whole groups with as many inputs as outputs."""

    sliding: Sliding

    def lower(self, problem: Product, site: Site) -> None:
        lower_sliding(self.sliding, problem, site, _as_one_group)


def _as_one_group(view: View) -> View:
    """(group, sample, *spatial, channel) as (sample, *spatial, the channels of all groups)."""
    return joined(view, int(view.shape[0])).transposed(tuple(range(1, view.rank)))


def variants(problem: Product, device: DeviceInfo) -> list[Variant]:
    groups, inputs, outputs = problem.batches, problem.channels, problem.columns
    if (
        not (device.is_cpu and problem.window and problem.batch_rank == 1)
        or any(isinstance(extent, Sym) for extent in (groups, inputs, outputs))
        or groups == 1
        or outputs >= 2 * device.vector_width
        or not can_join(problem, int(groups))
    ):
        return []
    width = lanes(outputs, FLOAT32, device)
    if width == outputs == inputs:
        width = lanes(groups * outputs, FLOAT32, device)
    if 2 * width < min(device.vector_width, typical(outputs)):
        return []
    most = _MOST_PIXELS if width <= outputs and device.vector_registers > 16 else 8
    counts = pixel_counts(typical(problem.window[-1].outputs), most)
    return [*(Grouped(Sliding(width, count)) for count in counts), *cpu.variants(problem, device)]
