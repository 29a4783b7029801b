"""The function bodies with which the onnx package defines some operators by others."""

from collections.abc import Sequence
from typing import Any

import onnx

from clsched.errors import ModelError
from clsched.graph import Value
from clsched.onnx.messages import FunctionProto
from clsched.onnx.wire import decode
from clsched.ops.converter import OnnxNode


def _definition(node: OnnxNode) -> tuple[Any, int]:
    """The schema, and the opset of the body that suits the node's."""
    domain, _, op_type = node.op_type.rpartition("::")
    if node.opset > onnx.defs.onnx_opset_version() or not onnx.defs.has(op_type, domain):
        raise ModelError(f"{node.op_type} in opset {node.opset} needs a newer onnx package")
    schema: Any = onnx.defs.get_schema(op_type, node.opset, domain)
    versions = schema.all_function_opset_versions
    return schema, max((v for v in versions if v <= node.opset), default=min(versions))


def fixed_body(node: OnnxNode) -> FunctionProto | None:
    """None if the body depends on the types of the inputs."""
    schema, version = _definition(node)
    if version not in schema.function_opset_versions:
        return None
    return decode(FunctionProto, memoryview(schema.get_function_with_opset_version(version)))


def typed_body(
    node: OnnxNode, inputs: Sequence[Value | None], wanted: Sequence[bool]
) -> FunctionProto:
    schema, version = _definition(node)
    call = onnx.NodeProto(op_type=schema.name, domain=schema.domain)
    call.input.extend(f"in{n}" if value else "" for n, value in enumerate(inputs))
    call.output.extend(f"out{n}" if used else "" for n, used in enumerate(wanted))
    for name, item in node.attributes.items():
        if name == "captures" or not isinstance(item, int | float | str | tuple):
            raise ModelError(f"{schema.name} with the attribute {name!r} is not supported")
        kind: Any = int(schema.attributes[name].type)
        call.attribute.append(onnx.helper.make_attribute(name, item, attr_type=kind))
    types = [_type(value).SerializeToString() if value else b"" for value in inputs]
    build = schema.get_context_dependent_function_with_opset_version
    function = decode(FunctionProto, memoryview(build(version, call.SerializeToString(), types)))
    if not function.node:
        raise ModelError(f"ONNX defines no {schema.name} for {list(inputs)}")
    return function


def _type(value: Value) -> onnx.TypeProto:
    shape = [extent if isinstance(extent, int) else None for extent in value.shape]
    kind = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    return onnx.helper.make_tensor_type_proto(kind, shape)
