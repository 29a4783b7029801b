"""Transposed convolution, as ordinary convolutions that multiply no inserted zeros."""

import itertools
import math
from collections.abc import Sequence
from operator import methodcaller, mul

import numpy as np
from attrs import evolve, field, frozen

from clsched.errors import ModelError, ShapeError
from clsched.extent import Extent, ceil_div
from clsched.formula import Result
from clsched.graph import Value, constant
from clsched.ops.conv import (
    Conv,
    Convolution,
    at_tap,
    by_group,
    check_operands,
    check_ranks,
    grouped_result,
    lower_convolution,
    widened,
)
from clsched.ops.pad import Pad
from clsched.ops.products import Product, lower_product
from clsched.ops.views import Concat, Expand, Reshape, Take, Transpose
from clsched.ops.window import (
    Axis,
    Padding,
    PerAxis,
    Window,
    explicit_pads,
    frozen_setting,
    is_same_padding,
    per_axis,
    split_padding,
)
from clsched.site import Site
from clsched.tensor import Array, Shape, TensorType, View

_FEW_PHASES = 4
"""Up to here, each position within the strides gets a launch, which writes its results in place."""
_MAX_PHASES = 1024


@frozen
class ConvTranspose(Convolution):
    """Weights are (C, O / groups, ...). `output_shape`, if given, decides the padding."""

    strides: PerAxis = field(default=1, converter=frozen_setting)
    dilations: PerAxis = field(default=1, converter=frozen_setting)
    pads: Padding = field(default=0, converter=frozen_setting)
    groups: int = 1
    output_padding: PerAxis = field(default=0, converter=frozen_setting)
    output_shape: PerAxis | None = field(default=None, converter=frozen_setting)

    def expand(self, *inputs: Value | None) -> Sequence[Value]:
        (result,) = super().expand(*inputs)
        assert result.call is not None
        source, weights, *bias = result.call.inputs
        window = self.window(source.shape, weights.shape)
        phases = math.prod(axis.stride for axis in window)
        if phases > _FEW_PHASES and not _tiles(window) and all(a.dilation == 1 for a in window):
            return [_phases_as_channels(source, weights, bias, window, self.groups)]
        if phases > _MAX_PHASES and not _tiles(window):
            raise ModelError(f"with dilations, the strides' product must be at most {_MAX_PHASES}")
        return [result]

    def window(self, source: Shape, weights: Shape) -> Window:
        """Input position i adds to the outputs i * stride - before + tap * dilation."""
        rank = len(source) - 2
        strides = per_axis(self.strides, rank, "strides")
        dilations = per_axis(self.dilations, rank, "dilations")
        extras = per_axis(self.output_padding, rank, "output_padding", least=0)
        axes = []
        for n, (extent, taps) in enumerate(zip(source[2:], map(int, weights[2:]), strict=True)):
            full = strides[n] * (extent - 1) + extras[n] + (taps - 1) * dilations[n] + 1
            outputs: Extent
            before: Extent
            if self.output_shape or is_same_padding(self.pads):
                outputs = extent * strides[n]
                if self.output_shape:
                    outputs = per_axis(self.output_shape, rank, "output_shape")[n]
                upper = self.pads in ("SAME", "SAME_UPPER")
                cut = max(full - outputs, 0)
                before, _ = split_padding(cut, "SAME_UPPER" if upper else "SAME_LOWER")
            else:
                before, after = explicit_pads(self.pads, rank)[n]
                outputs = full - before - after
            if outputs < 1:
                raise ShapeError(f"the padding leaves nothing of the output for {source}")
            axes.append(Axis(extent, outputs, taps, strides[n], dilations[n], before))
        return tuple(axes)

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        source, weights = inputs[:2]
        check_ranks(source, weights, self.groups)
        channels = weights.shape[1] * self.groups
        check_operands(inputs, weights.shape[0], channels)
        outputs = (axis.outputs for axis in self.window(source.shape, weights.shape))
        return [TensorType(source.dtype, (source.shape[0], channels, *outputs))]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        source, weights, *bias = (widened(array) for array in inputs)
        window = self.window(source.shape, weights.shape)
        shape = self.infer(*(TensorType(a.dtype, a.shape) for a in inputs))[0].shape
        total = np.zeros(shape, source.dtype)
        grouped = source.reshape(
            len(source), self.groups, len(weights) // self.groups, *source.shape[2:]
        )
        for tap in itertools.product(*(range(axis.taps) for axis in window)):
            matrix = at_tap(weights, tap).reshape(self.groups, -1, weights.shape[1])
            added = np.einsum("ngc...,gco->ngo...", grouped, matrix)
            added = added.reshape(*shape[:2], *source.shape[2:])
            targets = []
            for number, (axis, index) in enumerate(zip(window, tap, strict=True), 2):
                at = axis.positions(axis.extent, index)
                inside = (at >= 0) & (at < int(axis.outputs))
                added = added.compress(inside, number)
                targets.append(at[inside])
            total[np.ix_(*map(np.arange, total.shape[:2]), *targets)] += added
        return [total + bias[0].reshape(-1, *(1,) * (total.ndim - 2)) if bias else total]

    def lower(self, site: Site) -> None:
        source, weights = site.inputs[:2]
        window = self.window(source.shape, weights.shape)
        source, result = by_group(source, self.groups), grouped_result(site, self.groups)
        weights = weights.split(0, self.groups, weights.shape[0] // self.groups)
        weights = weights.transposed((0, *range(2, weights.rank), 1))
        if _tiles(window):
            _lower_tiling(site, source, weights, result, window)
            return
        phases = itertools.product(*(range(axis.stride) for axis in window))
        for number, phase in enumerate(phases):
            part = evolve(result, view=result.view.piece(site.call.identity, number))
            _lower_phase(site, source, weights, part, window, phase)


def _tiles(window: Window) -> bool:
    return all(
        (a.taps, a.dilation, a.before, a.outputs) == (a.stride, 1, 0, a.extent * a.stride)
        for a in window
    )


def _phases_as_channels(
    source: Value, weights: Value, bias: Sequence[Value], window: Window, groups: int
) -> Value:
    """Convolutions that have each output channel once for each phase, interleaved after them."""
    rank, strides = len(window), [axis.stride for axis in window]
    taps = [-(-axis.taps // axis.stride) for axis in window]
    channels, outputs = weights.shape[0] // groups, weights.shape[1]
    missing = (n * axis.stride - axis.taps for n, axis in zip(taps, window, strict=True))
    whole = Pad([0] * weights.rank, [0, 0, *missing])(weights)
    split = Reshape((groups, channels, outputs, *_interleaved(taps, strides)))(whole)
    tap_axes, phase_axes = range(3, 3 + 2 * rank, 2), range(4, 4 + 2 * rank, 2)
    after = [
        max(0, int(ceil_div(a.before + a.outputs - a.extent * a.stride, a.stride))) for a in window
    ]
    batch = source.shape[0]
    places = [axis.extent + extra for axis, extra in zip(window, after, strict=True)]
    offsets = [Reshape((groups, *[1] * rank, outputs))(each) for each in bias]

    def blocks(part: Value, done: int) -> Value:
        """(N, group, *phases, O, *places) for some phases of the first `done` axes."""
        if done < rank:
            # Later phases have a tap fewer. A zero in its place would make NaNs of infinities.
            fewer, longer = divmod(window[done].taps, strides[done])
            runs = ((0, longer, fewer + 1), (longer, strides[done] - longer, fewer))
            pieces = [
                Take(tap_axes[done], max(count - 1, 0), count, -1)(
                    Take(phase_axes[done], first, phases)(part)
                )
                for first, phases, count in runs
                if phases
            ]
            return Concat(2 + done)(*(blocks(piece, done + 1) for piece in pieces))
        counts = [int(part.shape[axis]) for axis in tap_axes]
        columns = (groups, *(part.shape[axis] for axis in phase_axes), outputs)
        if 0 in counts:
            offset = offsets[0] if offsets else constant(np.zeros(1), source.dtype)
            flat = Reshape((*offset.shape, *[1] * rank))(offset)
            return Expand((batch, *columns, *places))(flat)
        filters = Transpose((0, *phase_axes, 2, 1, *tap_axes))(part)
        conv = Conv(pads=(*(count - 1 for count in counts), *after), groups=groups)
        spread = (Reshape((-1,))(Expand(columns)(offset)) for offset in offsets)
        sums = conv(source, Reshape((-1, channels, *counts))(filters), *spread)
        return Reshape((batch, *columns, *places))(sums)

    order = (0, 1, 2 + rank, *_interleaved(range(3 + rank, 3 + 2 * rank), range(2, 2 + rank)))
    result = Transpose(order)(blocks(split, 0))
    result = Reshape((batch, groups * outputs, *map(mul, places, strides, strict=True)))(result)
    for number, axis in enumerate(window, 2):
        result = Take(number, axis.before, axis.outputs)(result)
    return result


def _interleaved(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [item for pair in zip(first, second, strict=True) for item in pair]


def _lower_tiling(site: Site, source: View, weights: View, result: Result, window: Window) -> None:
    """Each input pixel makes a block of its own: one matrix product with the taps as columns."""
    rank = len(window)

    def blocks(view: View) -> View:
        for n, axis in reversed(list(enumerate(window, 2))):
            view = view.split(n, axis.extent, axis.stride)
        pixels, taps = range(2, 2 + 2 * rank, 2), range(3, 2 + 2 * rank, 2)
        return view.transposed((0, 1, *pixels, *taps, view.rank - 1))

    weights = weights.transposed((0, *range(2, 2 + rank), 1, 2 + rank))
    lower_product(Product(source, weights, result.rearranged(blocks), 1, (), site.half), site)


def _lower_phase(
    site: Site, source: View, weights: View, result: Result, window: Window, phase: Sequence[int]
) -> None:
    """The outputs at `phase` modulo the strides only meet some taps, which they see reversed."""
    axes = []
    for n, (axis, first) in enumerate(zip(window, phase, strict=True), 2):
        count = ceil_div(axis.outputs - first, axis.stride)
        if count <= 0:
            return
        result = result.rearranged(methodcaller("sliced", n, first, count, axis.stride))
        shift = first + int(axis.before)
        taps = [t for t in range(axis.taps) if (shift - t * axis.dilation) % axis.stride == 0]
        if not taps:  # Only the bias reaches these outputs: a sum over no channels.
            source, weights = (view.sliced(view.rank - 1, 0, 0) for view in (source, weights))
            taps = [0]
        common = math.gcd(axis.stride, axis.dilation)
        weights = weights.sliced(n, taps[-1], len(taps), -axis.stride // common)
        dilation = axis.dilation // common
        before = (taps[-1] * axis.dilation - shift) // axis.stride
        after = count + (len(taps) - 1) * dilation - before - axis.extent
        axes.append(Axis(axis.extent, count, len(taps), 1, dilation, before, after))
    lower_convolution(site, source, weights, result, tuple(axes))
