"""Gives a graph a number of rows that can vary, so that `rows.prove` can try it.

Exporters write a batch of 1 into reshapes and constants, so freeing the inputs is not enough.
Such a graph is traced for one row, and each call is made again for many. That is guesswork, but
safe: with one row the calls are the model's own, and the proof must show the rest.
"""

from collections.abc import Iterable, Sequence

from attrs import evolve, frozen

from clsched.compiler.rows import Place, Unproven, follow
from clsched.compiler.trace import trace
from clsched.errors import blame
from clsched.extent import Extent, product, same, same_shape
from clsched.graph import (
    AxisMap,
    Call,
    Graph,
    Node,
    Op,
    Primitive,
    Value,
    calls_behind,
    label_calls,
)
from clsched.ops.gather import LoopGather
from clsched.ops.indexed import GatherAt
from clsched.ops.matmul import LoopBatchMatMul
from clsched.ops.views import Expand, Reshape
from clsched.tensor import Shape, TensorSpec, TensorType

_ROWS = "\0rows"


def with_free_rows(graph: Graph) -> Graph:
    """The graph with one variable, the first, for the leading axis of every input and no other."""
    if not graph.inputs:
        raise Unproven("the model has no inputs")
    for spec in graph.inputs:
        if not spec.shape:
            raise Unproven(f"input {spec.name!r} has no batch axis")
    shapes = [spec.shape or () for spec in graph.inputs]
    name = shapes[0][0]
    if isinstance(name, str) and all(s[0] == name and name not in s[1:] for s in shapes):
        return graph
    if any(shape[0] == 1 for shape in shapes):
        return widened(graph)
    return evolve(graph, inputs=_freed(graph.inputs))


def widened(graph: Graph) -> Graph:
    """Once proven, it gives each row what `graph` gives a request of that row alone."""
    reads, writes = (tuple(spec.name for spec in each) for each in (graph.inputs, graph.outputs))
    node = Node(_Widened(graph), reads, writes, graph.name)
    return Graph(_freed(graph.inputs), graph.outputs, (node,), {}, graph.name)


