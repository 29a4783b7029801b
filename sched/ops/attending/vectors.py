"""Attention on a CPU: each SIMD lane has a query, so the softmax never crosses lanes."""

from attrs import frozen

from clsched.extent import ceil_div, typical
from clsched.kernel import DeviceInfo
from clsched.ops.attending.problem import Attending
from clsched.site import Site

_SPAN = 64
"""The keys whose scores are held at once."""
_SHALLOW = 128
"""Deeper keys come in shorter spans, to stay in the first cache."""


@frozen
class Vectors:
    """A tile is `vectors` of `lanes` queries. `block` keys or output columns fill the registers."""

    vectors: int
    lanes: int
    block: int

    def lower(self, problem: Attending, site: Site) -> None:
        code, blocks = site.code(), ceil_div(problem.queries, self.vectors * self.lanes)
        launch = code.launch(
            "attention/vectors",
            tiles=problem.batches * blocks,
            threads=1,
            variant=self,
            span=_SPAN if max(problem.depth, problem.width) <= _SHALLOW else _SPAN // 4,
            grid=code.unravel("tile", (problem.batches, blocks)),
            **problem.context(code),
        )
        site.emit(launch)


def variants(problem: Attending, device: DeviceInfo) -> list[Vectors]:
    lanes, queries = device.vector_width, typical(problem.queries)
    if not device.is_cpu or queries <= 2:
        return []
    # AVX has 16 registers. AVX-512 and NEON have 32.
    sums = 8 if lanes == 8 else 16
    vectors = 2 if queries > lanes else 1
    return [Vectors(vectors, lanes, min(8, sums // vectors))]
