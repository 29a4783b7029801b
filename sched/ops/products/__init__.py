"""The kernels for convolutions and matrix products, and the choice among them."""

from collections.abc import Callable, Sequence

from clsched.ctype import computed_dtype
from clsched.kernel import DeviceInfo
from clsched.ops.products import cpu, depthwise, dots, gpu, grouped, merged, tensor_cores
from clsched.ops.products.direct import Direct
from clsched.ops.products.problem import Product, Variant
from clsched.site import Site
from clsched.tensor import FLOAT32

__all__ = ["Product", "lower_product"]


def _on_gpu(problem: Product, device: DeviceInfo) -> list[Variant]:
    tiles = tensor_cores.variants(problem, device) or gpu.variants(problem, device)
    thin = dots.variants(problem, device)
    return [*thin, *tiles] if dots.is_thin(problem) else [*tiles, *thin]


_FAMILIES: Sequence[Callable[[Product, DeviceInfo], Sequence[Variant]]] = (
    depthwise.variants,
    grouped.variants,
    cpu.variants,
    merged.variants,
    _on_gpu,
)
"""Each lists its candidates, best guess first. The first family that has any gets the product."""


def lower_product(problem: Product, site: Site) -> None:
    variants: Sequence[Variant] = [Direct()]
    if computed_dtype(problem.source.dtype) == FLOAT32 and problem.source.size != 0:
        offers = (family(problem, site.device) for family in _FAMILIES)
        variants = next(filter(None, offers), variants)
    site.choose(problem.describe(), variants).lower(problem, site)
