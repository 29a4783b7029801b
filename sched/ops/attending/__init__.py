"""The kernels for attention, and the choice among them. None writes the score matrix."""

from collections.abc import Callable, Sequence

from clsched.kernel import DeviceInfo
from clsched.ops.attending import tensor_cores, tiled, vectors
from clsched.ops.attending.direct import Direct
from clsched.ops.attending.problem import Attending, Mask, Variant, Zeroed
from clsched.site import Site
from clsched.tensor import FLOAT32

__all__ = ["Attending", "Mask", "Zeroed", "lower_attention"]

_FAMILIES: Sequence[Callable[[Attending, DeviceInfo], Sequence[Variant]]] = (
    tensor_cores.variants,
    vectors.variants,
    tiled.variants,
)
"""Each lists its candidates, best guess first. The first family that has any gets the problem."""


def lower_attention(problem: Attending, site: Site) -> None:
    variants: Sequence[Variant] = [Direct()]
    if problem.dtype == FLOAT32:
        offers = (family(problem, site.device) for family in _FAMILIES)
        variants = next(filter(None, offers), variants)
    site.choose(problem.describe(), variants).lower(problem, site)
