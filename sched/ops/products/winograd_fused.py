"""Winograd's convolution in one launch on a CPU, so that its patches never leave the cache."""

from attrs import frozen

from clsched.extent import ceil_div
from clsched.ops.products.problem import Product
from clsched.ops.products.vectors import Vectors
from clsched.ops.products.winograd import Patches
from clsched.site import Site
from clsched.tensor import FLOAT32

_LINE = 16
"""Floats in a cache line. One between the points keeps them out of each other's cache sets."""


@frozen
class FusedWinograd:
    """A tile is `blocks` blocks of patches. Channels and columns must be whole vectors."""

    outputs: tuple[int, ...]
    block: Vectors
    blocks: int

    def pitches(self, problem: Product) -> tuple[int, int]:
        """The floats that one point takes among the transformed cells, and among the sums."""
        patches = self.blocks * self.block.rows
        return patches * int(problem.channels) + _LINE, patches * self.block.columns + _LINE

    def room_bytes(self, problem: Product) -> int:
        return 4 * Patches(problem, self.outputs).points * sum(self.pitches(problem))

    def lower(self, problem: Product, site: Site) -> None:
        patches = Patches(problem, self.outputs)
        weights = patches.products().pack_weights(site, self.block.layout, FLOAT32)
        cell_pitch, sum_pitch = self.pitches(problem)
        tile_patches = self.blocks * self.block.rows
        code, device, room = site.code(), site.device, self.room_bytes(problem)
        streaming = device.prefetch and 4 * weights.size + room > device.cache_bytes // 2
        launch = code.launch(
            "products/winograd_fused",
            tiles=ceil_div(patches.count, tile_patches),
            threads=1,
            local_bytes=room if room <= device.local_bytes else 0,
            space="local" if room <= device.local_bytes else "private",
            room_bytes=room,
            pace=-(-4 * self.block.panel // self.blocks) if streaming else None,
            flops=2 * patches.points * patches.count * problem.channels * problem.columns,
            block=self.block,
            width=self.block.width,
            tile_patches=tile_patches,
            prefetch=device.prefetch,
            cell_pitch=cell_pitch,
            sum_pitch=sum_pitch,
            source=problem.read_source(code),
            weights=code.read(weights),
            plain_weights=patches.plain_weights(site, code),
            out=code.result(problem.result),
            **patches.context(),
        )
        site.emit(launch)
