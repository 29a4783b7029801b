"""The candidates for a product on a CPU, ranked by estimates of their time."""

from clsched.kernel import DeviceInfo
from clsched.ops.products import vectors
from clsched.ops.products.problem import Product, Variant
from clsched.ops.products.winograd import Winograd, patchings


def variants(problem: Product, device: DeviceInfo) -> list[Variant]:
    if not device.is_cpu:
        return []
    found: list[Variant] = [*vectors.variants(problem, device)]
    for patches in patchings(problem):
        found.append(Winograd(patches.outputs, vectors.variants(patches.products(), device)[0]))
    return found
