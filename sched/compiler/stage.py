"""Finds how much of a graph can run before the host must look at a result."""

from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
from attrs import define, evolve, field, frozen

from clsched.compiler.known import Known
from clsched.errors import InputError, ModelError, ShapeError, blame
from clsched.extent import Extent, Scope, Sym
from clsched.graph import SMALL, Call, Graph, Node, Op, Undecided, Value, calls_behind
from clsched.ops.staged import Collection, Held, Staged
from clsched.ops.subgraph import needed_nodes
from clsched.tensor import Array, TensorSpec, TensorType

type Dims = tuple[int | str | None, ...]
type Variant = tuple[tuple[TensorSpec, ...], tuple[Known, ...]]


def kind_of(held: Held) -> Hashable:
    """All that planning a stage may assume about what the host holds."""
    if isinstance(held, Value):
        return held.key
    return (held.dtype, held.ndim) if isinstance(held, np.ndarray) else type(held).__name__


@frozen(eq=False)
class Stage:
    """Nodes for the device, then ops that the host finishes, and then the nodes left for later."""

    nodes: tuple[Node, ...]
    inputs: tuple[TensorSpec, ...]
    known: tuple[str, ...]
    weights: Mapping[str, Value]
    outputs: tuple[TensorSpec, ...]
    constants: Mapping[str, Value]
    """Results that are the same in every request."""
    finishes: tuple[Node, ...]
    later: tuple[Node, ...]

    def bind(self, held: Mapping[str, Held]) -> tuple[Variant, dict[str, Array]]:
        """Which form of the stage suits a request, and that form's inputs."""
        arrays = {spec.name: held[spec.name] for spec in self.inputs}
        specs = tuple(_admitting(spec, arrays[spec.name]) for spec in self.inputs)
        known = [Known.of(name, held[name]) for name in self.known]
        for _, carriers in known:
            arrays |= carriers
        return (specs, tuple(op for op, _ in known)), arrays

    def graph(self, variant: Variant) -> Graph:
        specs, known = variant
        sources = (Node(op, tuple(s.name for s in op.inputs), (op.name,), op.name) for op in known)
        inputs = (*specs, *(spec for op in known for spec in op.inputs))
        return Graph(inputs, self.outputs, (*sources, *self.nodes), self.weights, "stage")


def _admitting(spec: TensorSpec, array: Array) -> TensorSpec:
    """An extent that looked fixed in the first request may turn out to vary."""
    assert spec.shape is not None
    pairs = zip(spec.shape, array.shape, strict=True)
    shape = tuple(None if isinstance(dim, int) and dim != n else dim for dim, n in pairs)
    return spec if shape == spec.shape else evolve(spec, shape=shape)


def plan_stage(
    nodes: Sequence[Node],
    outputs: Sequence[str],
    held: Mapping[str, Held],
    dims: Mapping[str, Dims],
) -> Stage:
    """The next stage. It is right for any request whose `held` values are of the same kinds.

    `dims` says which extents are likely to be fixed, or equal to each other.
    """
    specs = {
        name: TensorSpec(name, array.dtype, _dims(array, dims.get(name)))
        for name, array in held.items()
        if isinstance(array, np.ndarray)
    }
    known: dict[str, None] = {}
    hosted: set[str] = set()
    while True:
        before = len(known) + len(hosted)
        attempt = _Attempt(held, specs, known, hosted)
        attempt.trace(nodes)
        wanted = attempt.wanted(outputs)
        hosted.update(name for name in wanted if isinstance(attempt.values[name], Collection))
        if len(known) + len(hosted) == before:
            return attempt.stage(wanted)


def _dims(array: Array, expected: Dims | None) -> Dims:
    return expected if expected and len(expected) == array.ndim else (None,) * array.ndim


@frozen(eq=False)
class _Prepare(Op):
    op: Staged

    def expand(self, *inputs: Value | None) -> Sequence[Value]:
        return self.op.prepare(*inputs)


