"""Turns ONNX's messages into graphs, with functions inlined."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from attrs import define, evolve, field, frozen
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    ValueInfoProto,
    defs,
    helper,
)

from clsched.errors import ModelError
from clsched.graph import Graph, Node, Op, Value, constant
from clsched.onnx.ordering import sorted_nodes
from clsched.onnx.schemas import (
    NEWEST_OPSET,
    OLDEST_OPSET,
    body_opset,
    find_schema,
    has_converter,
    qualified,
)
from clsched.onnx.tensors import TensorStore, numpy_dtype
from clsched.ops.converter import OnnxNode
from clsched.ops.subgraph import UNTYPED, inline, needed_nodes
from clsched.tensor import TensorSpec

MAX_NESTING = 24
"""How deep subgraphs and function calls may lie within each other."""
MAX_NODES = 1_000_000
"""With every function call inlined."""

_IDENTITY = OnnxNode("Identity", OLDEST_OPSET, {})


def convert_model(model: ModelProto, store: TensorStore) -> Graph:
    functions = {(_domain(f.domain), f.name, f.overload): f for f in model.functions}
    importer = _Importer(store, functions)
    opsets = _opsets(model.opset_import)
    if not opsets:
        raise ModelError("it is damaged: it names no opset")
    if opsets.get("", 0) > defs.onnx_opset_version():
        raise ModelError(
            f"it uses opset {opsets['']}, and the installed onnx package knows "
            f"{defs.onnx_opset_version()}: upgrade onnx, or export with an older opset"
        )
    if functions and importer.count(model.graph.node, 0) > MAX_NODES:
        raise ModelError(f"its functions expand to over {MAX_NODES} nodes")
    graph = importer.graph(model.graph, _Scope(opsets))
    importer.refuse_unsupported()
    if missing := _free_names(graph):
        raise ModelError(f"nothing in it computes the tensor {missing[0]!r}")
    if not graph.outputs:
        raise ModelError("it has no outputs")
    inputs = (_spec(info, "input") for info in model.graph.input if info.name in _names(graph))
    outputs = {info.name: _spec(info, "output") for info in model.graph.output}
    return evolve(graph, inputs=tuple(inputs), outputs=tuple(outputs.values()))


def _names(graph: Graph) -> set[str]:
    return {spec.name for spec in graph.inputs}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def _spec(info: ValueInfoProto, role: str) -> TensorSpec:
    kind, tensor = info.type.WhichOneof("value"), info.type.tensor_type
    try:
        if kind != "tensor_type":
            found = f"is of {kind.replace('_', ' ')}" if kind else "has no type"
            raise ModelError(f"it {found}, and only tensors can enter or leave a model")
        dtype = numpy_dtype(tensor.elem_type)
    except ModelError as error:
        raise ModelError(f"the {role} {info.name!r}: {error}") from error
    dims = (
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    return TensorSpec(info.name, dtype, tuple(dims) if tensor.HasField("shape") else None)


def _untyped(names: Iterable[str]) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(name, UNTYPED, None) for name in names)


def _free_names(graph: Graph) -> list[str]:
    """What a graph reads from those around it."""
    known = {"", *_names(graph), *graph.constants}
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
        if not isinstance(name, str):
            raise ModelError(f"it is damaged: the name {name!r} is not text")
        return name and self.arguments.get(name, name + self.suffix)

    def deeper(self) -> _Scope:
        _check_depth(self.depth + 1)
        return evolve(self, depth=self.depth + 1)


def _check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ModelError(
            f"its subgraphs or functions are recursive, or nested over {MAX_NESTING} deep"
        )


@define
class _Body:
    """A graph in the making."""

    nodes: list[Node] = field(factory=list)
    constants: dict[str, Value] = field(factory=dict)

    def finish(self, inputs: Sequence[str], outputs: Sequence[str], name: str) -> Graph:
        nodes = needed_nodes(sorted_nodes(self.nodes, {*inputs, *self.constants}), outputs)
        read = {*outputs, *(name for node in nodes for name in node.inputs)}
        constants = {name: value for name, value in self.constants.items() if name in read}
        return Graph(_untyped(inputs), _untyped(outputs), tuple(nodes), constants, name)


@define
class _Importer:
    store: TensorStore
    functions: Mapping[tuple[str, str, str], FunctionProto] = field(factory=dict)
    _unsupported: dict[str, None] = field(factory=dict)
    _calls: itertools.count[int] = field(factory=itertools.count)
    _counts: dict[tuple[str, str, str], int] = field(factory=dict)
    _constants: dict[int, tuple[AttributeProto, Value]] = field(factory=dict)

    def refuse_unsupported(self) -> None:
        if self._unsupported:
            raise ModelError(f"unsupported operators: {', '.join(sorted(self._unsupported))}")

    def count(self, nodes: Iterable[NodeProto], depth: int) -> int:
        """How many nodes inlining would give, without doing it."""
        _check_depth(depth)
        total = 0
        for node in nodes:
            key = (_domain(node.domain), node.op_type, node.overload)
            if key in self.functions and key not in self._counts:
                self._counts[key] = self.count(self.functions[key].node, depth + 1)
            total += 1 + self._counts.get(key, 0)
            total += sum(self.count(a.g.node, depth + 1) for a in node.attribute if a.HasField("g"))
        return total

    def graph(self, proto: GraphProto, scope: _Scope) -> Graph:
        body = _Body()
        for tensor in proto.initializer:
            body.constants[scope.name(tensor.name)] = constant(self.store.array(tensor))
        for sparse in proto.sparse_initializer:
            body.constants[scope.name(sparse.values.name)] = constant(self.store.dense(sparse))
        # Old exporters list every weight as an input too.
        inputs = [name for i in proto.input if (name := scope.name(i.name)) not in body.constants]
        if len(set(inputs)) < len(inputs):
            raise ModelError("two of its inputs have the same name")
        for node in proto.node:
            self.node(node, scope, body)
        outputs = [scope.name(info.name) for info in proto.output]
        return body.finish(inputs, outputs, str(proto.name) or "graph")

    def node(self, proto: NodeProto, scope: _Scope, body: _Body) -> None:
        domain, op_type = _domain(proto.domain), proto.op_type
        inputs = [scope.name(name) for name in proto.input]
        outputs = tuple(scope.name(name) for name in proto.output)
        while inputs and not inputs[-1]:
            inputs.pop()
        label = f"{scope.label}{proto.name or f'{op_type} -> ' + ', '.join(map(str, proto.output))}"
        attributes = {}
        for attribute in proto.attribute:
            if not attribute.ref_attr_name:
                attributes[attribute.name] = self.attribute(attribute, scope)
            elif attribute.ref_attr_name in scope.attributes:
                attributes[attribute.name] = scope.attributes[attribute.ref_attr_name]
        opset = scope.opsets.get(domain, 0)
        node = Node(OnnxNode(op_type, opset, attributes, len(outputs)), (*inputs,), outputs, label)
        if function := self.functions.get((domain, op_type, proto.overload)):
            self.call(function, node, scope, body)
        else:
            self.operator(domain, node, scope, body)

    def operator(self, domain: str, node: Node, scope: _Scope, body: _Body) -> None:
        op = node.op
        assert isinstance(op, OnnxNode)
        name = qualified(domain, op.op_type)
        schema = find_schema(domain, op.op_type, op.opset)
        converted = has_converter(domain, op.op_type)
        if schema is None and not (domain and converted):
            self._unsupported[f"{name} (in opset {op.opset})" if converted else name] = None
            return
        if schema is not None:
            _check_against(schema, node, op.attributes)
            if not domain:
                oldest = find_schema(domain, op.op_type, max(op.opset, OLDEST_OPSET))
                if schema.since_version > NEWEST_OPSET or oldest is None:
                    self._unsupported[f"{name} (in opset {op.opset})"] = None
                    return
                schema = oldest
            op = evolve(op, attributes=self.defaults(schema, scope) | dict(op.attributes))
        if name == "Constant":
            if node.outputs[0] in body.constants:
                raise ModelError(f"node {node.name!r} defines {node.outputs[0]!r} a second time")
            body.constants[node.outputs[0]] = op()
        elif converted:
            body.nodes.append(_with_captures(node, evolve(op, op_type=name)))
        elif schema is None or (version := body_opset(schema, op.opset)) is None:
            self._unsupported[name] = None
        elif schema.has_context_dependent_function:  # type: ignore[attr-defined]
            typed = TypedFunction(op, schema, version, tuple(map(bool, node.outputs)))
            body.nodes.append(evolve(node, op=typed))
        else:
            text = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
            self.call(FunctionProto.FromString(text), evolve(node, op=op), scope, body)

    def defaults(self, schema: defs.OpSchema, scope: _Scope) -> dict[str, Any]:
        given = ((name, entry.default_value) for name, entry in schema.attributes.items())
        return {name: self.attribute(value, scope) for name, value in given if value.type}

    def call(self, function: FunctionProto, node: Node, outer: _Scope, body: _Body) -> None:
        assert isinstance(node.op, OnnxNode)
        if len(node.inputs) > len(function.input) or len(node.outputs) > len(function.output):
            raise ModelError(f"node {node.name!r} has more inputs or outputs than its function")
        defaults = {a.name: self.attribute(a, outer) for a in function.attribute_proto}
        scope = evolve(
            outer.deeper(),
            opsets={**outer.opsets, **_opsets(function.opset_import)},
            label=f"{node.name}/",
            suffix=f"@{next(self._calls)}",
            arguments=dict(itertools.zip_longest(function.input, node.inputs, fillvalue="")),
            attributes=defaults | dict(node.op.attributes),
        )
        for inner in function.node:
            self.node(inner, scope, body)
        for formal, actual in zip(function.output, node.outputs, strict=False):
            body.nodes.append(Node(_IDENTITY, (scope.name(formal),), (actual,), node.name))

    def attribute(self, proto: AttributeProto, scope: _Scope) -> Any:
        if proto.type == AttributeProto.GRAPH:
            return self.graph(proto.g, scope.deeper())
        if proto.type == AttributeProto.TENSOR:
            if id(proto) not in self._constants:  # The calls of a function share its weights.
                self._constants[id(proto)] = (proto, constant(self.store.array(proto.t)))
            return self._constants[id(proto)][1]
        if proto.type == AttributeProto.SPARSE_TENSOR:
            return constant(self.store.dense(proto.sparse_tensor))
        if not proto.type:
            raise ModelError(f"it is damaged: the attribute {proto.name!r} has no type")
        value = helper.get_attribute_value(proto)
        return tuple(map(_plain, value)) if isinstance(value, list) else _plain(value)


def _plain(item: Any) -> Any:
    return item.decode(errors="replace") if isinstance(item, bytes) else item


def _check_against(schema: defs.OpSchema, node: Node, attributes: Mapping[str, Any]) -> None:
    known = schema.attributes
    faults = [f"has no attribute {name!r}" for name in attributes if name not in known]
    faults += [
        f"needs the attribute {name!r}"
        for name, entry in known.items()
        if entry.required and name not in attributes
    ]
    if not schema.min_input <= len(node.inputs) <= schema.max_input:
        faults.append(f"cannot have {len(node.inputs)} inputs")
    if not 1 <= len(node.outputs) <= schema.max_output:
        faults.append(f"cannot have {len(node.outputs)} outputs")
    if faults:
        raise ModelError(f"node {node.name!r}: {schema.name}-{schema.since_version} {faults[0]}")


def _with_captures(node: Node, op: OnnxNode) -> Node:
    """What its subgraphs read from outside becomes the last inputs of them and of the node."""
    graphs = {key: item for key, item in op.attributes.items() if isinstance(item, Graph)}
    if not graphs:
        return evolve(node, op=op)
    free = {key: _free_names(graph) for key, graph in graphs.items()}
    captures = tuple(dict.fromkeys(name for names in free.values() for name in names))
    for key, graph in graphs.items():
        # A name that only another subgraph captures may mean something else in this one.
        extra = _untyped(name if name in free[key] else "" for name in captures)
        graphs[key] = evolve(graph, inputs=graph.inputs + extra)
    op = evolve(op, attributes={**op.attributes, **graphs, "captures": len(captures)})
    return evolve(node, op=op, inputs=node.inputs + captures)


@frozen(eq=False)
class TypedFunction(Op):
    """An operator that ONNX defines by a function body which depends on its inputs' types."""

    node: OnnxNode
    schema: defs.OpSchema
    opset: int
    wanted: tuple[bool, ...]

    def expand(self, *inputs: Value | None) -> Sequence[Value]:
        function = self._function(inputs)
        names = tuple(f"in{n}" if value else "" for n, value in enumerate(inputs))
        outputs = tuple(f"out{n}" for n in range(sum(self.wanted)))
        importer, body = _Importer(TensorStore()), _Body()
        slots = iter(outputs)
        results = tuple(next(slots) if wanted else "" for wanted in self.wanted)
        if len(function.output) < len(results):
            results = outputs
        # A body's signature may leave out the inputs that the node does.
        given = names if len(function.input) >= len(names) else tuple(filter(None, names))
        call = Node(self.node, given, results, self.node.op_type)
        importer.call(function, call, _Scope({"": self.opset}), body)
        importer.refuse_unsupported()
        values = iter(inline(body.finish(names, outputs, function.name), inputs))
        return [next(values) if wanted else constant(0) for wanted in self.wanted]

    def _function(self, inputs: Sequence[Value | None]) -> FunctionProto:
        node = NodeProto(op_type=self.schema.name, domain=self.schema.domain)
        node.input.extend(f"in{n}" if value else "" for n, value in enumerate(inputs))
        node.output.extend(f"out{n}" if wanted else "" for n, wanted in enumerate(self.wanted))
        for name, item in self.node.attributes.items():
            kind: Any = int(self.schema.attributes[name].type)
            node.attribute.append(helper.make_attribute(name, item, attr_type=kind))
        types = [
            helper.make_tensor_type_proto(
                helper.np_dtype_to_tensor_dtype(value.dtype),
                [extent if isinstance(extent, int) else None for extent in value.shape],
            ).SerializeToString()
            if value
            else b""
            for value in inputs
        ]
        build = self.schema.get_context_dependent_function_with_opset_version  # type: ignore[attr-defined]
        function = FunctionProto.FromString(build(self.opset, node.SerializeToString(), types))
        if not function.node:
            raise ModelError(f"ONNX defines no {self.schema.name} for {inputs}")
        return function
