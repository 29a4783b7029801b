"""Operators from before opset 11, restated as they are in it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from attrs import evolve, frozen

from clsched.graph import Op, Value, constant
from clsched.onnx.schemas import find_schema
from clsched.ops.converter import OnnxNode
from clsched.tensor import INT64

BASE_OPSET = 11
OLDEST_OPSET = 7
"""Before this one, only operators that did not change up to it are taken."""
ANTICIPATED = {"LayerNormalization": 17}
"""ONNX Runtime writes these into models of any opset. They mean what they do from this one on."""

_MOVED: dict[str, tuple[int, dict[str, Any]]] = {
    "Clip": (11, {"min": None, "max": None}),
    "Pad": (11, {"pads": INT64, "value": None}),
    "Slice": (10, {"starts": INT64, "ends": INT64, "axes": INT64}),
    "TopK": (10, {"k": INT64}),
}
"""Attributes that became inputs in some opset, with their dtypes. None is the first input's."""

_CHANGED = {"OneHot": 11, "Scan": 9}
"""Operators that meant something else before some opset."""


def current_form(node: OnnxNode) -> Op | None:
    """For a node of the default domain with its defaults filled in. None if it has none."""
    name, opset = node.op_type, node.opset
    if opset < _CHANGED.get(name, 0) or node.get("spatial") == 0:
        return None
    if opset < OLDEST_OPSET and find_schema(name, opset) != find_schema(name, OLDEST_OPSET):
        return None
    if name in ("Resize", "Upsample"):  # Their converters know the older forms.
        return node
    since, moved = _MOVED.get(name, (0, {}))
    moved = moved if opset < since else {}
    schema = find_schema(name, BASE_OPSET)
    assert schema is not None
    kept = {key: item for key, item in node.attributes.items() if key not in moved}
    current = evolve(node, opset=BASE_OPSET, attributes={**schema.defaults, **kept})
    inputs = tuple((node.get(key), dtype) for key, dtype in moved.items())
    return _WithInputs(current, inputs) if inputs else current


@frozen(eq=False)
class _WithInputs(Op):
    op: Op
    added: tuple[tuple[Any, Any], ...]

    def expand(self, *inputs: Value) -> Sequence[Value]:
        with np.errstate(over="ignore"):  # Clip's default bounds are beyond half precision.
            added = [
                None if item is None else constant(item, dtype or inputs[0].dtype)
                for item, dtype in self.added
            ]
        return self.op.expand(*inputs, *added)
