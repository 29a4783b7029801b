"""Running sums and products."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from attrs import evolve, frozen

from clsched.codegen import lanes
from clsched.ctype import computed_dtype, is_float, literal, value_type
from clsched.errors import ModelError
from clsched.extent import product, typical
from clsched.graph import AxisMap, Call, Primitive, Value
from clsched.ops.views import all_axes_but
from clsched.ops.workspace import team_size
from clsched.site import Site
from clsched.tensor import BOOL, Array, Order, TensorType, View, normal_axis

_KINDS: dict[str, tuple[np.ufunc, str]] = {
    "sum": (np.add, "{0} + {1}"),
    "prod": (np.multiply, "{0} * {1}"),
    # Equal infinities have no difference.
    "log_sum_exp": (np.logaddexp, "fmax({0}, {1}) + log1p(exp({0} == {1} ? 0 : -fabs({0} - {1})))"),
}


@frozen
class Cumulative(Primitive):
    """An `exclusive` total leaves out its own element; a `reverse` one runs from the end."""

    kind: Literal["sum", "prod", "log_sum_exp"]
    axis: int
    exclusive: bool = False
    reverse: bool = False

    takes_epilogue = True

    def expand(self, *inputs: Value) -> Sequence[Value]:
        return Primitive.expand(evolve(self, axis=normal_axis(self.axis, inputs[0].rank)), *inputs)

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        dtype = inputs[0].dtype
        defined = is_float(dtype) if self.kind == "log_sum_exp" else dtype != BOOL
        if self.kind not in _KINDS or not defined:
            raise ModelError(f"there is no running {self.kind} of {dtype}")
        return inputs

    def reference(self, *inputs: Array) -> Sequence[Array]:
        source, step = np.moveaxis(inputs[0], self.axis, 0), -1 if self.reverse else 1
        dtype = np.float64 if is_float(source.dtype) else computed_dtype(source.dtype)
        function = _KINDS[self.kind][0]
        start = np.full((1, *source.shape[1:]), function.identity, dtype)
        totals = function.accumulate(np.concatenate([start, source[::step].astype(dtype)]))
        return [np.moveaxis((totals[:-1] if self.exclusive else totals[1:])[::step], 0, self.axis)]

    def lower(self, site: Site) -> None:
        (source,) = site.inputs
        code, length = site.code(), source.shape[self.axis]
        groups = [self.axis], [axis for axis in source.order if axis != self.axis]
        rows = product(source.shape[axis] for axis in groups[1])
        # A CPU that walked such rows one by one would use one element of each cache line.
        across = site.device.is_cpu and is_float(source.dtype) and source.order[-1] != self.axis
        width = lanes(rows, source.dtype, site.device) if across else 1

        function, join = _KINDS[self.kind]

        def directed(view: View) -> View:
            return view.sliced(self.axis, length - 1, length, -1) if self.reverse else view

        context: dict[str, Any] = {
            "length": length,
            "width": width,
            "join": join,
            "identity": literal(np.array(function.identity, computed_dtype(source.dtype))),
            "exclusive": self.exclusive,
            # Unsigned integers may wrap.
            "total_type": value_type(source.dtype, width) if is_float(source.dtype) else "ulong",
            "source": code.read(directed(source), *groups),
            "out": code.result(site.result.rearranged(directed), *groups),
        }
        few_rows = typical(rows) < 256 * site.device.compute_units
        if site.device.is_cpu or typical(length) <= 32 or not few_rows:
            work = width * typical(length)
            launch = code.launch_items("cumulative", rows // width, work, shared=False, **context)
        else:
            threads = team_size(code, length // 4)
            context |= {"threads": threads, "local_bytes": 8 * threads, "shared": True}
            launch = code.launch("cumulative", tiles=rows, **context)
        site.emit(launch)

    def order(self, call: Call, inputs: Sequence[Order]) -> Order:
        return inputs[0]

    def needs_range(self, call: Call) -> bool:
        return True

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        return [all_axes_but(self.axis, call.inputs[0].rank)]
