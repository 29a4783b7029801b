"""If, Loop and Scan. Each is inlined where tracing can decide it, and else driven by the host.

The last `captures` inputs of such an op are what its subgraphs read from outside. They follow
each subgraph's own inputs.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from attrs import frozen

from clsched.errors import InputError, ModelError, ShapeError
from clsched.extent import Extent, Sym
from clsched.graph import Graph, Undecided, Value, constant
from clsched.ops.staged import Collection, Held, Runner, Runs, Staged, as_array, as_value
from clsched.ops.subgraph import UNTYPED, inline
from clsched.ops.views import picked, stacked
from clsched.tensor import INT64, Array, TensorType, normal_axis

MAX_UNROLLED = 1024
"""A loop is unrolled if that gives no more nodes than this, subgraphs' nodes included."""


@frozen(eq=False)
class If(Staged):
    then_branch: Graph
    else_branch: Graph

    def expand(self, *inputs: Value) -> Sequence[Value]:
        return inline(self._branch(_truth(inputs[0])), inputs[1:])

    def finish(self, run: Runner, *inputs: Held) -> Runs[Sequence[Held]]:
        return (yield from run(self._branch(as_array(inputs[0]).item()), inputs[1:]))

    def _branch(self, condition: bool) -> Graph:
        return self.then_branch if condition else self.else_branch


def _truth(condition: Value) -> bool:
    (answer,) = condition.extents()
    return bool(answer)


@frozen(eq=False)
class Loop(Staged):
    """Inputs: an optional trip count, an optional condition, and the first state.

    The body takes the iteration's number, the condition and the state. It gives the next
    condition and state, and then tensors that are stacked over the iterations. With a trip count
    and no first condition, the body's condition is ignored.
    """

    body: Graph
    captures: int = 0

    def expand(self, *inputs: Any) -> Sequence[Value]:
        limit, condition, state, captured = self._parts(inputs)
        if limit is None:
            raise Undecided
        (count,) = limit.extents()
        _check_unrolling(self.body, count)
        going, rows = condition or constant(True), []
        for number in range(count):
            if condition and not _truth(going):
                break
            going, *results = inline(self.body, [constant(number, INT64), going, *state, *captured])
            state, row = results[: len(state)], results[len(state) :]
            rows.append(row)
        if not rows:
            raise Undecided
        return [*state, *(stacked(column, 0) for column in zip(*rows, strict=True))]

    def finish(self, run: Runner, *inputs: Held) -> Runs[Sequence[Held]]:
        limit, condition, state, captured = self._parts(inputs)
        going = np.array(True) if condition is None else as_array(condition)
        state, rows = list(map(as_array, state)), []
        for number in itertools.count() if limit is None else range(as_array(limit).item()):
            if (condition is not None or limit is None) and not going.item():
                break
            results = yield from run(self.body, [np.array(number, INT64), going, *state, *captured])
            going, *results = map(as_array, results)
            state, row = results[: len(state)], results[len(state) :]
            rows.append(row)
        if not rows:
            first = [np.array(0, INT64), going, *state, *captured]
            kinds = _output_types(self.body, list(map(as_value, first)), 1 + len(state))
            return [*state, *(_no_rows(kind, 0) for kind in kinds)]
        return [*state, *(_stack(column, 0) for column in zip(*rows, strict=True))]

    def _parts(self, inputs: Sequence[Any]) -> tuple[Any, Any, Sequence[Any], Sequence[Any]]:
        own = len(inputs) - self.captures
        limit, condition = (*inputs[:own], None, None)[:2]
        return limit, condition, inputs[2:own], inputs[own:]


