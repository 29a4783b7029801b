"""What ONNX says about each operator. tools/write_tables.py takes it from the onnx package."""

import functools
import json
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from attrs import frozen

from clsched.errors import ModelError
from clsched.graph import Graph, Node, Value

NEWEST_OPSET = 29
"""An operator that changes after this opset is refused until its converter has been checked."""

_CLASSES = {"float": float, "int": int, "string": str, "graph": Graph}
_CLASSES |= {"tensor": Value, "sparse_tensor": Value}


@frozen
class Schema:
    since: int
    needed: tuple[int, ...]
    """The inputs that cannot be left out."""
    inputs: int
    outputs: int
    """The most of each."""
    attributes: Mapping[str, str]
    """The type of each."""
    defaults: Mapping[str, Any]
    required: tuple[str, ...]
    function: bool
    """Whether a function body defines the operator."""

    def check(self, node: Node, title: str, attributes: Mapping[str, Any]) -> None:
        faults = [f"needs the attribute {n!r}" for n in self.required if n not in attributes]
        for name, item in attributes.items():
            if name not in self.attributes:
                faults.append(f"has no attribute {name!r}")
            elif not _is_of(item, self.attributes[name]):
                faults.append(f"needs {self.attributes[name]} for {name!r}")
            elif name == "keepdims" and item not in (0, 1):  # Runtimes read others differently.
                faults.append("needs 0 or 1 for 'keepdims'")
        faults += [f"needs its input {n}" for n in self.needed if not any(node.inputs[n : n + 1])]
        if len(node.inputs) > self.inputs:
            faults.append(f"cannot have {len(node.inputs)} inputs")
        if not 1 <= len(node.outputs) <= self.outputs:
            faults.append(f"cannot have {len(node.outputs)} outputs")
        if faults:
            raise ModelError(f"node {node.name!r}: {title} {faults[0]}")


def _is_of(item: object, kind: str) -> bool:
    if kind.endswith("s"):
        return isinstance(item, tuple) and all(_is_of(part, kind[:-1]) for part in item[:1])
    return isinstance(item, _CLASSES.get(kind, object))


def _frozen(item: Any) -> Any:
    if isinstance(item, dict):
        return {key: _frozen(part) for key, part in item.items()}
    return tuple(item) if isinstance(item, list) else item


@functools.cache
def all_schemas() -> dict[str, list[Schema]]:
    """By "Operator" or "domain::Operator", oldest first, less versions that only add types."""
    table: dict[str, list[Schema]] = {}
    for line in (files(__package__) / "schemas.jsonl").read_text("utf-8").splitlines():
        name, *fields = map(_frozen, json.loads(line))
        table.setdefault(name, []).append(Schema(*fields))
    return table


def find_schema(name: str, opset: int) -> Schema | None:
    versions = [schema for schema in all_schemas().get(name, ()) if schema.since <= opset]
    if not versions or (opset > NEWEST_OPSET and not _unchanged(name, opset)):
        return None
    return versions[-1]


def _unchanged(name: str, opset: int) -> bool:
    """Whether an installed onnx package that is newer than the table vouches for it."""
    from onnx import defs

    if "::" in name or opset > defs.onnx_opset_version() or not defs.has(name, opset):
        return False
    return defs.get_schema(name, opset).since_version <= NEWEST_OPSET
