"""The distinct elements or slices of a tensor, found by sorting."""

from collections.abc import Sequence

import numpy as np
from attrs import frozen

from clsched.ctype import is_float
from clsched.extent import product
from clsched.graph import Value, constant
from clsched.ops.counting import Count
from clsched.ops.cumulative import Cumulative
from clsched.ops.elementwise import Cast, apply
from clsched.ops.gather import Gather
from clsched.ops.indexed import ScatterAt
from clsched.ops.selection import Compact, Trimmed
from clsched.ops.top_k import TopK
from clsched.ops.views import Concat, Expand, Reshape, Take, Transpose, picked
from clsched.tensor import INT64, normal_axis


@frozen
class Unique(Trimmed):
    """Outputs: the distinct slices, where each first occurs, which each slice is, and counts."""

    axis: int | None = None
    sorted: bool = True

    def prepare(self, *inputs: Value) -> Sequence[Value]:
        source = Reshape((inputs[0].size,))(inputs[0]) if self.axis is None else inputs[0]
        axis = normal_axis(self.axis or 0, source.rank)
        length = source.shape[axis]
        if length == 0:
            return [source, *[constant(np.empty(0, INT64))] * 3, constant(0, INT64)]
        order, starts, ranks = (picked(x, 0, 0) for x in _sort(_one_key(source, axis)))
        edges, count = Compact().expand(Concat(0)(starts, constant([True])))
        count, begins = apply("sub", count, 1), Take(0, 0, length)(edges)
        sizes = apply("sub", Take(0, 1, length)(edges), begins)
        firsts = Gather()(order, apply("min", begins, length - 1))
        if not self.sorted:
            real = apply("less", Count(length)(), count)
            _, by_first = _ascending(apply("where", real, firsts, length))
            firsts, sizes = Gather()(firsts, by_first), Gather()(sizes, by_first)
            ranks = Gather()(_ascending(by_first)[1], ranks)
        return [Gather(axis)(source, firsts), firsts, ranks, sizes, count]

    def trimmed_axes(self, rank: int) -> Sequence[int | None]:
        return [normal_axis(self.axis or 0, rank), 0, None, 0]


def _ascending(keys: Value) -> Sequence[Value]:
    return TopK(keys.shape[-1], largest=False).expand(keys)


def _one_key(source: Value, axis: int) -> Value:
    """A (1, n) tensor that sorts as the n slices do. Each round joins pairs of columns."""
    others = [n for n in range(source.rank) if n != axis]
    length, width = source.shape[axis], product(source.shape[n] for n in others)
    if width == 0:
        return Expand((1, length))(constant(0, INT64))
    keys = Reshape((width, length))(Transpose((*others, axis))(source))
    while keys.shape[0] > 1:
        ranks, pairs = _sort(keys)[2], (keys.shape[0] + 1) // 2
        ranks = Concat(0)(ranks, Take(0, 0, 1)(ranks))  # A repeated column decides nothing.
        major, minor = (Take(0, first, pairs, 2)(ranks) for first in (0, 1))
        keys = apply("add", apply("mul", major, length), minor)
    return keys


def _sort(keys: Value) -> tuple[Value, Value, Value]:
    """For each row: its order, where new values start in that, and each key's dense rank."""
    rows, length = keys.shape
    values, order = _ascending(keys)
    earlier, later = (Take(1, first, length - 1)(values) for first in (0, 1))
    equal = apply("equal", earlier, later)
    if is_float(keys.dtype):
        equal = apply("or", equal, apply("is_nan", earlier))  # NaNs sort last, and count as one.
    starts = Concat(1)(Expand((rows, 1))(constant(True)), apply("not", equal))
    groups = apply("sub", Cumulative("sum", 1)(Cast(INT64)(starts)), 1)
    return order, starts, ScatterAt((0, None))(groups, groups, order)