@frozen(eq=False)
class Scan(Staged):
    """Inputs: the first state, and tensors to walk along. Each walk is (axis, backwards)."""

    body: Graph
    input_walks: tuple[tuple[int, bool], ...]
    output_walks: tuple[tuple[int, bool], ...]
    captures: int = 0

    def expand(self, *inputs: Value) -> Sequence[Value]:
        state, walked, captured, length = self._parts(inputs)
        _check_unrolling(self.body, length)
        rows = []
        for step in range(length):
            items = (
                picked(x, axis, length - 1 - step if back else step) for x, axis, back in walked
            )
            results = inline(self.body, [*state, *items, *captured])
            state, row = results[: len(state)], results[len(state) :]
            rows.append(row)
        return [*state, *(stacked(*column) for column in self._columns(rows))]

    def finish(self, run: Runner, *inputs: Held) -> Runs[Sequence[Held]]:
        state, walked, captured, length = self._parts(inputs)
        state, rows = list(map(as_array, state)), []
        leading = [np.moveaxis(as_array(x), n, 0)[:: -1 if back else 1] for x, n, back in walked]
        for step in range(length):
            results = yield from run(
                self.body, [*state, *(x[step, ...] for x in leading), *captured]
            )
            results = list(map(as_array, results))
            state, row = results[: len(state)], results[len(state) :]
            rows.append(row)
        if not rows:
            first = [*state, *(np.empty(x.shape[1:], x.dtype) for x in leading), *captured]
            kinds = _output_types(self.body, list(map(as_value, first)), len(state))
            axes = (axis for axis, _ in self.output_walks)
            return [*state, *map(_no_rows, kinds, axes, strict=False)]
        return [*state, *(_stack(*column) for column in self._columns(rows))]

    def _parts(
        self, inputs: Sequence[Any]
    ) -> tuple[Sequence[Any], list[tuple[Any, int, bool]], Sequence[Any], Extent]:
        own = len(inputs) - self.captures
        states = own - len(self.input_walks)
        walked = [
            (x, normal_axis(axis, len(x.shape)), back)
            for x, (axis, back) in zip(inputs[states:own], self.input_walks, strict=True)
        ]
        lengths = [x.shape[axis] for x, axis, _ in walked]
        if any(length != lengths[0] for length in lengths):
            raise ShapeError(f"the scanned inputs have the lengths {lengths}")
        return inputs[:states], walked, inputs[own:], lengths[0]

    def _columns(self, rows: Sequence[Sequence[Any]]) -> list[tuple[Sequence[Any], int]]:
        columns = zip(zip(*rows, strict=True), self.output_walks, strict=True)
        return [(column[::-1] if back else column, axis) for column, (axis, back) in columns]


def _check_unrolling(body: Graph, count: Extent) -> None:
    """A count that varies would need a plan for each value. Nested loops would multiply."""
    nested = any(map(_loops, (node.op for node in body.nodes)))
    if isinstance(count, Sym) or nested or not 0 < count * (_size(body) + 1) <= MAX_UNROLLED:
        raise Undecided


def _branches(op: object) -> tuple[Graph, ...]:
    return (op.then_branch, op.else_branch) if isinstance(op, If) else ()


def _loops(op: object) -> bool:
    inner = (node.op for graph in _branches(op) for node in graph.nodes)
    return isinstance(op, Loop | Scan | SequenceMap) or any(map(_loops, inner))


def _size(graph: Graph) -> int:
    return sum(1 + sum(map(_size, _branches(node.op))) for node in graph.nodes)


def _stack(rows: Sequence[Array], axis: int) -> Array:
    if len(shapes := {row.shape for row in rows}) > 1:
        raise InputError(f"its iterations give the shapes {sorted(shapes)}, which do not stack")
    return np.stack(rows, axis)


def _output_types(body: Graph, inputs: Sequence[Value], first: int) -> list[TensorType]:
    """For a loop that never ran, from output `first` on. As declared, if tracing cannot tell."""
    declared = body.outputs[first:]
    try:
        return [value.type for value in inline(body, inputs)[first:]] if declared else []
    except Undecided, ShapeError:
        if any(spec.dtype == UNTYPED for spec in declared):
            raise ModelError("it ran no iteration, and its body declares no output types") from None
        shapes = ([n if isinstance(n, int) else 0 for n in spec.shape or ()] for spec in declared)
        return [TensorType(spec.dtype, dims) for spec, dims in zip(declared, shapes, strict=True)]


def _no_rows(kind: TensorType, axis: int) -> Array:
    shape = list(map(int, kind.shape))
    shape.insert(normal_axis(axis, kind.rank + 1), 0)
    return np.empty(shape, kind.dtype)


@frozen(eq=False)
class SequenceMap(Staged):
    """Runs the body on each item of its sequences, with the other inputs as they are."""

    body: Graph
    captures: int = 0

    def expand(self, *inputs: Value) -> Sequence[Value]:
        calls = self._calls([x.items if isinstance(x, Collection) else x for x in inputs], inputs)
        _check_unrolling(self.body, len(calls))
        rows = [inline(self.body, arguments) for arguments in calls]
        return [Collection.of(column) for column in zip(*rows, strict=True)]

    def finish(self, run: Runner, *inputs: Held) -> Runs[Sequence[Held]]:
        rows = []
        for arguments in self._calls(inputs, inputs):
            rows.append((yield from run(self.body, arguments)))
        return [tuple(as_array(row[n]) for row in rows) for n in range(len(self.body.outputs))]

    def _calls(self, opened: Sequence[Any], inputs: Sequence[Any]) -> list[list[Any]]:
        own = len(inputs) - self.captures
        count = len(opened[0])
        columns = [x if isinstance(x, tuple) else (x,) * count for x in opened[:own]]
        return [[*row, *inputs[own:]] for row in zip(*columns, strict=True)]
