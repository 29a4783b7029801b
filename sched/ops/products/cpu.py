"""The candidates for a product on a CPU, ranked by estimates of their time in cycles."""

import math
from collections.abc import Iterator

from clsched.extent import multiple_of, typical
from clsched.kernel import DeviceInfo
from clsched.ops.products import vectors
from clsched.ops.products.problem import Product, Variant
from clsched.ops.products.vectors import Vectors
from clsched.ops.products.winograd import Patches, Winograd, patchings
from clsched.ops.products.winograd_fused import FusedWinograd
from clsched.ops.window import Axis

_CANDIDATES = 4
_LAUNCH = 12_000
_MEMORY_BYTES, _OTHER_CORE_BYTES, _SHARED_CACHE_BYTES = 4.5, 7, 18
"""What one core reads in a cycle."""
_SATURATING_CORES = 8
"""More cores than this read memory no faster."""
_STACK_BYTES = 768 << 10
"""What does not fit in local memory lies on the stack of the runtime's thread."""
_WINOGRAD_MARGIN = 1.1
"""It must be clearly faster, since its weights take more memory and time to load."""


def variants(problem: Product, device: DeviceInfo) -> list[Variant]:
    if not device.is_cpu:
        return []
    direct = vectors.variants(problem, device)
    timed: list[tuple[float, Variant]] = [
        (_WINOGRAD_MARGIN * cycles, variant)
        for patches in patchings(problem)
        for cycles, variant in _winograds(patches, device)
    ]
    timed.append((_direct(direct[0], problem, device), direct[0]))
    timed.sort(key=lambda pair: pair[0])
    return list(dict.fromkeys([*(variant for _, variant in timed[:_CANDIDATES]), *direct]))


def _arithmetic(block: Vectors, problem: Product, rows: int) -> float:
    terms = typical(problem.depth) + 3  # Storing a block takes as long as a few terms.
    return typical(problem.batches) * terms * block.cycles(rows, typical(problem.columns))


def _weight_bytes(problem: Product) -> int:
    return 4 * typical(problem.batches * problem.columns * problem.depth)


def _overlapped(*times: float) -> float:
    return max(times) + 0.3 * min(times)


def _direct(block: Vectors, problem: Product, device: DeviceInfo) -> float:
    """A model's weights do not stay in the caches from one request to the next."""
    cores = device.compute_units
    reading = _weight_bytes(problem) / (_MEMORY_BYTES * min(cores, _SATURATING_CORES))
    taken = math.prod(_share_inside(axis) for axis in problem.window if axis.dilation > 1)
    return _LAUNCH + _overlapped(
        taken * _arithmetic(block, problem, typical(problem.rows)) / cores, reading
    )


def _share_inside(axis: Axis) -> float:
    """Of the taps along an axis. Blocks skip those in the padding."""
    extent, outputs, before = map(typical, (axis.extent, axis.outputs, axis.before))
    shifts = (tap * axis.dilation - before for tap in range(axis.taps))
    inside = sum(max(0, min(outputs, extent - shift) - max(0, -shift)) for shift in shifts)
    return inside / max(outputs * axis.taps, 1)


def _winograds(patches: Patches, device: DeviceInfo) -> Iterator[tuple[float, Variant]]:
    problem, products, cores = patches.problem, patches.products(), device.compute_units
    block = vectors.variants(products, device)[0]
    count, channels = typical(patches.count), (problem.channels, problem.columns)
    whole_vectors = all(multiple_of(extent, block.width) for extent in channels)
    floats = patches.points * typical(sum(channels))
    transforms = 4.5 * floats / (block.width if whole_vectors else 2)

    between = 4 * floats * count
    rate = _OTHER_CORE_BYTES if between < 2 * device.cache_bytes * cores else _MEMORY_BYTES
    around = 2 * _LAUNCH + (count * transforms + 2 * between / rate) / cores
    yield around + _direct(block, products, device), Winograd(patches.outputs, block)

    if not whole_vectors or block.panels > 1:
        return
    weights = _weight_bytes(products)
    streaming = weights / _SHARED_CACHE_BYTES * (2 * weights > device.cache_bytes)
    room = min(device.cache_bytes * 3 // 4, max(device.local_bytes, _STACK_BYTES))
    for blocks in (1, 2, 3, 4):
        fused = FusedWinograd(patches.outputs, block, blocks)
        if fused.room_bytes(problem) <= room:
            size = min(count, blocks * block.rows)
            tile = size * transforms + _overlapped(_arithmetic(block, products, size), streaming)
            rounds = math.ceil(math.ceil(count / size) / cores)
            yield _LAUNCH + rounds * tile + 0.5 * weights / _MEMORY_BYTES, fused
