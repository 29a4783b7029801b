"""What ONNX says about each operator."""

from __future__ import annotations

import functools

from onnx import defs

from clsched.ops.converter import CONVERTERS, import_converters

OLDEST_OPSET = 11
"""Converters know the operators as they are from this opset on."""
NEWEST_OPSET = 29
"""An operator that changes after this opset is refused until its converter has been checked."""


@functools.cache
def find_schema(domain: str, op_type: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, opset, domain)
    except (defs.SchemaError, TypeError):
        return None


def qualified(domain: str, op_type: str) -> str:
    return f"{domain}::{op_type}" if domain else op_type


def has_converter(domain: str, op_type: str) -> bool:
    import_converters()
    return qualified(domain, op_type) in CONVERTERS


def body_opset(schema: defs.OpSchema, opset: int) -> int | None:
    """The opset of the function body that defines an operator for a model, if it has one."""
    versions: list[int] = schema.all_function_opset_versions  # type: ignore[attr-defined]
    return max((v for v in versions if v <= opset), default=min(versions, default=None))
