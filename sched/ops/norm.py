"""Normalisation by a row's own statistics."""

from collections.abc import Sequence

import numpy as np
from attrs import evolve, field, frozen

from clsched import ctype
from clsched.errors import ModelError
from clsched.formula import OWN, Assignment, Result, Term
from clsched.graph import Primitive, Value
from clsched.ops.reduce import RowOp, chunk_length, collapsed, lower_reduction, normal_axes
from clsched.ops.rows import Rows
from clsched.ops.views import as_tuple
from clsched.site import Site
from clsched.tensor import FLOAT64, Array, DType, TensorType, View


@frozen
class Normalize(RowOp):
    """(x - mean) / sqrt(variance + epsilon) over some axes; RMSNorm if it does not `centre`.

    A scale and a bias that follow it join its kernel, like any elementwise op.
    """

    axes: tuple[int, ...] = field(default=(-1,), converter=as_tuple)
    epsilon: float = 1e-5
    centre: bool = True

    bounds_range = True

    @property
    def row_axes(self) -> tuple[int, ...]:
        return self.axes

    def expand(self, *inputs: Value) -> Sequence[Value]:
        return Primitive.expand(evolve(self, axes=normal_axes(self.axes, inputs[0].rank)), *inputs)

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        (source,) = inputs
        if not ctype.is_float(source.dtype):
            raise ModelError(f"{source.dtype} cannot be normalised")
        return [source]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        x = inputs[0].astype(FLOAT64)
        if not x.size:
            return [x]
        if self.centre:
            x = x - x.mean(self.axes, keepdims=True)
        return [x / np.sqrt((x * x).mean(self.axes, keepdims=True) + self.epsilon)]

    def lower(self, site: Site) -> None:
        source, device = site.source, site.device
        dtype = ctype.computed_dtype(source.view.dtype)
        epsilon = ctype.literal(np.asarray(self.epsilon, dtype))
        rows, code = Rows.of(source, self.axes, device), site.code()
        if chunk_length(rows, device):
            self._in_passes(site, dtype, epsilon)
            return
        # A CPU reads a row again from its cache. Held, a ragged row's padding would count.
        holds = not device.is_cpu or (site.prologue and not rows.ragged)
        launch = rows.launch(
            code,
            "normalize",
            dtype,
            centre=self.centre,
            epsilon=epsilon,
            held=rows.held_steps(device) if holds else 0,
            source=rows.read(code, source),
            out=rows.write(code, site.result),
        )
        site.emit(launch)

    def _in_passes(self, site: Site, dtype: DType, epsilon: str) -> None:
        """For long rows that are too few to fill the device, as in GroupNorm."""
        x, like = site.source, site.source.view

        def mean(values: Result) -> View:
            target = View.fresh(dtype, collapsed(like.shape, self.axes), like.order)
            lower_reduction(site, "mean", self.axes, values, Result(target, dtype))
            return target.broadcast(like.shape)

        def step(snippet: str, **operands: View) -> Result:
            assignment = Assignment("step", Term(snippet, dtype, vector=True), (OWN, *operands))
            return Result(like, dtype, tuple(operands.items()), (assignment,))

        if self.centre:
            x = x.then(step("{0} - {1}", mean=mean(x)))
        variance = mean(x.then(step("{0} * {0}")))
        x = x.then(step(f"{{0}} * rsqrt({{1}} + {epsilon})", variance=variance))
        site.fill(x.then(site.result))
