"""Repacks convolution weights on the device, into the layout that a kernel reads."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from attrs import field, frozen

from clsched.codegen import Code
from clsched.errors import ModelError, ShapeError
from clsched.extent import Extent, ceil_div, product
from clsched.graph import Primitive
from clsched.kernel import DeviceInfo, Launch
from clsched.ops.views import as_tuple
from clsched.site import Site
from clsched.tensor import Array, DType, Shape, TensorType, View

type Letter = Literal["g", "o", "k", "i", "r"]


@frozen
class WeightLayout:
    """Packed axes from the outermost in, each a letter and an extent.

    The letters are g (group), o (output channel), k (position in the kernel), i (input channel),
    and r = k * I + i in place of k and i. Axes with one letter are the digits of its index.
    The first of them may have None for its extent: as many as are needed. Padding is zero.
    """

    axes: tuple[tuple[Letter, int | None], ...] = field(converter=as_tuple)

    @staticmethod
    def i4o4(group_size: int) -> WeightLayout:
        """TFLite's [d, k, s, g, i4, o4]."""
        outer = (("o", None), ("k", None), ("i", None), ("o", group_size))
        return WeightLayout((*outer, ("i", 4), ("o", 4)))

    @staticmethod
    def o4i4(group_size: int) -> WeightLayout:
        *outer, inputs, outputs = WeightLayout.i4o4(group_size).axes
        return WeightLayout((*outer, outputs, inputs))

    def shape(self, groups: Extent, outputs: Extent, taps: Extent, inputs: Extent) -> Shape:
        totals = {"g": groups, "o": outputs, "k": taps, "i": inputs, "r": taps * inputs}
        shape = tuple(
            ceil_div(totals[letter], self._place(number)) if extent is None else extent
            for number, (letter, extent) in enumerate(self.axes)
        )
        letters = {letter for letter, _ in self.axes}
        for letter in "gor" if "r" in letters else "goki":
            if (
                product(n for n, (a, _) in zip(shape, self.axes, strict=True) if a == letter)
                < totals[letter]
            ):
                raise ModelError(f"{self} has no room for {totals[letter]} values of {letter}")
        return shape

    def digits(self, letter: str) -> list[tuple[int, int]]:
        """The packed axes that make up a letter's index, each with its place value."""
        return [(n, self._place(n)) for n, axis in enumerate(self.axes) if axis[0] == letter]

    def _place(self, number: int) -> int:
        inner = [
            extent for letter, extent in self.axes[number + 1 :] if letter == self.axes[number][0]
        ]
        if None in inner:
            raise ModelError(f"in {self}, only a letter's first axis may have no extent")
        return math.prod(extent or 1 for extent in inner)


COLUMNS_LAST = WeightLayout((("k", None), ("i", None), ("g", None), ("o", None)))


@frozen
class ConvertConvWeights(Primitive):
    """Packs OHWI weights (any number of kernel axes) into `layout`."""

    layout: WeightLayout

    placeable = False

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        (weights,) = inputs
        if weights.rank < 2:
            raise ShapeError(f"weights must be (O, ..., I), not {weights.shape}")
        outputs, *kernel, channels = weights.shape
        return [TensorType(weights.dtype, self.layout.shape(1, outputs, product(kernel), channels))]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        (weights,) = inputs
        shape = tuple(map(int, self.infer(TensorType(weights.dtype, weights.shape))[0].shape))
        weights = weights.reshape(len(weights), -1, weights.shape[-1])
        positions = np.indices(shape)
        g, o, k, i, r = (
            sum((positions[n] * place for n, place in self.layout.digits(a)), np.zeros(shape, int))
            for a in "gokir"
        )
        k, i = k + r // weights.shape[2], i + r % weights.shape[2]
        real = (g == 0) & (o < weights.shape[0]) & (k < weights.shape[1]) & (i < weights.shape[2])
        return [np.where(real, weights[o * real, k * real, i * real], 0)]

    def lower(self, site: Site) -> None:
        weights, last = site.inputs[0], site.inputs[0].rank - 1
        groups = ((), (0,), tuple(range(1, last)), (last,))
        site.emit(_pack_launch(weights, groups, self.layout, site.outputs[0], site.device))


def packed(
    site: Site, weights: View, groups: Sequence[Sequence[int]], layout: WeightLayout, dtype: DType
) -> View:
    """`weights` in a layout; constant ones are packed once. `groups` are its g, o, k and i axes."""
    shape = layout.shape(*(product(weights.shape[axis] for axis in group) for group in groups))
    return site.derived(
        weights,
        (layout, tuple(map(tuple, groups))),
        dtype,
        shape,
        lambda target: _pack_launch(weights, groups, layout, target, site.device),
    )


def _pack_launch(
    weights: View,
    groups: Sequence[Sequence[int]],
    layout: WeightLayout,
    target: View,
    device: DeviceInfo,
) -> Launch:
    # Every extent is an argument, so that all of a model's weights share a few programs.
    code = Code(device, general=True)
    *rows, run = target.shape
    span = run if device.is_cpu and layout.axes[-1][1] else 1
    grid = (*rows, run // span)
    return code.launch_items(
        "pack_weights",
        product(grid),
        int(span),
        span=int(span),
        layout=layout,
        positions=code.unravel("item", grid),
        totals=[code.number(product(weights.shape[axis] for axis in group)) for group in groups],
        weights=code.read(weights, *groups),
        target=code.write(target, range(target.rank)),
    )