def _freed(specs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
    return tuple(evolve(spec, shape=(_ROWS, *(spec.shape or ())[1:])) for spec in specs)


@frozen
class _Widened(Op):
    """A graph for one row, applied to many."""

    graph: Graph

    def expand(self, *inputs: Value) -> Sequence[Value]:
        ones = [Value(TensorType(v.dtype, (1, *v.shape[1:])), runtime=True) for v in inputs]
        names = [spec.name for spec in self.graph.inputs]
        outputs = trace(self.graph, dict(zip(names, ones, strict=True)))
        wide, batch = dict(zip(ones, inputs, strict=True)), _Batch(inputs)
        for call in calls_behind(outputs.values(), lambda value: not value.runtime):
            with blame(call.label):
                results = batch.again(call, [wide.get(value, value) for value in call.inputs])
            wide.update(zip(call.outputs, results, strict=True))
        return [wide.get(outputs[spec.name], outputs[spec.name]) for spec in self.graph.outputs]


class _Batch:
    def __init__(self, inputs: Sequence[Value]) -> None:
        self._rows = inputs[0].shape[0]
        self._places = {value: Place(0) for value in inputs}

    def again(self, call: Call, inputs: Sequence[Value]) -> Sequence[Value]:
        if isinstance(call.op, Reshape) and inputs[0] in self._places:
            shape = self._reshaped(call, self._places[inputs[0]])
            return self._made(Reshape(shape), inputs, call.label)
        maps = _axis_maps(call)
        moved = (
            (place, axes[place.axis])
            for value, axes in zip(inputs, maps, strict=True)
            if (place := self._places.get(value))
        )
        place, target = next(moved, (None, None))
        operands = list(inputs)
        for number, (value, axes) in enumerate(zip(inputs, maps, strict=True)):
            if place and target is not None and value not in self._places and target in axes:
                axis = axes.index(target)
                if not (same(value.shape[axis], 1) and call.op.term(call)):  # Else it broadcasts.
                    operands[number] = self._repeated(value, evolve(place, axis=axis), call.label)
        return self._made(self._refitted(call, operands, target), operands, call.label)

    def _refitted(self, call: Call, operands: Sequence[Value], target: int | None) -> Primitive:
        """The ops whose settings repeat their operands' shapes."""
        op, shapes = call.op, [value.shape for value in operands]
        if isinstance(op, LoopBatchMatMul):
            return LoopBatchMatMul.of(*shapes)
        if isinstance(op, LoopGather) and (axis := _gathered_axis(call)) is not None:
            return LoopGather.along(axis, *shapes)
        if isinstance(op, GatherAt | Expand) and target is not None:
            return evolve(op, shape=self._with_rows(call.outputs[0].shape, target))
        return op

    def _with_rows(self, shape: Shape, axis: int) -> Shape:
        return (*shape[:axis], shape[axis] * self._rows, *shape[axis + 1 :])

    def _made(self, op: Primitive, inputs: Iterable[Value], label: str) -> Sequence[Value]:
        results = tuple(Primitive.expand(op, *inputs))
        label_calls(results, label)
        assert results[0].call is not None
        if place := follow(results[0].call, self._places, self._rows):
            self._places.update(dict.fromkeys(results, place))
        return results

    def _repeated(self, value: Value, place: Place, label: str) -> Value:
        """A value that is the same for all rows, with a copy for each."""
        lead, trail = value.shape[: place.axis], value.shape[place.axis + 1 :]
        if same(value.shape[place.axis], 1):
            return self._made(Expand((*lead, self._rows, *trail)), [value], label)[0]
        parted = Reshape((*lead, place.outer, 1, place.inner, *trail))(value)
        copies = self._repeated(parted, Place(place.axis + 1), label)
        joined = Reshape((*lead, place.outer * self._rows * place.inner, *trail))
        return self._made(joined, [copies], label)[0]

    def _reshaped(self, call: Call, place: Place) -> Shape:
        """The rows go to an axis of 1 if there is one, else lead an axis other than the last."""
        shape = call.outputs[0].shape
        before = product(call.inputs[0].shape[: place.axis]) * place.outer
        able = [
            axis
            for axis in range(len(shape))
            if _divides(product(shape[:axis]), before)
            and _divides(before, product(shape[: axis + 1]))
        ]
        if not able:
            raise Unproven(f"node {call.label!r} (Reshape) leaves no room for more rows")
        ones = [axis for axis in able if same(shape[axis], 1)]
        inner = [axis for axis in able if axis < len(shape) - 1]
        return self._with_rows(shape, ones[0] if ones else max(inner or able))


def _axis_maps(call: Call) -> Sequence[AxisMap]:
    """A loop's own have nothing to say of an axis of 1."""
    if (axis := _gathered_axis(call)) is None:
        return call.op.axis_maps(call)
    source, indices = (value.rank for value in call.inputs)
    after = range(axis + indices, source + indices - 1)
    return [(*range(axis), None, *after), tuple(range(axis, axis + indices))]


def _gathered_axis(call: Call) -> int | None:
    """If the call is ONNX's Gather."""
    if not isinstance(call.op, LoopGather) or len(call.inputs) != 2:
        return None
    source, indices = (value.shape for value in call.inputs)
    for axis in range(len(source)):
        op = LoopGather.along(axis, source, indices)
        # Comparing ops whose extents differ would leave guards, so that comes last.
        if same_shape((*op.size, *op.shape), (*call.op.size, *call.op.shape)) and op == call.op:
            return axis
    return None


def _divides(divisor: Extent, extent: Extent) -> bool:
    return not same(divisor, 0) and same(extent // divisor * divisor, extent)
