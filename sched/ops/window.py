"""How a window slides over spatial axes, for convolutions and pools."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
from attrs import frozen

from clsched.bands import Bands, Lines
from clsched.errors import ModelError, ShapeError
from clsched.extent import Extent, ceil_div, larger, same, smaller
from clsched.tensor import Array, Shape

type Padding = int | Sequence[int] | Literal["SAME", "SAME_UPPER", "SAME_LOWER", "VALID"]
"""One number for all sides, one for each axis, or all the leading and then all the trailing."""
type PerAxis = int | Sequence[int]


@frozen
class Axis:
    """Output position o reads the inputs o * stride - before + tap * dilation."""

    extent: Extent
    outputs: Extent
    taps: int
    stride: int = 1
    dilation: int = 1
    before: Extent = 0
    after: Extent = 0

    def positions(self, count: Extent, tap: int) -> Array:
        """For references: where a tap lies for each of `count` steps of the window."""
        return np.arange(int(count)) * self.stride + tap * self.dilation - int(self.before)

    def reach(self, count: Extent) -> Extent:
        """How many positions `count` neighbouring windows span."""
        return (count - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def bands(self, source: Lines | None, target: Lines | None, units: Extent) -> Bands:
        """For a kernel that moves down this axis, with so many pieces of work at each position."""
        reading = (self.stride, self.before, self.reach(1))
        return Bands(source, target, self.outputs, units, 1, *reading)

    @property
    def padded(self) -> bool:
        """Whether a window may reach outside the input."""
        return not (same(self.before, 0) and same(self.after, 0))


type Window = tuple[Axis, ...]


def frozen_setting(setting: Padding | None) -> Any:
    """An attrs converter that makes lists hashable."""
    return setting if setting is None or isinstance(setting, int | str) else tuple(setting)


def per_axis(setting: PerAxis, rank: int, name: str, least: int = 1) -> tuple[int, ...]:
    values = (setting,) * rank if isinstance(setting, int) else tuple(setting)
    if len(values) != rank or any(value < least for value in values):
        raise ModelError(f"{name} must be {rank} numbers of at least {least}, not {setting}")
    return values


def explicit_pads(pads: Padding, rank: int) -> list[tuple[int, int]]:
    if isinstance(pads, str):
        if pads != "VALID":
            raise ModelError(f"unknown padding {pads!r}")
        pads = 0
    if not isinstance(pads, int) and len(pads) == rank:
        pads = (*pads, *pads)
    sides = per_axis(pads, 2 * rank, "pads", least=0)
    return list(zip(sides[:rank], sides[rank:], strict=True))


def is_same_padding(pads: Padding) -> bool:
    return pads in ("SAME", "SAME_UPPER", "SAME_LOWER")


def split_padding(total: Extent, pads: Padding) -> tuple[Extent, Extent]:
    """The odd cell goes at the end, unless the padding is SAME_LOWER."""
    less, more = total // 2, total - total // 2
    return (more, less) if pads == "SAME_LOWER" else (less, more)


def slide(
    extents: Shape,
    kernel: Sequence[int],
    strides: PerAxis,
    dilations: PerAxis,
    pads: Padding,
    ceil_mode: bool = False,
) -> Window:
    rank = len(extents)
    settings = zip(
        extents,
        per_axis(kernel, rank, "the kernel's shape"),
        per_axis(strides, rank, "strides"),
        per_axis(dilations, rank, "dilations"),
        explicit_pads(0 if is_same_padding(pads) else pads, rank),
        strict=True,
    )
    axes = []
    for extent, taps, stride, dilation, sides in settings:
        reach = dilation * (taps - 1) + 1
        before: Extent
        after: Extent
        before, after = sides
        if is_same_padding(pads):
            outputs = ceil_div(extent, stride)
            before, after = split_padding(larger((outputs - 1) * stride + reach - extent, 0), pads)
        else:
            room = extent + before + after - reach
            outputs = (ceil_div(room, stride) if ceil_mode else room // stride) + 1
            if ceil_mode:  # Drop a last window that would start past the input.
                outputs = smaller(outputs, ceil_div(extent + before, stride))
            if outputs < 1:
                raise ShapeError(f"a window of {tuple(kernel)} does not fit in {extents}")
        axes.append(Axis(extent, outputs, taps, stride, dilation, before, after))
    return tuple(axes)


def tap_count(window: Window) -> int:
    return math.prod(axis.taps for axis in window)


def gathered(source: Array, window: Window, fill: float) -> Iterator[tuple[tuple[int, ...], Array]]:
    """For references: each tap, with what it reads of the trailing axes for every output."""
    lead = source.ndim - len(window)
    edges = [(0, 0)] * lead + [(0, 1)] * len(window)
    bordered = np.pad(source, edges, constant_values=fill)
    for tap in itertools.product(*(range(axis.taps) for axis in window)):
        cells = bordered
        for number, (axis, index) in enumerate(zip(window, tap, strict=True), lead):
            at = axis.positions(axis.outputs, index)
            cells = cells.take(np.where((at >= 0) & (at < int(axis.extent)), at, -1), number)
        yield tap, cells
