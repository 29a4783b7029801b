"""Graphs within graphs."""

from collections.abc import Iterable, Sequence

import numpy as np

from clsched.errors import ModelError, blame
from clsched.graph import Graph, Node, Value, label_calls

UNTYPED = np.dtype(object)
"""The dtype of an input or output that is no tensor, or has no declared type."""


def needed_nodes(nodes: Sequence[Node], outputs: Iterable[str]) -> list[Node]:
    """Those of the sorted nodes that the outputs depend on."""
    needed, kept = set(outputs) - {""}, []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed.update(filter(None, node.inputs))
    return kept[::-1]


def inline(graph: Graph, inputs: Sequence[Value | None], *, named: bool = False) -> list[Value]:
    """Trace a subgraph as a part of the node that holds it, unless its own nodes are `named`."""
    if len(inputs) != len(graph.inputs):
        raise ModelError(f"its subgraph takes {len(graph.inputs)} inputs, not {len(inputs)}")
    given = zip(graph.inputs, inputs, strict=True)
    values = {**graph.constants, **{spec.name: value for spec, value in given if value}}
    for node in graph.nodes:
        with blame(node.name):
            results = node.op.expand(*(values[name] if name else None for name in node.inputs))
        if named:
            label_calls(results, node.name)
        values.update(zip(node.outputs, results, strict=False))
    return [values[spec.name] for spec in graph.outputs]
