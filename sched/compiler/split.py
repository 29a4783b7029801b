"""Runs a graph that cannot be traced whole, as stages with the host in between.

A stage holds every node that can be traced with what the host has by then, so there are only as
many stages as the longest chain of decisions that depend on each other. Nothing here touches a
device: the engine runs the graphs that `Split.run` yields.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence

import numpy as np
from attrs import define, field, frozen

from clsched.compiler.stage import Dims, Stage, kind_of, plan_stage
from clsched.compiler.trace import check_output
from clsched.errors import ModelError, blame
from clsched.graph import Graph, Node
from clsched.ops.staged import Held, Runs, Staged, as_array
from clsched.ops.subgraph import UNTYPED, needed_nodes
from clsched.tensor import Array, TensorSpec

_KEPT = 32
"""How many variants of one stage are kept."""
_IDLE_RUNS = 1000


class _Recent[T]:
    """The most recently used few. Requests use it from several threads."""

    def __init__(self) -> None:
        self._items: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            if key not in self._items:
                self._items[key] = make()
                if len(self._items) > _KEPT:
                    self._items.popitem(last=False)
            self._items.move_to_end(key)
            return self._items[key]


@frozen(eq=False)
class _Rest:
    """What remains of a graph, and the ways in which it has gone on."""

    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    reads: tuple[str, ...]
    ways: _Recent[tuple[Stage, _Recent[Graph], _Rest]] = field(factory=_Recent)

    @staticmethod
    def of(nodes: Sequence[Node], outputs: tuple[str, ...]) -> _Rest:
        made = {"", *(name for node in nodes for name in node.outputs)}
        read = dict.fromkeys([*(name for node in nodes for name in node.inputs), *outputs])
        return _Rest(tuple(nodes), outputs, tuple(name for name in read if name not in made))

    def next(
        self, held: Mapping[str, Held], dims: Mapping[str, Dims]
    ) -> tuple[Stage, _Recent[Graph], _Rest]:
        def plan() -> tuple[Stage, _Recent[Graph], _Rest]:
            stage = plan_stage(self.nodes, self.outputs, held, dims)
            return stage, _Recent(), _Rest.of(stage.later, self.outputs)

        return self.ways.get(tuple(kind_of(held[name]) for name in self.reads), plan)


class Split:
    """A graph whose tracing raised `Undecided`. It serves any number of requests at once."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._starts: dict[Graph, _Rest] = {}

    def run(self, inputs: Mapping[str, Array]) -> Runs[dict[str, Array]]:
        """Yield each graph to run with its inputs, and return the outputs.

        Equal stages are the same `Graph`, and one may itself have to be split. An output may be
        a view of an input, of a weight or of another output.
        """
        given = [inputs[spec.name] for spec in self._graph.inputs]
        results = yield from _Request(self._starts).run(self._graph, given)
        outputs = {}
        for spec, result in zip(self._graph.outputs, map(as_array, results), strict=True):
            check_output(spec, result.dtype if isinstance(result, np.ndarray) else UNTYPED)
            outputs[spec.name] = result
        return outputs


_PAUSE = Graph((TensorSpec("x", np.float32, (1,)),), (TensorSpec("x", np.float32, (1,)),), (), {})


@define
class _Request:
    starts: dict[Graph, _Rest]
    _dims: dict[str, Dims] = field(factory=dict)
    _idle: int = 0

    def run(self, graph: Graph, inputs: Sequence[Held]) -> Runs[list[Held]]:
        if len(inputs) != len(graph.inputs):
            raise ModelError(f"its subgraph takes {len(graph.inputs)} inputs, not {len(inputs)}")
        self._idle += 1
        if self._idle > _IDLE_RUNS:  # A loop that needs no device must still be cancellable.
            self._idle = 0
            yield _PAUSE, {"x": np.zeros(1, np.float32)}
        if graph not in self.starts:
            outputs = tuple(spec.name for spec in graph.outputs)
            self.starts.setdefault(graph, _Rest.of(needed_nodes(graph.nodes, outputs), outputs))
        rest = self.starts[graph]
        held = {**graph.constants, **{s.name: x for s, x in zip(graph.inputs, inputs, strict=True)}}
        self._expect(graph.inputs)
        while rest.nodes:
            held = {name: held[name] for name in rest.reads}
            stage, graphs, rest = rest.next(held, self._dims)
            self._expect(stage.outputs)
            held |= stage.constants
            if stage.outputs:
                yield from self._on_device(stage, graphs, held)
            for node in stage.finishes:
                yield from self._on_host(node, held)
        return [held[name] for name in rest.outputs]

    def _expect(self, specs: Sequence[TensorSpec]) -> None:
        self._dims.update((spec.name, spec.shape) for spec in specs if spec.shape is not None)

    def _on_device(self, stage: Stage, graphs: _Recent[Graph], held: dict[str, Held]) -> Runs[None]:
        variant, arrays = stage.bind(held)
        self._idle = 0
        held.update((yield graphs.get(variant, lambda: stage.graph(variant)), arrays))

    def _on_host(self, node: Node, held: dict[str, Held]) -> Runs[None]:
        assert isinstance(node.op, Staged)
        with blame(node.name):
            results = node.op.finish(self.run, *(held[n] if n else None for n in node.inputs))
            if isinstance(results, Generator):
                results = yield from results
            if any(node.outputs[len(results) :]):
                raise ModelError(f"it has {len(results)} outputs, not {len(node.outputs)}")
        held.update(zip(node.outputs, results, strict=False))
