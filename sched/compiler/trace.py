"""Expands a graph's nodes into primitive calls on typed values."""

from collections.abc import Mapping

from clsched.errors import ModelError, blame
from clsched.graph import Graph, Node, Undecided, Value, label_calls
from clsched.ops.subgraph import UNTYPED
from clsched.tensor import DType, TensorSpec


def trace(graph: Graph, inputs: Mapping[str, Value]) -> dict[str, Value]:
    """The graph's outputs. Raises `Undecided` at the first node that needs run-time contents."""
    values = {**graph.constants, **inputs}
    for index, node in enumerate(graph.nodes):
        try:
            with blame(node.name):
                _trace_node(node, values)
        except Undecided as undecided:
            undecided.node = index
            raise
    if missing := [spec.name for spec in graph.outputs if spec.name not in values]:
        raise ModelError(f"no node computes the output {missing[0]!r}")
    return {spec.name: values[spec.name] for spec in graph.outputs}


def check_output(spec: TensorSpec, dtype: DType) -> None:
    if dtype == UNTYPED:
        raise ModelError(f"the output {spec.name!r} is no tensor, and only those can leave a model")
    if spec.dtype not in (dtype, UNTYPED):
        raise ModelError(f"the output {spec.name!r} is declared as {spec.dtype}, but it is {dtype}")


def _trace_node(node: Node, values: dict[str, Value]) -> None:
    if missing := [name for name in node.inputs if name and name not in values]:
        raise ModelError(f"nothing before it computes its input {missing[0]!r}")
    results = tuple(node.op.expand(*(values[name] if name else None for name in node.inputs)))
    if any(node.outputs[len(results) :]):
        raise ModelError(f"it has {len(results)} outputs, not {len(node.outputs)}")
    label_calls(results, node.name or type(node.op).__name__)
    values.update(zip(node.outputs, results, strict=False))
