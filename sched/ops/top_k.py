"""The largest or smallest elements along an axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from attrs import evolve, frozen

from clsched.ctype import computed_dtype
from clsched.errors import ShapeError
from clsched.extent import Extent, product, typical
from clsched.graph import AxisMap, Call, Primitive, Value
from clsched.ops.views import all_axes_but
from clsched.ops.workspace import Workspace, team_size
from clsched.site import Site
from clsched.tensor import INT64, Array, DType, TensorType, normal_axis

_COUNTER_BYTES = 4 * (256 + 16 + 16)
_HEAP_SHARE = 32
"""A CPU keeps the winners in a heap if at most one element in so many wins."""


@frozen
class TopK(Primitive):
    """The `k` values in order, and their indices. Ties go to the lower index; NaN is largest."""

    k: Extent
    axis: int = -1
    largest: bool = True

    def expand(self, *inputs: Value) -> Sequence[Value]:
        return Primitive.expand(evolve(self, axis=normal_axis(self.axis, inputs[0].rank)), *inputs)

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        shape = list(inputs[0].shape)
        if not 0 <= self.k <= shape[self.axis]:
            raise ShapeError(f"axis {self.axis} of {tuple(shape)} has no top {self.k}")
        shape[self.axis] = self.k
        return [TensorType(inputs[0].dtype, shape), TensorType(INT64, shape)]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        source, axis = inputs[0].astype(computed_dtype(inputs[0].dtype)), self.axis
        ranks = np.unique(source, return_inverse=True)[1].reshape(source.shape)
        order = np.argsort(-ranks if self.largest else ranks, axis, kind="stable")
        indices = order.take(range(int(self.k)), axis)
        return [np.take_along_axis(source, indices, axis), indices]

    def lower(self, site: Site) -> None:
        (source,) = site.inputs
        code, dtype = site.code(), computed_dtype(source.dtype)
        groups = [axis for axis in range(source.rank) if axis != self.axis], [self.axis]
        rows, length = product(source.shape[axis] for axis in groups[0]), source.shape[self.axis]
        key_bytes = max(4, dtype.itemsize)
        key = "uint" if key_bytes == 4 else "ulong"
        context: dict[str, Any] = {
            "k": self.k,
            "length": length,
            "key": key,
            "key_of": f"{'~' if self.largest else ''}({key})({_ascending_key(dtype, key)})",
            "source": code.read(source, *groups),
            "values": code.write(site.outputs[0], *groups),
            "indices": code.write(site.outputs[1], *groups),
        }
        if typical(length) <= (32 if site.device.is_cpu else 256):
            grid = code.unravel("item", (rows, length))
            site.emit(
                code.launch_items("top_k_short", source.size, typical(length), grid=grid, **context)
            )
            return
        threads = team_size(code, length, 1024 if typical(length) > 8192 else 256)
        work = Workspace.of(code, rows, threads, self.k * (key_bytes + 4), _COUNTER_BYTES)
        few = site.device.is_cpu and _HEAP_SHARE * typical(self.k) <= typical(length)
        launch = code.launch(
            "top_k",
            tiles=rows,
            threads=threads,
            local_bytes=work.local_bytes,
            flops=200 * source.size,
            work=work,
            heap_width=site.device.vector_width if few else 0,
            largest=self.largest,
            key_bits=8 * key_bytes,
            **context,
        )
        site.emit(launch)

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        return [all_axes_but(self.axis, call.inputs[0].rank)]


def _ascending_key(dtype: DType, key: str) -> str:
    """A snippet for an unsigned integer that sorts like the value {0}. Both zeros are equal."""
    sign = f"(({key})1 << {31 if key == 'uint' else 63})"
    if dtype.kind == "f":
        bits = f"as_{key}({{0}})"
        return f"{{0}} != {{0}} ? ~({key})0 : {{0}} < 0 ? ~{bits} : {bits} | {sign}"
    return f"({key}){{0}} ^ {sign}" if dtype.kind == "i" else "{0}"
