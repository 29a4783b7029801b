"""Turns ONNX's messages into graphs, with functions inlined."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from attrs import define, evolve, field, frozen

from clsched.errors import ModelError, blame
from clsched.extent import Scope
from clsched.graph import Graph, Node, Value, constant
from clsched.onnx.messages import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    TypeProto,
    ValueInfoProto,
)
from clsched.onnx.older import ANTICIPATED, BASE_OPSET, current_form
from clsched.onnx.ordering import sorted_nodes
from clsched.onnx.schemas import Schema, all_schemas, find_schema
from clsched.onnx.tensors import TensorStore
from clsched.ops.converter import BUILDERS, CONVERTERS, OnnxNode, import_converters, numpy_dtype
from clsched.ops.sequences import Identity
from clsched.ops.staged import Held, Runner, Runs, Staged
from clsched.ops.subgraph import UNTYPED, inline, needed_nodes
from clsched.tensor import TensorSpec, TensorType

MAX_NESTING = 24
"""How deep subgraphs and function calls may lie within each other."""
MAX_NODES = 1_000_000
"""With every function call inlined."""

_FLOAT, _INT, _STRING, _TENSOR, _GRAPH, _FLOATS, _INTS, _STRINGS = range(1, 9)
_SPARSE_TENSOR = 11
_UNUSABLE_BODIES = {"Bernoulli", "ai.onnx.preview::FlexAttention"}
"""They would fail too late, since a body is only built once its inputs' types are known."""


def convert_model(model: ModelProto, store: TensorStore) -> Graph:
    assert model.graph is not None
    functions = {(_domain(f.domain), f.name, f.overload): f for f in model.functions}
    importer = _Importer(store, functions)
    if importer.count(model.graph.node, 0) > MAX_NODES:
        raise ModelError(f"with its functions inlined it has over {MAX_NODES} nodes")
    try:
        graph = importer.graph(model.graph, _Scope(_opsets(model.opset_import)))
    except ModelError as error:
        importer.refuse_unsupported(f"; also, {error}")
        raise
    importer.refuse_unsupported()
    if missing := _free_names(graph):
        raise ModelError(f"nothing in it computes the tensor {missing[0]!r}")
    if not graph.outputs:
        raise ModelError("it has no outputs")
    # People expose a tensor within a model by adding its bare name to the outputs.
    containers = {"", *(info.name for info in model.graph.output if _is_container(info))}
    declared = [spec for spec in graph.outputs if spec.name in containers]
    for role, specs in (("input", graph.inputs), ("output", declared)):
        if untyped := [spec.name for spec in specs if spec.dtype == UNTYPED or not spec.name]:
            raise ModelError(
                f"its {role} {untyped[0]!r} is not declared as a tensor, "
                "and only tensors can enter or leave a model"
            )
    outputs = {spec.name: spec for spec in graph.outputs}
    outputs |= {spec.name: spec for spec in graph.outputs if spec.dtype != UNTYPED}
    return evolve(graph, outputs=tuple(outputs.values()))


def is_supported(name: str) -> bool:
    """Whether an operator runs in some opset, by a converter or by its function body."""
    import_converters()
    has_body = any(schema.function for schema in all_schemas().get(name, ()))
    return name in CONVERTERS or name in BUILDERS or (has_body and name not in _UNUSABLE_BODIES)


def _full_name(node: NodeProto) -> str:
    return f"{node.domain}::{node.op_type}" if _domain(node.domain) else node.op_type


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def _is_container(info: ValueInfoProto) -> bool:
    kind = info.type or TypeProto()
    return (kind.sequence_type, kind.map_type, kind.optional_type) != (None, None, None)


def _spec(name: str, info: ValueInfoProto) -> TensorSpec:
    tensor = info.type.tensor_type if info.type else None
    if tensor is None or not tensor.elem_type:
        return TensorSpec(name, UNTYPED, None)
    try:
        dtype = numpy_dtype(tensor.elem_type)
    except ModelError as error:
        raise ModelError(f"{info.name!r}: {error}") from error
    if tensor.shape is None:
        return TensorSpec(name, dtype, None)
    dims = (d.dim_value if d.dim_value >= 0 else d.dim_param or None for d in tensor.shape.dim)
    return TensorSpec(name, dtype, tuple(dims))


