"""Determinants."""

from collections.abc import Sequence

import numpy as np
from attrs import frozen

from clsched.ctype import computed_dtype, is_float
from clsched.errors import ModelError, ShapeError
from clsched.extent import typical
from clsched.graph import AxisMap, Call, Primitive
from clsched.site import Site
from clsched.tensor import Array, TensorType, View


@frozen
class Determinant(Primitive):
    """Of each matrix in (..., n, n)."""

    takes_epilogue = True

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        (source,) = inputs
        if not is_float(source.dtype):
            raise ModelError(f"a determinant needs floats, not {source.dtype}")
        if source.rank < 2 or source.shape[-1] != source.shape[-2]:
            raise ShapeError(f"{source.shape} holds no square matrices")
        return [TensorType(source.dtype, source.shape[:-2])]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        return [np.linalg.det(inputs[0].astype(np.float64))]

    def lower(self, site: Site) -> None:
        (source,) = site.inputs
        code, size, batch = site.code(), source.shape[-1], range(source.rank - 2)
        launch = code.launch_items(
            "determinant",
            site.result.view.size,
            typical(size) ** 3,
            flops=source.size * size,
            size=size,
            source=code.read(source, batch, range(len(batch), source.rank)),
            copy=code.write(View.fresh(computed_dtype(source.dtype), source.shape)),
            out=code.result(site.result, batch),
        )
        site.emit(launch)

    def needs_range(self, call: Call) -> bool:
        return True

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        return [(*range(call.inputs[0].rank - 2), None, None)]
