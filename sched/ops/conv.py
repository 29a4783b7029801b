"""Convolution, in any number of spatial dimensions."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from attrs import evolve, field, frozen

from clsched.errors import ModelError, ShapeError
from clsched.extent import product
from clsched.formula import Result
from clsched.graph import AxisMap, Call, Op, Primitive, Value
from clsched.ops.elementwise import Elementwise, apply
from clsched.ops.products import Product, lower_product
from clsched.ops.views import Expand, Reshape
from clsched.ops.window import Padding, PerAxis, Window, frozen_setting, gathered, slide
from clsched.site import Site
from clsched.tensor import Array, Order, Shape, TensorType, View, channels_last


class Convolution(Primitive):
    """What Conv and ConvTranspose share. Inputs: (N, C, ...), weights and an optional bias."""

    __slots__ = ()
    takes_epilogue = True
    bounds_range = True
    exact: ClassVar[bool] = False
    """See `Product.exact`."""

    def order(self, call: Call, inputs: Sequence[Order]) -> Order:
        return channels_last(call.outputs[0].rank)

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        return [(0, *(None,) * (call.inputs[0].rank - 1)), *super().axis_maps(call)[1:]]


def check_operands(inputs: Sequence[TensorType], channels: object, outputs: object) -> None:
    source, weights, *bias = inputs
    if source.shape[1] != channels:
        raise ShapeError(f"weights {weights.shape} need {channels} channels, not {source.shape}")
    if bias and bias[0].shape != (outputs,):
        raise ShapeError(f"the bias must have the shape ({outputs},), not {bias[0].shape}")
    if any(other.dtype != source.dtype for other in inputs):
        raise ModelError(f"the operands' dtypes differ: {', '.join(str(i.dtype) for i in inputs)}")


def check_ranks(source: TensorType, weights: TensorType, groups: int) -> None:
    if source.rank < 3 or weights.rank != source.rank:
        raise ShapeError(f"weights {weights.shape} do not suit the input {source.shape}")
    if groups < 1 or weights.shape[0] % groups != 0:
        raise ModelError(f"weights {weights.shape} cannot be split into {groups} groups")


def by_group(view: View, groups: int) -> View:
    """(N, C, ...) as (group, N, ..., channel)."""
    split = view.split(1, groups, view.shape[1] // groups)
    return split.transposed((1, 0, *range(3, split.rank), 2))


def grouped_result(site: Site, groups: int) -> Result:
    """The site's result with the bias added, as (group, N, ..., channel)."""
    result = site.result
    if len(site.inputs) > 2:
        bias = site.inputs[2]
        for _ in range(result.view.rank - 2):
            bias = bias.split(bias.rank - 1, bias.shape[-1], 1)
        result = result.biased(bias)
    return result.rearranged(lambda view: by_group(view, groups))


def lower_convolution(
    site: Site, source: View, weights: View, result: Result, window: Window
) -> None:
    """Lower grouped views. A window that only picks pixels becomes a plain matrix product."""
    if all(axis.taps == 1 and not axis.padded for axis in window):
        for number, axis in enumerate(window, 2):
            source = source.sliced(number, 0, axis.outputs, axis.stride)
        weights = evolve(
            weights,
            shape=(*weights.shape[:2], weights.shape[-1]),
            strides=(*weights.strides[:2], weights.strides[-1]),
        )
        window = ()
    exact = isinstance(site.call.op, Convolution) and site.call.op.exact
    lower_product(Product(source, weights, result, 1, window, site.half, exact), site)


@frozen
class Conv(Convolution):
    """Weights are (O, C / groups, ...). `activation` names a function of `Elementwise`."""

    strides: PerAxis = field(default=1, converter=frozen_setting)
    dilations: PerAxis = field(default=1, converter=frozen_setting)
    pads: Padding = field(default=0, converter=frozen_setting)
    groups: int = 1
    activation: str | None = None

    def expand(self, *inputs: Value | None) -> Sequence[Value]:
        if self.activation is None:
            return super().expand(*inputs)
        return Elementwise(self.activation).expand(evolve(self, activation=None)(*inputs))

    def window(self, source: Shape, weights: Shape) -> Window:
        kernel = tuple(map(int, weights[2:]))
        return slide(source[2:], kernel, self.strides, self.dilations, self.pads)

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        source, weights = inputs[:2]
        check_ranks(source, weights, self.groups)
        check_operands(inputs, weights.shape[1] * self.groups, weights.shape[0])
        outputs = (axis.outputs for axis in self.window(source.shape, weights.shape))
        return [TensorType(source.dtype, (source.shape[0], weights.shape[0], *outputs))]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        source, weights, *bias = (widened(array) for array in inputs)
        shape = self.infer(*(TensorType(a.dtype, a.shape) for a in inputs))[0].shape
        outputs, channels = weights.shape[:2]
        total = np.zeros(shape, source.dtype)
        for tap, cells in gathered(source, self.window(source.shape, weights.shape), 0):
            cells = cells.reshape(len(cells), self.groups, channels, int(product(shape[2:])))
            matrix = at_tap(weights, tap).reshape(self.groups, outputs // self.groups, channels)
            total += (matrix @ cells).reshape(shape)
        return [total + bias[0].reshape(-1, *(1,) * (total.ndim - 2)) if bias else total]

    def lower(self, site: Site) -> None:
        source, weights = site.inputs[:2]
        window = self.window(source.shape, weights.shape)
        weights = weights.transposed(channels_last(weights.rank))
        weights = weights.split(0, self.groups, weights.shape[0] // self.groups)
        result = grouped_result(site, self.groups)
        lower_convolution(site, by_group(source, self.groups), weights, result, window)

    def scale_channels(self, call: Call, scale: Value, shift: Value) -> Value | None:
        source, weights, *bias = call.inputs
        outputs, spatial = weights.shape[0], (1,) * (source.rank - 2)
        per_channel = (1, outputs, *spatial)
        if not all(value.key for value in call.inputs[1:]) or not all(
            value.rank <= source.rank
            and all(n in (1, m) for n, m in zip(value.shape[::-1], per_channel[::-1], strict=False))
            for value in (scale, shift)
        ):
            return None
        unscaled = scale.data is not None and bool(np.all(scale.data == 1))
        scale, shift = (Reshape((outputs,))(Expand(per_channel)(v)) for v in (scale, shift))
        if not unscaled:
            weights = apply("mul", weights, Reshape((outputs, 1, *spatial))(scale))
        if bias:
            shift = apply("add", apply("mul", bias[0], scale), shift)
        return self(source, weights, shift)


def at_tap(weights: Array, tap: tuple[int, ...]) -> Array:
    return np.asarray(np.moveaxis(weights, (0, 1), (-2, -1))[tap])


def widened(array: Array) -> Array:
    """References sum floats in float64."""
    return array.astype(np.float64) if array.dtype.kind == "f" else array


@frozen
class BatchNorm(Op):
    """Inputs: (N, C, ...), and scale, bias, mean and variance of C each. Folds into a Conv."""

    epsilon: float = 1e-5

    def expand(self, *inputs: Value) -> Sequence[Value]:
        source, scale, bias, mean, variance = inputs
        factor = apply("div", scale, apply("sqrt", apply("add", variance, self.epsilon)))
        shift = apply("sub", bias, apply("mul", mean, factor))
        per_channel = Reshape((-1, *(1,) * (source.rank - 2)))
        return [apply("add", apply("mul", source, per_channel(factor)), per_channel(shift))]