def _untyped(names: Iterable[str]) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(name, UNTYPED, None) for name in names)


def _free_names(graph: Graph) -> list[str]:
    """What a graph reads from those around it."""
    known = {"", *(spec.name for spec in graph.inputs), *graph.constants}
    known.update(name for node in graph.nodes for name in node.outputs)
    read = [name for node in graph.nodes for name in node.inputs]
    read += [spec.name for spec in graph.outputs]
    return [name for name in dict.fromkeys(read) if name not in known]


@frozen
class _Scope:
    """Where nodes stand: in the model itself, or in the body of one call of a function."""

    opsets: Mapping[str, int]
    depth: int = 0
    label: str = ""
    suffix: str = ""
    arguments: Mapping[str, str] = field(factory=dict)
    attributes: Mapping[str, Any] = field(factory=dict)

    def name(self, name: str) -> str:
        return name and self.arguments.get(name, name + self.suffix)

    def deeper(self) -> _Scope:
        _check_depth(self.depth + 1)
        return evolve(self, depth=self.depth + 1)


def _check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ModelError(
            f"its subgraphs or functions are recursive, or nested over {MAX_NESTING} deep"
        )


def _contents(value: Value) -> tuple[TensorType, bytes]:
    return value.type, value.array().tobytes()


@define
class _Body:
    """A graph in the making."""

    nodes: list[Node] = field(factory=list)
    constants: dict[str, Value] = field(factory=dict)

    def define(self, name: str, value: Value) -> None:
        """Tools that merge models repeat the weights that those share."""
        first = self.constants.setdefault(name, value)
        if first is not value and _contents(first) != _contents(value):
            raise ModelError(f"it defines {name!r} a second time, with other contents")

    def finish(
        self, inputs: tuple[TensorSpec, ...], outputs: tuple[TensorSpec, ...], title: str
    ) -> Graph:
        given = [*(spec.name for spec in inputs if spec.name), *self.constants]
        if len(set(given)) < len(given):
            raise ModelError("two of its inputs and constants have the same name")
        results = [spec.name for spec in outputs]
        nodes = needed_nodes(sorted_nodes(self.nodes, set(given)), results)
        read = {*results, *(name for node in nodes for name in node.inputs)}
        constants = {name: value for name, value in self.constants.items() if name in read}
        return Graph(inputs, outputs, tuple(nodes), constants, title)


