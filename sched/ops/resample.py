"""What Pad, Resize and the samplers share: outputs that are read from positions in the input."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from attrs import evolve, frozen

from clsched.codegen import Code
from clsched.ctype import computed_dtype, literal, value_type
from clsched.extent import Extent, ceil_div, multiple_of, product, same, typical
from clsched.graph import Call, Primitive
from clsched.kernel import Launch
from clsched.site import Site
from clsched.tensor import Array, Order, View

type Edges = Literal["constant", "exclude", "edge", "reflect", "symmetric", "wrap"]
"""What lies beyond the input: NumPy's modes of padding, or "exclude" for taps that do not count."""


@frozen
class Filter:
    kind: Literal["nearest", "linear", "cubic"]
    edges: Edges
    cubic_a: float = -0.75

    @property
    def reach(self) -> int:
        return ("nearest", "linear", "cubic").index(self.kind)

    def weight(self, distance: Array) -> Array:
        if self.kind == "linear":
            return np.asarray(np.maximum(1 - distance, 0))
        a, d = self.cubic_a, np.minimum(distance, 2)
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2
        return np.asarray(np.where(d < 1, near, far))


@frozen
class Taps:
    """An axis along which the cells within `reach` of a position are read.

    A filter that is stretched against aliasing sees distances times the fraction `shrink`.
    """

    axis: int
    reach: Extent
    shrink: tuple[Extent, Extent] | None = None

    @property
    def stretched(self) -> bool:
        return self.shrink is not None


class Resampling(Primitive):
    """Its first input and its output have the same axes, some of which move."""

    __slots__ = ()
    takes_epilogue = True

    def order(self, call: Call, inputs: Sequence[Order]) -> Order:
        return inputs[0]


@frozen
class Walk:
    """Each item finds its position once, and reads `chunk` channels there, `width` at a time.

    The channels are the innermost axis that does not move, or an extra axis if all of them do.
    """

    rank: int
    moving: tuple[int, ...]
    channel: int
    channels: Extent
    chunk: int
    width: int

    @staticmethod
    def of(site: Site, moving: Sequence[int], placing: Sequence[int] = ()) -> Walk:
        """The axes `placing` do not move, but the position depends on them."""
        source, target = site.inputs[0], site.result.view
        free = (axis for axis in target.order if axis not in (*moving, *placing))
        still = [axis for axis in free if not same(target.shape[axis], 1)]
        if not still:
            return Walk(target.rank, tuple(moving), target.rank, 1, 1, 1)
        channel, width, chunk = still[-1], 1, 8
        if all(same(view.strides[channel], 1) for view in (source, target)):
            width = site.device.vector_width
            while not multiple_of(target.shape[channel], width):
                width //= 2
            chunk = 256 if site.device.is_cpu else width
        return Walk(target.rank, tuple(moving), channel, target.shape[channel], chunk, width)

    @property
    def _axes(self) -> list[int]:
        return sorted(range(self.rank), key=lambda axis: axis == self.channel)

    def coordinates(self, moving_prefix: str = "o") -> list[str]:
        return [f"{moving_prefix if axis in self.moving else 'o'}{axis}" for axis in self._axes]

    def launch(self, site: Site, code: Code, template: str, taps: int, **context: Any) -> Launch:
        """Launch kernels/resample/`template`.cl, which reads about `taps` cells for an output."""
        source, target = site.inputs[0], site.result.view
        extents = {axis: target.shape[axis] for axis in target.order}
        extents[self.channel] = ceil_div(self.channels, self.chunk)
        groups = [(axis,) for axis in self._axes]
        return code.launch_items(
            f"resample/{template}",
            product(extents.values()),
            taps * min(self.chunk, typical(self.channels)),
            walk=self,
            grid=list(zip(extents, code.unravel("item", list(extents.values())), strict=True)),
            source=code.read(source, *groups),
            out=code.result(site.result, *groups),
            vector=value_type(source.dtype, self.width),
            **context,
        )


def lower_taps(
    site: Site,
    code: Code,
    template: str,
    filter: Filter,
    axes: Sequence[Taps],
    fill: View | None = None,
    placing: Sequence[int] = (),
    **context: Any,
) -> None:
    """Emit a template that extends taps.cl. `fill` is a scalar, zero by default."""
    launch = Walk.of(site, [taps.axis for taps in axes], placing).launch(
        site,
        code,
        template,
        typical(product(2 * taps.reach if filter.reach else 1 for taps in axes)),
        filter=filter,
        axes=axes,
        fill=code.read(evolve(fill, shape=(), strides=())).load() if fill else "0",
        normalised=_normalised(filter, axes),
        cubic=literal(np.array(filter.cubic_a, np.float32)),
        **context,
    )
    site.emit(launch)


def _normalised(filter: Filter, axes: Sequence[Taps]) -> bool:
    return filter.edges == "exclude" or any(taps.stretched for taps in axes)


def along(axis: int, rank: int, numbers: Array) -> Array:
    """For references: a vector that broadcasts along one axis."""
    return numbers.reshape([-1 if other == axis else 1 for other in range(rank)])


def sampled(
    source: Array,
    filter: Filter,
    axes: Sequence[Taps],
    positions: Mapping[int, Array],
    fill: Array | float = 0,
) -> Array:
    """The reference of taps.cl. Positions broadcast to the output; "nearest" needs whole ones."""
    still = [along(axis, source.ndim, np.arange(n)) for axis, n in enumerate(source.shape)]

    def read(cells: Mapping[int, Array]) -> tuple[Array, Array]:
        inside, index = np.array(True), list(still)
        for axis, cell in cells.items():
            index[axis] = _folded(cell.astype(np.int64), source.shape[axis], filter.edges)
            if filter.edges in ("constant", "exclude"):
                inside = inside & (index[axis] == cell)
        return source[tuple(index)], inside

    if filter.kind == "nearest":
        values, inside = read(positions)
        return np.where(inside, values, np.asarray(fill, source.dtype))
    source = source.astype(computed_dtype(source.dtype))
    result, total = np.zeros(()), np.zeros(())
    for steps in itertools.product(*(range(1 - int(t.reach), int(t.reach) + 1) for t in axes)):
        cells = {t.axis: np.floor(positions[t.axis]) + n for t, n in zip(axes, steps, strict=True)}
        values, inside = read(cells)
        weight = inside.astype(np.float64)
        for taps in axes:
            shrink = int(taps.shrink[0]) / int(taps.shrink[1]) if taps.shrink else 1
            weight = weight * filter.weight(abs(cells[taps.axis] - positions[taps.axis]) * shrink)
        result, total = result + np.where(inside, weight * values, 0), total + weight
    return result / np.where(total == 0, 1, total) if _normalised(filter, axes) else result


def _folded(cells: Array, extent: int, edges: Edges) -> Array:
    if edges == "wrap":
        return cells % extent
    if edges not in ("reflect", "symmetric"):
        return np.clip(cells, 0, extent - 1)
    repeats = int(edges == "symmetric")
    period = max(2 * (extent - 1 + repeats), 1)
    return np.asarray(np.minimum(cells % period, period - repeats - cells % period))
