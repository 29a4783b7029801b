"""The candidates for a product on a GPU in standard OpenCL, ranked by estimates of their time."""

from clsched.extent import typical
from clsched.kernel import DeviceInfo
from clsched.ops.products import blocked, tiled
from clsched.ops.products.problem import Product, Variant
from clsched.ops.products.winograd import Winograd, patchings


def variants(problem: Product, device: DeviceInfo) -> list[Variant]:
    timed: list[tuple[float, Variant]] = []
    timed += [(each.seconds(problem, device), each) for each in tiled.variants(problem, device)]
    for patches in patchings(problem):
        products = patches.products()
        moved = 4 * typical(products.source.size + products.result.view.size)
        transforms = 2 * device.launch_seconds + 2 * moved / (2e10 * device.compute_units)
        for inner in tiled.variants(products, device)[:1]:
            seconds = transforms + inner.seconds(products, device)
            timed.append((seconds, Winograd(patches.outputs, inner)))
    timed.sort(key=lambda pair: pair[0])
    return [*(variant for _, variant in timed), *blocked.variants(problem, device)]
