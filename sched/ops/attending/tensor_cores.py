"""Attention on NVIDIA's tensor cores."""

from attrs import evolve, frozen

from clsched.extent import ceil_div, typical
from clsched.kernel import DeviceInfo
from clsched.ops.attending.problem import Attending
from clsched.ops.products.chunks import is_in_chunks
from clsched.site import Site
from clsched.tensor import FLOAT16, FLOAT32

_LEAST_DEPTH = 16
"""Less does not fill one instruction, so rounding the weights to halves would gain nothing."""
_MAX_DEPTH = 128
"""Beyond this, the sums crowd the scores out of the registers."""


@frozen
class TensorCores:
    """`warps_down` warps have 16 queries each, and `warps_across` have `warp_keys` of a round."""

    warps_down: int
    warps_across: int
    warp_keys: int

    @property
    def queries(self) -> int:
        return 16 * self.warps_down

    @property
    def keys(self) -> int:
        return self.warps_across * self.warp_keys

    @property
    def threads(self) -> int:
        return 32 * self.warps_down * self.warps_across

    def several_rounds(self, problem: Attending) -> bool:
        return typical(problem.keys) > self.keys or problem.keys > self.keys

    def local_bytes(self, problem: Attending) -> int:
        depth, width = _pitch(problem.depth, problem), _pitch(problem.width, problem)
        rounds = (1 + self.several_rounds(problem)) * self.keys * (depth + width)
        merging = self.threads * (16 + 2 * (width - 16) // (2 if problem.half else 4))
        return max(self.queries * depth + rounds, merging if self.warps_across > 1 else 0)

    def lower(self, problem: Attending, site: Site) -> None:
        code = site.code()
        grid = (problem.batches, ceil_div(problem.queries, self.queries))
        dtype = FLOAT16 if problem.half else FLOAT32
        launch = code.launch(
            "attention/tensor_cores",
            tiles=grid[0] * grid[1],
            threads=self.threads,
            local_bytes=self.local_bytes(problem),
            variant=self,
            grid=code.unravel("tile", grid),
            depth_pitch=_pitch(problem.depth, problem),
            width_pitch=_pitch(problem.width, problem),
            several_rounds=self.several_rounds(problem),
            in_chunks=lambda view: is_in_chunks(view, dtype),
            **problem.context(code),
        )
        light = problem.width + self.warp_keys * (1 if problem.half else 2) <= 128
        site.emit(evolve(launch, resident=2 if light else 0, chainable=light))


def _pitch(extent: int, problem: Attending) -> int:
    """The bytes of a row in local memory: whole steps of the product, and a chunk more."""
    return -(-extent * (2 if problem.half else 4) // 32) * 32 + 16


def variants(problem: Attending, device: DeviceInfo) -> list[TensorCores]:
    if not device.ptx or max(problem.depth, problem.width) > _MAX_DEPTH or problem.width % 2:
        return []
    if problem.depth < _LEAST_DEPTH:
        return []
    batches, queries, keys = map(typical, (problem.batches, problem.queries, problem.keys))

    def cost(variant: TensorCores) -> float:
        """A round has a fixed latency, and a busy compute unit takes its tiles in turn."""
        tiles = batches * -(-queries // variant.queries)
        a_round = 24 + variant.warp_keys + variant.keys / 4
        merging = 16 + 4 * variant.warps_across if variant.warps_across > 1 else 0
        return -(-tiles // device.compute_units) * (-(-keys // variant.keys) * a_round + merging)

    shapes = ((8, 1, 64), (8, 1, 32), (4, 2, 64), (4, 2, 32), (2, 4, 32), (2, 4, 16), (1, 8, 16))
    candidates = (TensorCores(*shape) for shape in shapes)
    return sorted((v for v in candidates if v.local_bytes(problem) <= device.local_bytes), key=cost)
