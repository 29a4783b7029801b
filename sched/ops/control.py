"""If, Loop and Scan. Each is inlined where tracing can decide it, and else driven by the host.

The last `captures` inputs of such an op are what its subgraphs read from outside. They follow
each subgraph's own inputs.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from attrs import evolve, frozen

from clsched.errors import ModelError, ShapeError
from clsched.extent import Extent
from clsched.graph import Graph, Undecided, Value, constant
from clsched.ops.foresight import Foresight
from clsched.ops.staged import Collection, Held, Runner, Runs, Staged, as_array, as_value
from clsched.ops.stepping import BURSTS, Stepper, can_unroll, joined
from clsched.ops.subgraph import UNTYPED, inline
from clsched.ops.views import picked, stacked
from clsched.tensor import INT64, Array, TensorType, normal_axis


@frozen(eq=False)
class If(Staged):
    then_branch: Graph
    else_branch: Graph

    def expand(self, *inputs: Value) -> Sequence[Value]:
        return inline(self._branch(_truth(inputs[0])), inputs[1:])

    def finish(self, run: Runner, *inputs: Held) -> Runs[Sequence[Held]]:
        return (yield from run(self._branch(as_array(inputs[0]).item()), inputs[1:]))

    @property
    def branches(self) -> Sequence[Graph]:
        return self.then_branch, self.else_branch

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

    repeats = True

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
        first = [np.array(0, INT64), going, *state, *captured]
        if len(first) != len(self.body.inputs) or len(state) >= len(self.body.outputs):
            raise ModelError(f"its body does not suit a state of {len(state)} values")
        heeds = condition is not None or limit is None
        later = self._foresight.conditions(first) if heeds else itertools.repeat(True)
        numbers: Iterable[int] = (
            itertools.count() if limit is None else range(as_array(limit).item())
        )
        if later:
            certain = itertools.takewhile(bool, itertools.chain([going.item()], later))
            numbers = (number for number, _ in zip(numbers, certain, strict=False))
        state, rows = [going, *state], []
        for block in itertools.batched(numbers, BURSTS[0] if later else 1, strict=False):
            if heeds and not as_array(state[0]).item():
                break
            walked = [np.array(block, INT64)]
            state, more = yield from self._stepper.advance(run, len(block), state, walked, captured)
            rows += more
        if not rows:
            kinds = _output_types(self.body, list(map(as_value, first)), len(state))
            return [*state[1:], *(_no_rows(kind, 0) for kind in kinds)]
        return [*state[1:], *joined(rows)]

    @functools.cached_property
    def _stepper(self) -> Stepper:
        """The condition is a part of the state, and the iterations' numbers are walked."""
        number, *rest = self.body.inputs
        states = len(rest) - self.captures
        inputs = (*rest[:states], evolve(number, shape=()), *rest[states:])
        return Stepper(evolve(self.body, inputs=inputs), states, 1)

    @functools.cached_property
    def _foresight(self) -> Foresight:
        return Foresight.of(self.body, self._stepper.states - 1)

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

    repeats = True

    def expand(self, *inputs: Value) -> Sequence[Value]:
        state, walked, captured, length = self._parts(inputs)
        _check_unrolling(self.body, length)
        steps = (
            [picked(x, axis, length - 1 - step if back else step) for x, axis, back in walked]
            for step in range(length)
        )
        state, columns = self._stepper.unrolled(state, steps, captured)
        return [*state, *(stacked(*column) for column in self._turned(columns))]

    def finish(self, run: Runner, *inputs: Held) -> Runs[Sequence[Held]]:
        state, walked, captured, length = self._parts(inputs)
        leading = [np.moveaxis(as_array(x), n, 0)[:: -1 if back else 1] for x, n, back in walked]
        state, rows = yield from self._stepper.advance(run, int(length), state, leading, captured)
        if not rows:
            first = [*state, *(np.empty(x.shape[1:], x.dtype) for x in leading), *captured]
            kinds = _output_types(self.body, list(map(as_value, first)), len(state))
            axes = (axis for axis, _ in self.output_walks)
            return [*state, *map(_no_rows, kinds, axes, strict=False)]
        return [*state, *(np.moveaxis(x, 0, axis) for x, axis in self._turned(joined(rows)))]

    @functools.cached_property
    def _stepper(self) -> Stepper:
        walked = len(self.input_walks)
        return Stepper(self.body, len(self.body.inputs) - self.captures - walked, walked)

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

    def _turned(self, columns: Sequence[Any]) -> list[tuple[Any, int]]:
        walks = zip(columns, self.output_walks, strict=True)
        return [(column[::-1] if back else column, axis) for column, (axis, back) in walks]


def _check_unrolling(body: Graph, count: Extent) -> None:
    if not can_unroll(body, count):
        raise Undecided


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

    repeats = True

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
