"""Iterations of a Loop or a Scan: unrolled, or run by the host in bursts.

A round trip to the device takes longer than most bodies do, so a burst is several iterations.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from attrs import evolve, field, frozen

from clsched.errors import InputError
from clsched.extent import Extent, Sym
from clsched.graph import Graph, Node, Value
from clsched.ops.elementwise import apply
from clsched.ops.sequences import Identity
from clsched.ops.staged import Held, Runner, Runs, Staged, as_array
from clsched.ops.subgraph import UNTYPED, inline
from clsched.ops.views import picked, stacked
from clsched.tensor import Array, TensorSpec

MAX_UNROLLED = 1024
"""A loop is unrolled if that gives no more nodes than this, subgraphs' nodes included."""
BURSTS = (16, 4, 1)
"""Each length is a plan."""
_LARGE_BYTES = 4 << 20
"""With such a state a round trip hardly counts, and a burst would take much memory."""

type Rows = Sequence[Array]
"""Of each stacked output, what some iterations gave, along a new first axis."""


def can_unroll(body: Graph, count: Extent) -> bool:
    """A count that varies would need a plan for each value."""
    return not isinstance(count, Sym) and 0 < count * (unrolled_size(body) + 1) <= MAX_UNROLLED


def unrolled_size(graph: Graph) -> int:
    """Nested loops would multiply, so one counts as too large."""
    staged = (node.op for node in graph.nodes if isinstance(node.op, Staged))
    return len(graph.nodes) + sum(
        MAX_UNROLLED if op.repeats else sum(map(unrolled_size, op.branches)) for op in staged
    )


@frozen(eq=False)
class Stepper:
    """The body takes the state, an item of each walked tensor, and captures.

    It gives the next state, and then tensors that are stacked over the iterations.
    """

    body: Graph
    states: int
    walked: int
    _bursts: dict[int, Graph] = field(factory=dict, init=False)

    @functools.cached_property
    def _fixed(self) -> list[bool]:
        """Which of the state the body only passes on. TensorFlow's loops hold their weights so."""
        origins: dict[str, str] = {}
        for node in self.body.nodes:
            if isinstance(node.op, Identity) and node.inputs:
                origins[node.outputs[0]] = origins.get(node.inputs[0], node.inputs[0])
        pairs = zip(self.body.inputs[: self.states], self.body.outputs, strict=False)
        return [origins.get(output.name, output.name) == given.name for given, output in pairs]

    def advance(
        self, run: Runner, count: int, state: Sequence[Held], walked: Rows, captured: Sequence[Held]
    ) -> Runs[tuple[list[Held], list[Rows]]]:
        """The state after `count` iterations, and their rows."""
        # A constant that changes would be folded, and make a new plan for each iteration.
        state = [x if fixed else as_array(x) for x, fixed in zip(state, self._fixed, strict=True)]
        done, rows = 0, list[Rows]()
        while done < count:
            length = next(n for n in self._lengths(state, walked) if n <= count - done)
            if length == 1:
                items = [x[done, ...] for x in walked]
                results = yield from run(self.body, [*state, *items, *captured])
                rows.append([np.asarray(as_array(x))[None] for x in results[self.states :]])
            else:
                items = [x[done : done + length] for x in walked]
                results = yield from run(self._burst(length), [*state, *items, *captured])
                rows.append(list(map(as_array, results[self.states :])))
            changes = zip(state, results, self._fixed, strict=False)
            state = [old if fixed else as_array(new) for old, new, fixed in changes]
            done += length
        return state, rows

    def _lengths(self, state: Sequence[Held], walked: Rows) -> Iterator[int]:
        arrays = [*(x for x in state if isinstance(x, np.ndarray)), *(x[:1] for x in walked)]
        if sum(array.nbytes for array in arrays) < _LARGE_BYTES:
            yield from (length for length in BURSTS if length <= self._longest)
        yield 1

    @functools.cached_property
    def _longest(self) -> int:
        return next((length for length in BURSTS if can_unroll(self.body, length)), 1)

    def _burst(self, count: int) -> Graph:
        """Like the body, but what is walked and stacked has an axis more."""
        if count not in self._bursts:
            inputs = [evolve(spec, name=f"input {n}") for n, spec in enumerate(self.body.inputs)]
            for n in range(self.states, self.states + self.walked):
                shape = inputs[n].shape
                inputs[n] = evolve(inputs[n], shape=None if shape is None else (count, *shape))
            given = [spec.name for spec in inputs]
            made = [f"output {n}" for n in range(len(self.body.outputs))]
            # With a copy, since in a cycle the body's weights would outlast their engine.
            node = Node(_Burst(evolve(self), count), tuple(given), tuple(made), self.body.name)
            for n, fixed in enumerate(self._fixed):
                if fixed:  # Handed back as it came, so that it is never downloaded.
                    made[n] = given[n]
            outputs = tuple(TensorSpec(name, UNTYPED, None) for name in made)
            self._bursts.setdefault(count, Graph(tuple(inputs), outputs, (node,), {}, "burst"))
        return self._bursts[count]

    def parts[T](self, inputs: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """The state, the walked tensors and the captures."""
        end = self.states + self.walked
        return inputs[: self.states], inputs[self.states : end], inputs[end:]

    def unrolled(
        self, state: Sequence[Value], steps: Iterable[Iterable[Value]], captured: Sequence[Value]
    ) -> tuple[Sequence[Value], list[Sequence[Value]]]:
        """The last state, and each stacked output's parts. `steps` has each iteration's items."""
        rows = []
        for items in steps:
            results = inline(self.body, [*state, *items, *captured], named=True)
            state = results[: self.states]
            rows.append(results[self.states :])
        return state, list(zip(*rows, strict=True))


@frozen(eq=False)
class _Burst(Staged):
    stepper: Stepper
    count: int

    def expand(self, *inputs: Value) -> Sequence[Value]:
        state, walked, captured = self.stepper.parts(inputs)
        # An index that is still on the host would cost each iteration a host step.
        walked = [apply("add", x, 0) if x.dtype.kind == "i" else x for x in walked]
        steps = ([picked(x, 0, step) for x in walked] for step in range(self.count))
        state, columns = self.stepper.unrolled(state, steps, captured)
        return [*state, *(stacked(column, 0) for column in columns)]

    def finish(self, run: Runner, *inputs: Held) -> Runs[Sequence[Held]]:
        """The body needs the host, so it runs an iteration at a time after all."""
        state, walked, captured = self.stepper.parts(inputs)
        rows: list[Rows] = []
        for step in range(self.count):
            items = [x[step : step + 1] for x in walked]
            state, more = yield from self.stepper.advance(run, 1, state, items, captured)
            rows += more
        return [*state, *joined(rows)]


def joined(rows: Sequence[Rows]) -> list[Array]:
    columns = list(zip(*rows, strict=True))
    for column in columns:
        if len(shapes := {part.shape[1:] for part in column}) > 1:
            raise InputError(f"its iterations give the shapes {sorted(shapes)}, which do not stack")
    return list(map(np.concatenate, columns))
