"""Index tensors become offset buffers: at compile time, in a host step, or in the kernel itself.

An offset buffer counts in steps of the axis that it indexes. Negative indices wrap once, and
any other bad index is an `InputError`.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from attrs import evolve, frozen

from clsched.codegen import Code, Coordinate
from clsched.errors import InputError, ModelError
from clsched.extent import Extent, Sizes, Sym, traced
from clsched.graph import AxisMap, Call, Primitive
from clsched.kernel import render
from clsched.ops.views import all_axes_but
from clsched.plan import FAULT_WORDS, HostCall
from clsched.site import Site
from clsched.tensor import INT32, INT64, Array, TensorType, View, inverse, row_major


def require_indices(*inputs: TensorType) -> None:
    for kind in inputs:
        if kind.dtype.kind not in "iu" or not np.can_cast(kind.dtype, INT64):
            raise ModelError(f"indices cannot be of {kind.dtype}")


def _out_of_range(index: int, limit: int, label: str = "") -> str:
    node = f"node {label!r}: " if label else ""
    return f"{node}index {index} is out of range for an axis of {limit}"


def wrapped(indices: Array, limit: int, label: str = "") -> Array:
    """The positions that indices stand for."""
    indices = indices.astype(INT64, copy=False)
    # As an unsigned number a negative index is huge, so one pass clears the usual case.
    if not indices.size or indices.view(np.uint64).max() < limit:
        return indices
    bad = (indices < -limit) | (indices >= limit)
    if bad.any():
        raise InputError(_out_of_range(indices[bad][0], limit, label))
    return np.where(indices < 0, indices + limit, indices)


def index_functions() -> str:
    """The `definitions` of a launch that uses `Positions.at`."""
    return render("indices.cl", {})


@frozen(eq=False)
class Positions:
    """An index tensor as a kernel reads it. With a `cell`, the kernel wraps and checks it."""

    view: View
    limit: Extent
    cell: View | None = None

    def at(self, code: Code, coordinates: Sequence[Coordinate], *groups: Iterable[int]) -> str:
        """An expression for one position, which is always in range."""
        index = code.read(self.view, *groups).load(*coordinates)
        if self.cell is None:
            return index
        return f"checked_index({index}, {code.number(self.limit)}, {code.write(self.cell).pointer})"


def positions(site: Site, operand: int, limit: Extent) -> Positions:
    """Prepare one of the call's inputs to index an axis of `limit`, as early as it is known."""
    value, view, label = site.call.inputs[operand], site.inputs[operand], site.label
    if limit == 0:
        raise InputError("an empty axis cannot be indexed")
    if value.call and isinstance(value.call.op, JoinIndices) and value.call.op.limit <= limit:
        return Positions(view, limit)
    if value.key:
        indices = value.array()
        table = wrapped(indices, traced(limit))
        if not isinstance(limit, Sym) or (indices.min() >= 0 and int(indices.max()) < limit):
            return Positions(site.table(table.astype(INT32)), limit)
    elif site.on_host(view):

        def prepare(sizes: Sizes, indices: Array) -> Sequence[Array]:
            return [wrapped(indices, sizes(limit), label).astype(INT32)]

        target = View.fresh(INT32, view.shape)
        site.host(HostCall(prepare, (view,), (target,), view.size))
        return Positions(target, limit)
    return Positions(view, limit, _check(site, limit, label))


def _check(site: Site, limit: Extent, label: str) -> View:
    return site.check(lambda sizes, index: _out_of_range(index, sizes(limit), label))


@frozen
class Table:
    """One of several tables that are looked up at once."""

    first: int
    rows: int
    label: str
    """The node that a bad index is blamed on."""


@frozen
class JoinIndices(Primitive):
    """One offset buffer for several lookups, so that they share a host step and an upload.

    The inputs are joined on their last axis, where position j indexes `tables[j]`.
    """

    tables: tuple[Table, ...]

    placeable = False

    @property
    def limit(self) -> int:
        return max(table.first + table.rows for table in self.tables)

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        require_indices(*inputs)
        return [TensorType(INT32, (*inputs[0].shape[:-1], len(self.tables)))]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        columns = np.moveaxis(np.concatenate(inputs, -1), -1, 0)
        pairs = zip(columns, self.tables, strict=True)
        return [np.stack([t.first + wrapped(c, t.rows, t.label) for c, t in pairs], -1)]

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        return [all_axes_but(value.rank - 1, value.rank) for value in call.inputs]

    def lower(self, site: Site) -> None:
        if all(map(site.on_host, site.inputs)):
            self._on_host(site)
        else:
            self._on_device(site)

    def _on_host(self, site: Site) -> None:
        """A request waits for this, so it is a few calls whose inner loops are long."""
        rank, joined = site.inputs[0].rank, len(site.inputs) > 1
        order = (rank - 1, *range(rank - 1)) if joined else row_major(rank)
        spread = (-1, *(1,) * (rank - 1)) if joined else (-1,)
        firsts = np.array([table.first for table in self.tables], INT32).reshape(spread)
        limits = np.array([table.rows for table in self.tables], np.uint64).reshape(spread)
        shifted, back = firsts.any(), inverse(order)

        def prepare(_: Sizes, *parts: Array) -> Sequence[Array]:
            indices = np.concatenate(parts, dtype=INT64)
            if np.count_nonzero(indices.view(np.uint64) >= limits):
                return [self.reference(indices.transpose(back))[0].transpose(order)]
            offsets = indices.astype(INT32)
            return [np.add(offsets, firsts, offsets) if shifted else offsets]

        target = View.fresh(INT32, site.outputs[0].shape, order)
        reads = tuple(view.transposed(order) for view in site.inputs)
        site.host(HostCall(prepare, reads, (target.transposed(order),), target.size))
        site.outputs = [target]

    def _on_device(self, site: Site) -> None:
        (target,) = site.outputs
        ranges, start = site.table(np.array([(t.first, t.rows) for t in self.tables], INT32)), 0
        for part in site.inputs:
            count, last = int(part.shape[-1]), part.rank - 1
            cells = [_check(site, t.rows, t.label) for t in self.tables[start : start + count]]
            code = site.code()
            launch = code.launch_items(
                "join_indices",
                part.size,
                definitions=index_functions(),
                tables=count,
                cell_words=FAULT_WORDS,
                cells=code.write(evolve(cells[0], shape=(count * FAULT_WORDS,))),
                ranges=code.read(ranges.sliced(0, start, count)),
                indices=code.read(part, range(last), (last,)),
                target=code.write(target.sliced(last, start, count), range(last), (last,)),
            )
            site.emit(launch)
            start += count