@define
class _Attempt:
    """One pass over the nodes. It adds to `known`, the held tensors whose contents it needs."""

    held: Mapping[str, Held]
    specs: Mapping[str, TensorSpec]
    known: dict[str, None]
    hosted: set[str]
    """Sequences and optionals that outlive the stage, so that the host has to make them."""
    values: dict[str, Value] = field(factory=dict)
    _scope: Scope = field(factory=Scope)
    _symbols: dict[tuple[object, int], Sym] = field(factory=dict)
    _names: dict[Value, str] = field(factory=dict)
    _static: set[str] = field(factory=set)
    _traced: list[Node] = field(factory=list)
    _finishes: list[Node] = field(factory=list)
    _later: list[Node] = field(factory=list)

    def trace(self, nodes: Sequence[Node]) -> None:
        for name, item in self.held.items():
            if isinstance(item, Value):
                self.values[name] = item
                self._static.add(name)
            elif name in self.known:
                self._know(name)
            elif name in self.specs:
                self.values[name] = self._input(self.specs[name], item)
                self._names[self.values[name]] = name
        on_host = {"", *self.held}
        for node in nodes:
            if self.hosted.isdisjoint(node.outputs) and self._expand(node):
                continue
            if isinstance(node.op, Staged) and (finish := self._staged(node, on_host)):
                self._finishes.append(finish)
                on_host.update(node.outputs)
            else:
                self._later.append(node)
        if len(self._later) == len(nodes):
            raise ModelError(f"node {nodes[0].name!r} cannot run on inputs of these kinds")

    def _input(self, spec: TensorSpec, array: Array) -> Value:
        shape: list[Extent] = list(array.shape)
        for axis, (dim, extent) in enumerate(zip(spec.shape or (), array.shape, strict=True)):
            if not isinstance(dim, int) and extent > 1:
                key = (dim or (spec.name, axis), extent)
                if key not in self._symbols:
                    self._symbols[key] = self._scope.variable(extent)
                shape[axis] = self._symbols[key]
        return Value(TensorType(spec.dtype, shape), runtime=True)

    def _know(self, name: str) -> None:
        op, carriers = Known.of(name, self.held[name])
        self.known[name] = None
        self.values[name] = op(*(self._input(spec, carriers[spec.name]) for spec in op.inputs))

    def _staged(self, node: Node, on_host: set[str]) -> Node | None:
        """The host's part of the node, if this stage gets as far."""
        assert isinstance(node.op, Staged)
        if not node.op.prepares:
            ready = all(name in on_host or name in self.values for name in node.inputs)
            return node if ready else None
        if not self._expand(evolve(node, op=_Prepare(node.op))):
            return None
        return evolve(node, inputs=self._traced[-1].outputs)

    def _expand(self, node: Node) -> bool:
        if not all(name in self.values for name in node.inputs if name):
            return False
        while True:
            inputs = [self.values[name] if name else None for name in node.inputs]
            try:
                with blame(node.name):
                    results = node.op.expand(*inputs)
                break
            except Undecided as undecided:
                if isinstance(node.op, Staged) or not self._learn(node, undecided.value):
                    return False
            except ShapeError as error:
                raise InputError(f"the inputs do not suit {error}") from error
        if isinstance(node.op, _Prepare):
            stem = next(filter(None, node.outputs))
            node = evolve(node, outputs=tuple(f"part {n} of {stem}" for n in range(len(results))))
        if any(node.outputs[len(results) :]):
            raise ModelError(f"node {node.name!r} has only {len(results)} outputs")
        self.values.update(pair for pair in zip(node.outputs, results, strict=False) if pair[0])
        if all(name in self._static for name in node.inputs if name):
            self._static.update(node.outputs)
        self._traced.append(node)
        return True

    def _learn(self, node: Node, value: Value | None) -> bool:
        """Make known what `value` depends on, where the host has it. Whether to try again now."""
        if value is None:
            return False
        operands = {self.values[name] for name in node.inputs if name}
        _, needed = _sources([value], operands.__contains__)
        if value not in operands and any(source.size > SMALL for source in needed):
            return False  # Folding them would do tensor arithmetic on the host.
        calls, sources = _sources(needed, lambda value: False)
        on_host = sources and all(source in self._names for source in sources)
        if not on_host or not all(map(_is_shape_arithmetic, calls)):
            return False
        for source in sources:
            self._know(self._names[source])
        stale = [name for name in node.inputs if name and self.values[name] in sources]
        self.values.update({name: self.values[self._names[self.values[name]]] for name in stale})
        # Otherwise the next attempt goes through the calls between them and the node again.
        return operands.issuperset(sources) and not calls

    def wanted(self, outputs: Sequence[str]) -> list[str]:
        """What the traced nodes compute for others."""
        read = [name for node in (*self._finishes, *self._later) for name in node.inputs]
        names = dict.fromkeys([*read, *outputs])
        return [name for name in names if name in self.values and name not in self.held]

    def stage(self, wanted: Sequence[str]) -> Stage:
        constants = {
            name: Value(value.type, key=value.key, data=value.array())
            for name in wanted
            if name in self._static and (value := self.values[name]).key
        }
        results = [name for name in wanted if name not in constants]
        nodes = needed_nodes(self._traced, results)
        read = dict.fromkeys(name for node in nodes for name in node.inputs if name in self.held)
        return Stage(
            nodes=tuple(nodes),
            inputs=tuple(self.specs[n] for n in read if n in self.specs and n not in self.known),
            known=tuple(name for name in read if name in self.known),
            weights={name: self.held[name] for name in read if name not in self.specs},
            outputs=tuple(_described(name, self.values[name]) for name in results),
            constants=constants,
            finishes=tuple(self._finishes),
            later=tuple(self._later),
        )


def _sources(
    values: Sequence[Value], given: Callable[[Value], bool]
) -> tuple[list[Call], list[Value]]:
    """The run-time calls behind values, and the inputs or given values that they start from."""
    calls = calls_behind(values, lambda value: not value.runtime or given(value))
    read = dict.fromkeys([*values, *(value for call in calls for value in call.inputs)])
    return calls, [value for value in read if value.runtime and (not value.call or given(value))]


def _is_shape_arithmetic(call: Call) -> bool:
    return call.op.moves_extents and all(
        value.dtype.kind in "ib" and isinstance(value.size, int) and value.size <= SMALL
        for value in (*call.inputs, *call.outputs)
    )


def _described(name: str, value: Value) -> TensorSpec:
    """Extents with the same formula get the same name, so that they share a variable later."""
    dims = (str(n.terms) if isinstance(n, Sym) else n if n > 1 else None for n in value.shape)
    return TensorSpec(name, value.dtype, tuple(dims))
