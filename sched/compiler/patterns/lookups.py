"""Lookups in constant tables that can share one host step, one upload and one launch."""

from collections.abc import Mapping, Sequence

from attrs import frozen

from clsched.compiler.matching import operands
from clsched.extent import product, same, same_shape
from clsched.graph import Call, Value, ViewOp
from clsched.ops.gather import Gather, LoopGather
from clsched.ops.indices import JoinIndices, Table
from clsched.ops.lookups import SumOfLookups
from clsched.ops.views import Concat, Reshape, Take

_MAX_TABLE = 1 << 26
"""Elements in a joined table, which must fit in one buffer."""
_MAX_SUMMED = 8


@frozen(eq=False)
class _Lookup:
    table: Value
    indices: Value
    label: str

    def resembles(self, other: _Lookup) -> bool:
        return self.table.shape[1:] == other.table.shape[1:] and same_shape(
            self.indices.shape, other.indices.shape
        )

    @property
    def column(self) -> Value:
        """The indices, as `JoinIndices` takes them."""
        return Reshape((*self.indices.shape, 1))(self.indices)


def _lookup(value: Value, uses: Mapping[Value, int]) -> _Lookup | None:
    call = value.call
    if (
        call is None
        or uses[value] > 1
        or not isinstance(call.op, LoopGather)
        or len(call.inputs) != 2
    ):
        return None
    table, indices = call.inputs
    if not table.key or not table.rank or table.size == 0 or not indices.runtime:
        return None
    rows = same(call.op.size[0], 1) and call.op == LoopGather.along(0, table.shape, indices.shape)
    return _Lookup(table, indices, call.label) if rows else None


def joined_lookups(call: Call, uses: Mapping[Value, int]) -> Value | None:
    """Neighbours in a Concat become one lookup in their tables, laid end to end."""
    if not isinstance(call.op, Concat):
        return None
    axis = call.op.axis
    runs: list[tuple[list[Value], list[_Lookup]]] = []
    room = 0
    for value in call.inputs:
        reshaped = value.call and isinstance(value.call.op, Reshape) and uses[value] == 1
        lookup = _lookup(value.call.inputs[0] if value.call and reshaped else value, uses)
        if lookup is None or not same(product(value.shape[:axis]), lookup.indices.size):
            runs.append(([value], []))
            continue
        size = int(lookup.table.size)
        if not (runs and runs[-1][1] and lookup.resembles(runs[-1][1][0]) and size <= room):
            runs.append(([], []))
            room = _MAX_TABLE
        runs[-1][0].append(value)
        runs[-1][1].append(lookup)
        room -= size
    if len(runs) == len(call.inputs):
        return None

    def part(values: Sequence[Value], lookups: Sequence[_Lookup]) -> Value:
        if len(values) == 1:
            return values[0]
        shape = list(values[0].shape)
        shape[axis] *= len(values)
        return Reshape(shape)(_joined(lookups))

    return call.op(*(part(*run) for run in runs))


def _joined(lookups: Sequence[_Lookup]) -> Value:
    distinct = {lookup.table.key: lookup.table for lookup in lookups}
    firsts, rows = {}, 0
    for key, table in distinct.items():
        firsts[key] = rows
        rows += int(table.shape[0])
    tables = (Table(firsts[x.table.key], int(x.table.shape[0]), x.label) for x in lookups)
    indices = JoinIndices(tuple(tables))(*_widest([lookup.column for lookup in lookups]))
    return Gather()(Concat(0)(*distinct.values()), indices)


def _widest(columns: Sequence[Value]) -> list[Value]:
    """The columns, with neighbours that were cut from one tensor as one view of it."""
    parts: list[tuple[Value, int, int]] = []
    for column in columns:
        source, start = column, 0
        take = column.call.op if column.call else None
        cut = isinstance(take, Take) and take.axis == column.rank - 1
        if column.call and cut and isinstance(take, Take) and isinstance(take.start, int):
            source, start = column.call.inputs[0], take.start
        if parts and parts[-1][0] is source and parts[-1][2] == start:
            parts[-1] = (source, parts[-1][1], start + 1)
        else:
            parts.append((source, start, start + 1))
    return [Take(source.rank - 1, start, end - start)(source) for source, start, end in parts]


def summed_lookups(call: Call, uses: Mapping[Value, int]) -> Value | None:
    """A sum of embeddings whose indices are inputs."""
    pair = operands(call.outputs[0], "add")
    last = _lookup(pair[1], uses) if pair else None
    if last is None or not _is_input(last.indices) or last.table.rank != 2:
        return None
    if not same_shape(pair[0].shape, pair[1].shape) or last.table.dtype.kind != "f":
        return None
    first, earlier = _lookup(pair[0], uses), pair[0].call
    if first and first.resembles(last) and _is_input(first.indices):
        sources, columns, tables = [first.table], [first.column], [_table(first)]
    elif earlier and isinstance(earlier.op, SumOfLookups) and uses[pair[0]] == 1:
        joined, *sources = earlier.inputs
        assert joined.call and isinstance(joined.call.op, JoinIndices)
        columns, tables = list(joined.call.inputs), list(joined.call.op.tables)
    else:
        return None
    if len(sources) >= _MAX_SUMMED:
        return None
    indices = JoinIndices((*tables, _table(last)))(*columns, last.column)
    return SumOfLookups()(indices, *sources, last.table)


def _table(lookup: _Lookup) -> Table:
    return Table(0, int(lookup.table.shape[0]), lookup.label)


def _is_input(value: Value) -> bool:
    while value.call and isinstance(value.call.op, ViewOp):
        value = value.call.inputs[0]
    return value.call is None
