"""Attention on a CPU: each SIMD lane has a query, so the softmax never crosses lanes."""

from __future__ import annotations

import math

from attrs import evolve, frozen

from clsched.extent import ceil_div, typical
from clsched.kernel import DeviceInfo
from clsched.ops.attending.problem import Attending
from clsched.site import Site
from clsched.tensor import FLOAT32, View

_SPAN = 64
"""The keys whose scores are held at once."""


@frozen
class Vectors:
    """A tile is `vectors` of `lanes` queries. `block` keys or output columns fill the registers."""

    vectors: int
    lanes: int
    block: int

    def lower(self, problem: Attending, site: Site) -> None:
        def widened(view: View) -> View:
            # Each element is read once for every tile, and halves are slow to read one by one.
            return view if view.dtype == FLOAT32 else site.arranged(view, dtype=FLOAT32)

        problem = evolve(problem, key=widened(problem.key), value=widened(problem.value))
        code, blocks = site.code(), ceil_div(problem.queries, self.vectors * self.lanes)
        launch = code.launch(
            "attention/vectors",
            tiles=problem.batches * blocks,
            threads=1,
            variant=self,
            span=_SPAN,
            grid=code.unravel("tile", (problem.batches, blocks)),
            run=math.gcd(self.lanes, problem.width),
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