@define
class _Importer:
    store: TensorStore
    functions: Mapping[tuple[str, str, str], FunctionProto] = field(factory=dict)
    _unsupported: set[str] = field(factory=set)
    _calls: itertools.count[int] = field(factory=itertools.count)
    _counts: dict[tuple[str, str, str], int] = field(factory=dict)
    _constants: dict[AttributeProto, Value] = field(factory=dict)

    def refuse_unsupported(self, more: str = "") -> None:
        if any(name.startswith("com.microsoft.nchwc::") for name in self._unsupported):
            more += (
                ". ONNX Runtime fitted this file to one CPU: load the original, "
                "or one saved with ORT_ENABLE_EXTENDED"
            )
        if self._unsupported:
            raise ModelError(f"unsupported operators: {', '.join(sorted(self._unsupported))}{more}")

    def count(self, nodes: Iterable[NodeProto], depth: int) -> int:
        """How many nodes inlining would give, without doing it. Notes the unknown operators."""
        _check_depth(depth)
        total = 0
        for node in nodes:
            key = (_domain(node.domain), node.op_type, node.overload)
            if key in self.functions and key not in self._counts:
                self._counts[key] = self.count(self.functions[key].node, depth + 1)
            if key not in self.functions and not is_supported(name := _full_name(node)):
                self._unsupported.add(name)
            total += 1 + self._counts.get(key, 0)
            total += sum(self.count(a.g.node, depth + 1) for a in node.attribute if a.g)
        return total

    def graph(self, proto: GraphProto, scope: _Scope) -> Graph:
        body = _Body()
        for tensor in proto.initializer:
            body.define(scope.name(tensor.name), constant(self.store.array(tensor)))
        for sparse in proto.sparse_initializer:
            dense = constant(self.store.dense(sparse))
            body.define(scope.name(sparse.values.name if sparse.values else ""), dense)
        # Old exporters list every weight as an input too.
        listed = [info for info in proto.input if scope.name(info.name) not in body.constants]
        for node in proto.node:
            self.node(node, scope, body)
        inputs, outputs = (
            tuple(_spec(scope.name(info.name), info) for info in infos)
            for infos in (listed, proto.output)
        )
        return body.finish(inputs, outputs, proto.name or "graph")

    def node(self, proto: NodeProto, scope: _Scope, body: _Body) -> None:
        domain, op_type = _domain(proto.domain), proto.op_type
        inputs = [scope.name(name) for name in proto.input]
        outputs = tuple(scope.name(name) for name in proto.output)
        while inputs and not inputs[-1]:
            inputs.pop()
        label = scope.label + (proto.name or f"{op_type} -> {', '.join(proto.output)}")
        attributes = {}
        for attribute in proto.attribute:
            if not attribute.ref_attr_name:
                attributes[attribute.name] = self.attribute(attribute, scope)
            elif attribute.ref_attr_name in scope.attributes:
                attributes[attribute.name] = scope.attributes[attribute.ref_attr_name]
        name = _full_name(proto)
        opset = max(scope.opsets.get(domain, 0), ANTICIPATED.get(name, 0))
        op = OnnxNode(name, opset, attributes, len(outputs))
        node = Node(op, tuple(inputs), outputs, label)
        if function := self.functions.get((domain, op_type, proto.overload)):
            self.call(function, node, scope, body)
            return
        if schema := find_schema(name, op.opset):
            schema.check(node, f"{name} in opset {op.opset}", attributes)
            op = evolve(op, attributes={**schema.defaults, **attributes})
        if not self.operator(*_with_captures(node, op), schema, scope, body):
            self._unsupported.add(f"{name} (in opset {op.opset})" if is_supported(name) else name)
            body.nodes.append(node)

    def operator(
        self, node: Node, op: OnnxNode, schema: Schema | None, scope: _Scope, body: _Body
    ) -> bool:
        """Add the node to the body, if it is supported."""
        name = op.op_type
        if not is_supported(name) or (schema is None and name in all_schemas()):
            return False
        if "::" not in name and schema and op.opset < BASE_OPSET:
            current = current_form(op)
            if not isinstance(current, OnnxNode):
                if current is not None:
                    body.nodes.append(evolve(node, op=current))
                return current is not None
            op = current
        if name == "Constant":
            with blame(node.name):
                body.define(node.outputs[0], op())
        elif name in BUILDERS:
            with blame(node.name):
                body.nodes.append(evolve(node, op=BUILDERS[name](op)))
        elif name in CONVERTERS:
            body.nodes.append(evolve(node, op=op))
        elif schema and schema.function:
            from clsched.onnx.bodies import fixed_body

            if function := fixed_body(op):
                self.call(function, evolve(node, op=op), scope, body)
            else:
                typed = TypedFunction(op, tuple(map(bool, node.outputs)))
                body.nodes.append(evolve(node, op=typed))
        else:
            return False
        return True

    def call(self, function: FunctionProto, node: Node, outer: _Scope, body: _Body) -> None:
        assert isinstance(node.op, OnnxNode)
        if len(node.inputs) > len(function.input) or len(node.outputs) > len(function.output):
            raise ModelError(f"node {node.name!r} has more inputs or outputs than its function")
        defaults = {a.name: self.attribute(a, outer) for a in function.attribute_proto}
        scope = evolve(
            outer.deeper(),
            opsets={**outer.opsets, **_opsets(function.opset_import)},
            label=f"{node.name}/",
            suffix=f" (in call {next(self._calls)})",
            arguments=dict(itertools.zip_longest(function.input, node.inputs, fillvalue="")),
            attributes=defaults | dict(node.op.attributes),
        )
        for inner in function.node:
            self.node(inner, scope, body)
        for formal, actual in zip(function.output, node.outputs, strict=False):
            body.nodes.append(Node(Identity(), (scope.name(formal),), (actual,), node.name))

    def attribute(self, proto: AttributeProto, scope: _Scope) -> Any:
        if proto.type == _GRAPH and proto.g:
            return self.graph(proto.g, scope.deeper())
        if proto.type == _TENSOR and proto.t:
            if proto not in self._constants:  # The calls of a function share its weights.
                self._constants[proto] = constant(self.store.array(proto.t))
            return self._constants[proto]
        if proto.type == _SPARSE_TENSOR and proto.sparse_tensor:
            return constant(self.store.dense(proto.sparse_tensor))
        plain = {
            _FLOAT: proto.f,
            _INT: proto.i,
            _STRING: _text(proto.s),
            _FLOATS: tuple(proto.floats),
            _INTS: tuple(proto.ints),
            _STRINGS: tuple(map(_text, proto.strings)),
        }
        return plain.get(proto.type)


