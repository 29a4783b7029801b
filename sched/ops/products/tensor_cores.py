"""Products on NVIDIA's tensor cores."""

from clsched.kernel import DeviceInfo
from clsched.ops.products.problem import Product, Variant


def variants(problem: Product, device: DeviceInfo) -> list[Variant]:
    return []
