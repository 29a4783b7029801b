"""Works out a Loop's conditions ahead of its iterations, where only counters decide them."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from attrs import evolve, field, frozen

from clsched.errors import Error
from clsched.graph import SMALL, Graph, Undecided, Value, calls_behind, evaluator
from clsched.ops.staged import Held, as_array
from clsched.ops.subgraph import inline, needed_nodes
from clsched.tensor import INT64, Array, TensorType

type _Step = Callable[[Sequence[Array]], list[Array]]


@frozen(eq=False)
class Foresight:
    """The part of a body that its condition depends on, in this iteration or a later one."""

    part: Graph
    reads: tuple[int, ...]
    """Which of the body's inputs the part has."""
    carried: tuple[int, ...]
    """Which of those its outputs become in the next iteration. The first is the condition."""
    _steps: dict[tuple[TensorType, ...], _Step | None] = field(factory=dict, init=False)

    @staticmethod
    def of(body: Graph, states: int) -> Foresight:
        """The body takes the iteration's number, the condition, `states` more, and captures."""
        carried = {1}
        while True:
            outputs = tuple(body.outputs[n - 1] for n in sorted(carried))
            nodes = needed_nodes(body.nodes, (spec.name for spec in outputs))
            names = {spec.name for spec in outputs}.union(*(node.inputs for node in nodes))
            reads = tuple(n for n, spec in enumerate(body.inputs) if spec.name in names)
            if carried >= (more := {n for n in reads if 0 < n < 2 + states}):
                inputs = tuple(body.inputs[n] for n in reads)
                part = evolve(body, inputs=inputs, outputs=outputs, nodes=tuple(nodes))
                return Foresight(part, reads, tuple(sorted(carried)))
            carried |= more

    def conditions(self, arguments: Sequence[Held]) -> Iterator[bool] | None:
        """What each iteration will give, from the first's `arguments`. None if it takes data."""
        if not all(_is_counter(arguments[n]) for n in self.reads):
            return None
        arrays = {n: as_array(arguments[n]) for n in self.reads}
        kinds = tuple(TensorType(array.dtype, array.shape) for array in arrays.values())
        if kinds not in self._steps:
            self._steps[kinds] = self._step(kinds)
        if (step := self._steps[kinds]) is None:
            return None

        def each() -> Iterator[bool]:
            for number in itertools.count():
                arrays[0] = np.array(number, INT64)
                results = step([arrays[n] for n in self.reads])
                arrays.update(zip(self.carried, results, strict=True))
                yield results[0].item()

        return each()

    def _step(self, kinds: Sequence[TensorType]) -> _Step | None:
        inputs = [Value(kind, runtime=True) for kind in kinds]
        try:
            outputs = inline(self.part, inputs)
        except Undecided, Error:
            return None
        before = dict(zip(self.reads, kinds, strict=True))
        after = dict(zip(self.carried, (value.type for value in outputs), strict=True))
        steady = all(before[n] == after[n] for n in before.keys() & after.keys())
        calls = calls_behind(outputs, lambda value: not value.runtime)
        small = all(x.size <= SMALL for call in calls for x in (*call.inputs, *call.outputs))
        if not (steady and small and all(call.op.foldable for call in calls)):
            return None
        evaluate = evaluator(outputs, inputs)
        return lambda arrays: evaluate(dict(zip(inputs, arrays, strict=True)))


def _is_counter(held: Held) -> bool:
    return isinstance(held, np.ndarray | Value) and held.dtype.kind in "ib" and held.size <= SMALL