def _text(data: memoryview | None) -> str:
    return str(data or b"", "utf-8", "replace")


def _with_captures(node: Node, op: OnnxNode) -> tuple[Node, OnnxNode]:
    """What its subgraphs read from outside becomes the last inputs of them and of the node."""
    graphs = {key: item for key, item in op.attributes.items() if isinstance(item, Graph)}
    if not graphs:
        return node, op
    free = {key: _free_names(graph) for key, graph in graphs.items()}
    captures = tuple(dict.fromkeys(name for names in free.values() for name in names))
    for key, graph in graphs.items():
        # A name that only another subgraph captures may mean something else in this one.
        own = set(free[key])
        extra = _untyped(name if name in own else "" for name in captures)
        graphs[key] = evolve(graph, inputs=graph.inputs + extra)
    op = evolve(op, attributes={**op.attributes, **graphs, "captures": len(captures)})
    return evolve(node, inputs=node.inputs + captures), op


@frozen(eq=False)
class TypedFunction(Staged):
    """An operator that ONNX defines by a function body which depends on its inputs' types."""

    node: OnnxNode
    wanted: tuple[bool, ...]
    """Which of its outputs the node has."""
    _graphs: dict[object, Graph] = field(factory=dict, init=False)

    def expand(self, *inputs: Value | None) -> Sequence[Value]:
        return self._in_place(inline(self._graph(inputs), inputs))

    def finish(self, run: Runner, *inputs: Held) -> Runs[Sequence[Held]]:
        # Only ranks are given, so that one graph serves every request.
        key = tuple(x if x is None else (x.dtype, len(x.shape)) for x in inputs)
        if key not in self._graphs:
            scope = Scope()
            kinds = (k and TensorType(k[0], [scope.variable(2)] * k[1]) for k in key)
            self._graphs[key] = self._graph([Value(kind) if kind else None for kind in kinds])
        return self._in_place((yield from run(self._graphs[key], inputs)))

    def _in_place(self, results: Sequence[Any]) -> list[Any]:
        remaining = iter(results)
        return [next(remaining) if used else constant(0) for used in self.wanted]

    def _graph(self, inputs: Sequence[Value | None]) -> Graph:
        from clsched.onnx.bodies import typed_body

        function = typed_body(self.node, inputs, self.wanted)
        names = tuple(f"input {n}" if value else "" for n, value in enumerate(inputs))
        results = tuple(f"output {n}" if used else "" for n, used in enumerate(self.wanted))
        importer, body = _Importer(TensorStore()), _Body()
        call = Node(self.node, names, results, self.node.op_type)
        importer.call(function, call, _Scope({}), body)
        importer.refuse_unsupported()
        return body.finish(_untyped(names), _untyped(filter(None, results)), function.name)
