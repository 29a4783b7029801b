"""Scaled dot-product attention."""

import math
from collections.abc import Sequence

import numpy as np
from attrs import field, frozen

from clsched.ctype import computed_dtype, is_float
from clsched.errors import ModelError, ShapeError
from clsched.extent import Extent, same
from clsched.graph import AxisMap, Call, Primitive, Value, constant
from clsched.ops.attending import Attending, Mask, Zeroed, lower_attention
from clsched.ops.elementwise import apply
from clsched.ops.softmax import Softmax
from clsched.ops.views import Expand, Reshape, Take, as_tuple, broadcast_axes
from clsched.site import Site
from clsched.tensor import FLOAT64, Array, DType, TensorType, View, broadcast_shapes

MAX_DEPTH = 1024
"""A query and its result stay in a work-item's private memory."""


@frozen
class Attention(Primitive):
    """softmax(scale * q @ k.T) @ v on (..., heads, length, depth), as one kernel.

    k and v may have fewer heads, each serving a group of q's. Further inputs are masks, which
    broadcast to the scores and apply in turn: a float one is added, and where any other is zero
    the score becomes the next of `fills`, or -inf. `scale` defaults to 1 / sqrt(depth).
    With a `cap`, a scaled score s becomes cap * tanh(s / cap) before the masks.

    If `causal` is set, query i sees the keys up to i + causal, and later ones score `future`.
    A row of -inf gives NaN, as the arithmetic does; `zeroed` makes "masked" rows, or all rows of
    "nan", give zeros instead.
    """

    scale: float | None = None
    causal: Extent | None = None
    fills: tuple[float, ...] = field(default=(), converter=as_tuple)
    zeroed: Zeroed = None
    future: float = -math.inf
    cap: float | None = None

    takes_epilogue = True
    bounds_range = True

    def expand(self, *inputs: Value | None) -> Sequence[Value]:
        q, k, v, *masks = (value for value in inputs if value is not None)
        (result,) = self.infer(*(value.type for value in (q, k, v, *masks)))
        if k.shape[-2] == 0:
            return Expand(result.shape).expand(constant(0, result.dtype))
        heads = q.shape[-3] if q.rank > 2 else 1
        shared = next((x.shape[-3] for x in (k, v) if x.rank > 2 and x.shape[-3] != 1), heads)
        if heads == 1 or shared == heads:
            return Primitive.expand(self, q, k, v, *masks)

        def grouped(value: Value) -> Value:
            if value.rank < 3:
                return value
            *batch, count, length, depth = value.shape
            split = (shared, heads // shared) if count == heads else (count, 1)
            return Reshape((*batch, *split, length, depth))(value)

        return Reshape(result.shape).expand(self(*map(grouped, (q, k, v, *masks))))

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        q, k, v, *masks = inputs
        wide = computed_dtype(q.dtype)
        added = {computed_dtype(mask.dtype) for mask in masks if is_float(mask.dtype)}
        if wide.kind != "f" or {k.dtype, v.dtype} != {q.dtype} or added - {wide}:
            dtypes = ", ".join(str(kind.dtype) for kind in inputs)
            raise ModelError(f"Attention is not defined for {dtypes}")
        if min(q.rank, k.rank, v.rank) < 2 or (k.shape[-2:] != (v.shape[-2], q.shape[-1])):
            raise ShapeError(f"{q.shape}, {k.shape} and {v.shape} are no query, key and value")
        if not 0 < q.shape[-1] <= MAX_DEPTH or v.shape[-1] > MAX_DEPTH:
            raise ModelError(f"Attention takes depths from 1 to {MAX_DEPTH}")
        batch = broadcast_shapes(k.shape[:-2], v.shape[:-2])
        if batch and q.rank > 2 and batch[-1] != 0 and q.shape[-3] % batch[-1] == 0:
            batch = (*batch[:-1], 1)
        scores = (*broadcast_shapes(q.shape[:-2], batch), q.shape[-2], k.shape[-2])
        if broadcast_shapes(scores, *(mask.shape for mask in masks)) != scores:
            raise ShapeError(f"a mask does not broadcast to the scores {scores}")
        return [TensorType(q.dtype, (*scores[:-1], v.shape[-1]))]

    def _scale(self, depth: Extent) -> float:
        return 1 / math.sqrt(int(depth)) if self.scale is None else self.scale

    def _fills(self, dtypes: Sequence[DType]) -> list[float | None]:
        given = iter(self.fills)
        return [None if is_float(dtype) else next(given, -math.inf) for dtype in dtypes]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        q, k, v, *masks = inputs
        scores = q.astype(FLOAT64) @ k.astype(FLOAT64).swapaxes(-1, -2) * self._scale(q.shape[-1])
        if self.cap:
            scores = self.cap * np.tanh(scores / self.cap)
        # In the kernels' own precision, where a large mask swallows a score.
        scores = scores.astype(computed_dtype(q.dtype))
        for mask, fill in zip(masks, self._fills([mask.dtype for mask in masks]), strict=True):
            scores = scores + mask if fill is None else np.where(mask, scores, fill)
        if self.causal is not None:
            seen = np.tri(q.shape[-2], k.shape[-2], int(self.causal), bool)
            scores = np.where(seen, scores, self.future)
        (weights,) = Softmax().reference(scores)
        if self.zeroed:
            masked = np.isneginf(scores).all(-1, keepdims=True)
            weights = np.where(masked if self.zeroed == "masked" else np.isnan(weights), 0, weights)
        return [weights @ v.astype(FLOAT64)]

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        result = call.outputs[0]
        queries = result.rank - 2 if self.causal is None else None
        maps = []
        for number, value in enumerate(call.inputs):
            axes = list(broadcast_axes(value, result))
            if value.rank > 1 and (number in (1, 2) or queries is None):
                axes[-2] = None
            maps.append((*axes[:-1], result.rank - 1 if number == 2 else None)[: value.rank])
        return maps

    def lower(self, site: Site) -> None:
        *batch, queries, _ = site.result.view.shape
        q, k, v = (view.broadcast((*batch, *view.shape[-2:])) for view in site.inputs[:3])
        masks = [view.broadcast((*batch, queries, k.shape[-2])) for view in site.inputs[3:]]
        result, last = site.result, len(batch) - 1
        shared = batch and all(same(view.strides[last], 0) for view in (k, v))
        causal = None if self.causal is None or same(self.causal, k.shape[-2] - 1) else self.causal
        if shared and same(queries, 1) and causal is None:
            # One token's heads that share their keys make the queries of one problem.
            def swapped(view: View) -> View:
                return view.transposed((*range(last), last + 1, last, last + 2))

            q, masks, result = swapped(q), list(map(swapped, masks)), result.rearranged(swapped)
            k, v = k.sliced(last, 0, 1), v.sliced(last, 0, 1)
        fills = self._fills([mask.dtype for mask in masks])
        problem = Attending(
            q,
            k,
            v,
            tuple(map(Mask, masks, fills, strict=True)),
            result,
            self._scale(q.shape[-1]),
            causal,
            self.zeroed,
            site.half,
            self.future,
            self.cap,
        )
        lower_attention(problem, site)


def rotated(x: Value, cos: Value, sin: Value, axis: int) -> Value:
    """Turn the pairs that lie along `axis`, the last or the one before, in one kernel."""
    partners = Take(x.rank + axis, 1, 2, -1)(x)
    signs = constant([-1, 1] if axis == -1 else [[-1], [1]], x.dtype)
    return apply("add", apply("mul", x, cos), apply("mul", apply("mul", partners, signs), sin))
