"""Resizing by nearest, linear or cubic interpolation."""

from collections.abc import Sequence

import numpy as np
from attrs import evolve, frozen

from clsched.ctype import computed_dtype, is_float
from clsched.errors import ModelError, ShapeError
from clsched.extent import Extent, ceil_div, product, same, typical
from clsched.formula import Result
from clsched.graph import AxisMap, Call
from clsched.ops.resample import Filter, Resampling, Taps, along, lower_taps, sampled
from clsched.site import Site
from clsched.tensor import Array, TensorType, View

ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
_LEAST_GROWTH, _LEAST_ELEMENTS = 1.5, 1 << 14
"""From here on two passes are faster than one."""


@frozen
class Line:
    """Output o lies at the input position (o + output_shift/2) * times/over + input_shift/2.

    `rounding` picks the nearest cell; `shrink` is as in `Taps`.
    """

    axis: int
    extent: Extent
    outputs: Extent
    times: Extent
    over: Extent
    output_shift: Extent = 0
    input_shift: Extent = 0
    rounding: str = "floor"
    shrink: tuple[Extent, Extent] | None = None

    def numerator(self, output: Extent) -> Extent:
        """Of the position, over 2 * `over`."""
        return (2 * output + self.output_shift) * self.times + self.input_shift * self.over


@frozen
class Resize(Resampling):
    """With two more inputs, a (2, rank) region and a scalar, it crops as TensorFlow does.

    The region then decides the positions, and outputs that lie beyond the input take the scalar.
    """

    filter: Filter
    lines: tuple[Line, ...]

    @property
    def _axes(self) -> list[Taps]:
        def reach(line: Line) -> Extent:
            times, over = line.shrink or (1, 1)
            return ceil_div(self.filter.reach * over, times)

        return [Taps(line.axis, reach(line), line.shrink) for line in self.lines]

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        source = inputs[0]
        if self.filter.kind != "nearest" and not is_float(source.dtype):
            raise ModelError(f"{self.filter.kind} interpolation needs floats, not {source.dtype}")
        shape = list(source.shape)
        for line in self.lines:
            if line.rounding not in ROUNDINGS:
                raise ModelError(f"unknown rounding {line.rounding!r}")
            if line.extent == 0 and line.outputs != 0:
                raise ShapeError(f"the empty axis {line.axis} of {source.shape} cannot grow")
            shape[line.axis] = line.outputs
        return [TensorType(source.dtype, shape)]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        source, *crop = inputs
        positions, outside = {}, np.array(False)
        for line in self.lines:
            outputs, last = int(line.outputs), int(line.extent) - 1
            if crop:
                start, end = crop[0][:, line.axis].astype(np.float64)
                share = np.arange(outputs) / (outputs - 1) if outputs > 1 else np.full(outputs, 0.5)
                at = along(line.axis, source.ndim, last * (start + (end - start) * share))
                outside = outside | ~((at >= 0) & (at <= last))
            else:
                steps = np.arange(outputs) * 2 * int(line.times) + int(line.numerator(0))
                at = along(line.axis, source.ndim, steps / (2 * int(line.over)))
            positions[line.axis] = at if self.filter.reach else _rounded(at, line.rounding)
        result = sampled(source, self.filter, self._axes, positions)
        return [np.where(outside, crop[1], result) if crop else result]

    def lower(self, site: Site) -> None:
        first = self._first_pass(site)
        if first is None:
            self._launch(site)
            return
        source, rest = site.inputs[0], tuple(line for line in self.lines if line is not first)
        shape = [*source.shape]
        shape[first.axis] = first.outputs
        between = View.fresh(computed_dtype(source.dtype), tuple(shape), site.result.view.order)
        Resize(self.filter, (first,))._launch(evolve(site, result=Result(between, between.dtype)))
        Resize(self.filter, rest)._launch(evolve(site, inputs=[between]))

    def _first_pass(self, site: Site) -> Line | None:
        """A CPU resizes the innermost axis first, so that the others can grow in whole vectors."""
        target = site.result.view
        if not site.device.is_cpu or len(site.inputs) > 1 or typical(target.size) < _LEAST_ELEMENTS:
            return None
        inner = [axis for axis in target.order if not same(target.shape[axis], 1)][-1]
        rest = [line for line in self.lines if line.axis != inner]
        before = typical(product(line.extent for line in rest))
        if typical(product(line.outputs for line in rest)) < _LEAST_GROWTH * before:
            return None
        return next((line for line in self.lines if line.axis == inner), None)

    def _launch(self, site: Site) -> None:
        code, crop = site.code(), site.inputs[1:]
        narrow = all(line.numerator(line.outputs) + 4 * line.over < 2**30 for line in self.lines)
        lower_taps(
            site,
            code,
            "resize",
            self.filter,
            self._axes,
            crop[1] if crop else None,
            lines=self.lines,
            region=code.read(crop[0]) if crop else None,
            integer="int" if narrow else "long",
        )

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        resized = {line.axis for line in self.lines}
        kept = tuple(None if axis in resized else axis for axis in range(call.inputs[0].rank))
        return [kept, *super().axis_maps(call)[1:]]


def _rounded(positions: Array, rounding: str) -> Array:
    if rounding in ("floor", "round_prefer_ceil"):
        return np.asarray(np.floor(positions + (0 if rounding == "floor" else 0.5)))
    return np.asarray(np.ceil(positions - (0 if rounding == "ceil" else 0.5)))
