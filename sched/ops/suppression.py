"""Non-maximum suppression."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from attrs import frozen

from clsched.errors import ShapeError
from clsched.extent import ceil_div
from clsched.graph import Primitive, Value, constant
from clsched.ops.counting import from_extents
from clsched.ops.elementwise import Cast, apply
from clsched.ops.gather import Gather
from clsched.ops.indexed import GatherAt
from clsched.ops.reduce import Reduce
from clsched.ops.selection import Compact, Trimmed, coordinates
from clsched.ops.top_k import TopK
from clsched.ops.views import Concat, Expand, Reshape, Take, stacked
from clsched.ops.workspace import Workspace, team_size
from clsched.site import Site
from clsched.tensor import BOOL, FLOAT32, INT64, Array, TensorType


@frozen
class Suppress(Primitive):
    """Which boxes overlap no earlier one that is kept.

    Inputs: (batch, class, box, 4) of low and high corners, how many leading boxes of each class
    are candidates, the most to keep, and the intersection over union above which they overlap.
    """

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        return [TensorType(BOOL, inputs[0].shape[:3])]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        boxes, candidates, limit, threshold = inputs
        keep = np.zeros(boxes.shape[:3], bool)
        for row in np.ndindex(candidates.shape):
            low, high = boxes[row][:, :2], boxes[row][:, 2:]
            areas = (high - low).prod(1)
            for n in range(candidates[row]):
                sides = np.minimum(high, high[n]) - np.maximum(low, low[n])
                ratios = sides.prod(1) / (areas + areas[n] - sides.prod(1))
                hit = keep[row] & (sides > 0).all(1) & (ratios > threshold)
                keep[row][n] = keep[row].sum() < limit and not hit.any()
        return [keep]

    def lower(self, site: Site) -> None:
        (boxes, candidates, limit, threshold), code = site.inputs, site.code()
        length = boxes.shape[2]
        threads = team_size(code, length)
        width = site.device.vector_width if threads == 1 else 1
        room = ceil_div(length, width) * width
        work = Workspace.of(code, candidates.size, threads, 16 * room, after=64)
        launch = code.launch(
            "suppress",
            tiles=candidates.size,
            threads=threads,
            local_bytes=work.local_bytes,
            flops=200 * boxes.size,
            work=work,
            width=width,
            room=room,
            length=length,
            boxes=code.read(boxes, (0, 1), (2,), (3,)),
            candidates=code.read(candidates, (0, 1)),
            limit=code.read(limit),
            threshold=code.read(threshold),
            keep=code.write(site.outputs[0], (0, 1), (2,)),
        )
        site.emit(launch)


@frozen
class NonMaxSuppression(Trimmed):
    """ONNX's operator: rows of (batch, class, box). `centred` boxes are a centre and a size."""

    centred: bool = False

    def prepare(self, *inputs: Any) -> Sequence[Value]:
        boxes, scores = inputs[:2]
        limit, overlap, least = (*inputs[2:], None, None, None)[:3]
        if scores.rank != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
            raise ShapeError(f"boxes {boxes.shape} do not suit scores {scores.shape}")
        if limit is None or scores.size == 0:
            return [constant(np.empty((0, 3), INT64)), constant(0, INT64)]
        length, scalar = scores.shape[2], Reshape(())
        candidates = Expand(scores.shape[:2])(from_extents(np.array(length, object)))
        if least is not None:
            passing = apply("less", scalar(least), scores)
            candidates = Reduce("sum", (2,))(Cast(INT64)(passing))
            scores = apply("where", passing, scores, -np.inf)
        _, order = TopK(length).expand(scores)
        in_order = GatherAt((0, None, 3), (*order.shape, 4))
        ranked = in_order(self._corners(boxes), Reshape((*order.shape, 1))(order))
        keep = Suppress()(
            ranked, candidates, scalar(limit), scalar(overlap or constant(0, FLOAT32))
        )
        positions, count = Compact().expand(keep)
        chosen = Gather()(Reshape((order.size,))(order), positions)
        return [stacked([*coordinates(positions, order.shape)[:2], chosen], 1), count]

    def _corners(self, boxes: Value) -> Value:
        first, second = (Take(2, start, 2)(boxes) for start in (0, 2))
        if self.centred:
            half = apply("mul", second, 0.5)
            return Concat(2)(apply("sub", first, half), apply("add", first, half))
        return Concat(2)(apply("min", first, second), apply("max", first, second))

    def trimmed_axes(self, rank: int) -> Sequence[int | None]:
        return [0]
