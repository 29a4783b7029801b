"""Max and average pooling."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from attrs import evolve, field, frozen

from clsched.ctype import computed_dtype, literal
from clsched.errors import ModelError, ShapeError
from clsched.extent import product, typical
from clsched.formula import Result
from clsched.graph import AxisMap, Call, Primitive, Value
from clsched.kernel import render
from clsched.ops.reduce import Reduce
from clsched.ops.sliding import sliding_variants
from clsched.ops.window import (
    Axis,
    Padding,
    PerAxis,
    Window,
    frozen_setting,
    gathered,
    per_axis,
    slide,
    tap_count,
)
from clsched.site import Site
from clsched.tensor import Array, DType, Order, Shape, TensorType, View, channels_last


@frozen
class Pool(Primitive):
    """Pools an (N, C, ...) tensor. With no `kernel` the window is the whole input.

    An average never counts cells beyond the padding. A window with no cell gives 0 for an
    average, and the lowest value for a maximum.
    """

    mode: Literal["max", "average"]
    kernel: PerAxis | None = field(default=None, converter=frozen_setting)
    strides: PerAxis = field(default=1, converter=frozen_setting)
    dilations: PerAxis = field(default=1, converter=frozen_setting)
    pads: Padding = field(default=0, converter=frozen_setting)
    ceil_mode: bool = False
    count_padding: bool = False

    takes_epilogue = True

    def expand(self, *inputs: Value) -> Sequence[Value]:
        (source,) = inputs
        if self.mode not in ("max", "average"):
            raise ModelError(f"a pool's mode is 'max' or 'average', not {self.mode!r}")
        if source.rank < 3:
            raise ShapeError(f"a pool needs (N, C, ...), not {source.shape}")
        if self.kernel is None:
            kind = "max" if self.mode == "max" else "mean"
            return Reduce(kind, tuple(range(2, source.rank)), keepdims=True).expand(source)
        return super().expand(source)

    def window(self, shape: Shape) -> Window:
        assert self.kernel is not None
        kernel = per_axis(self.kernel, len(shape) - 2, "the kernel's shape")
        return slide(shape[2:], kernel, self.strides, self.dilations, self.pads, self.ceil_mode)

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        (source,) = inputs
        if self.mode == "average" and source.dtype.kind != "f":
            raise ModelError(f"an average pool needs floats, not {source.dtype}")
        outputs = (axis.outputs for axis in self.window(source.shape))
        return [TensorType(source.dtype, (*source.shape[:2], *outputs))]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        (source,) = inputs
        window = self.window(source.shape)
        if self.mode == "max":
            lowest = _lowest(source.dtype).item()
            return [np.max([cells for _, cells in gathered(source, window, lowest)], axis=0)]
        total = sum(cells for _, cells in gathered(source.astype(np.float64), window, 0))
        if self.count_padding:
            window = tuple(
                evolve(a, extent=a.before + a.extent + a.after, before=0) for a in window
            )
        counted = np.ones([int(axis.extent) for axis in window])
        return [total / np.maximum(sum(cells for _, cells in gathered(counted, window, 0)), 1)]

    def lower(self, site: Site) -> None:
        order = channels_last(site.inputs[0].rank)
        window = self.window(site.inputs[0].shape)
        source = site.inputs[0].transposed(order)
        result = site.result.rearranged(lambda view: view.transposed(order))
        *outer, line = window
        if _is_worth_separating(window) and source.size != 0:
            dtype = source.dtype if self.mode == "max" else computed_dtype(source.dtype)
            lines = View.fresh(dtype, (*source.shape[:-2], line.outputs, source.shape[-1]))
            along_lines = (*(Axis(axis.extent, axis.extent, 1) for axis in outer), line)
            self._emit(site, source, Result(lines, result.dtype), along_lines)
            source, window = lines, (*outer, Axis(line.outputs, line.outputs, 1))
        self._emit(site, source, result, window)

    def _emit(self, site: Site, source: View, result: Result, window: Window) -> None:
        taps = tuple((axis.taps, axis.stride, axis.dilation) for axis in window)
        variant = site.choose(
            ("pool", self.mode, result.view.shape, taps, source.dtype),
            sliding_variants(source, result.view, site.device),
        )
        maximum = render("maximum.cl", {"width": variant.width})
        launch = variant.launch(
            "pool",
            site.code(),
            source,
            result,
            window,
            definitions=maximum if self.mode == "max" else "",
            pool=self,
            lowest=literal(_lowest(computed_dtype(source.dtype))),
        )
        site.emit(launch)

    def order(self, call: Call, inputs: Sequence[Order]) -> Order:
        return channels_last(call.outputs[0].rank)

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        return [(0, 1, *(None,) * (call.inputs[0].rank - 2))]


def _is_worth_separating(window: Window) -> bool:
    """Whether pooling along the last axis first, in a launch of its own, saves most of the work."""
    *outer, line = window
    lines = typical(product(axis.extent for axis in outer))
    made = typical(product(axis.outputs for axis in outer))
    return 3 * (lines * line.taps + made * tap_count(window[:-1])) <= made * tap_count(window)


def _lowest(dtype: DType) -> Array:
    return np.array(-np.inf if dtype.kind == "f" else np.iinfo(dtype).min, dtype)
