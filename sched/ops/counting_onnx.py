"""ONNX's operators that make tensors out of attributes and shapes."""

import math

import numpy as np

from clsched.ctype import computed_dtype
from clsched.errors import ModelError
from clsched.extent import ceil_div
from clsched.graph import Value, constant
from clsched.ops.converter import OnnxNode, converts
from clsched.ops.counting import Count, from_extents
from clsched.ops.elementwise import Cast, apply
from clsched.ops.views import Expand, Reshape
from clsched.tensor import FLOAT32, INT64, MAX_ELEMENTS


@converts("Constant")
def _constant(node: OnnxNode) -> Value:
    if len(node.attributes) != 1:
        raise ModelError(f"a Constant has one value, not {len(node.attributes)}")
    ((name, item),) = node.attributes.items()
    if "string" in name:
        raise ModelError("string tensors are not supported")
    return item if isinstance(item, Value) else constant(item, INT64 if "int" in name else FLOAT32)


@converts("ConstantOfShape")
def _constant_of_shape(node: OnnxNode, shape: Value) -> Value:
    return Expand(shape.extents())(Reshape(())(node.get("value") or constant(0, FLOAT32)))


@converts("Shape")
def _shape(node: OnnxNode, source: Value) -> Value:
    return from_extents(np.array(source.shape[node.get("start") : node.get("end")], object))


@converts("Size")
def _size(node: OnnxNode, source: Value) -> Value:
    return from_extents(np.array(source.size, object))


@converts("Range")
def _range(node: OnnxNode, start: Value, limit: Value, delta: Value) -> Value:
    step = delta.array().item()
    if step == 0:
        raise ModelError("a range's delta is 0")
    whole = [_whole(value) for value in (start, limit)]
    if whole[0] and whole[1] and step == int(step):
        (first,), (last,) = whole[0].extents(), whole[1].extents()
        length = ceil_div(last - first if step > 0 else first - last, abs(int(step)))
        length = length if length > 0 else 0
        if all(-MAX_ELEMENTS < n < MAX_ELEMENTS for n in (first, last, step, last - first)):
            dtype = start.dtype if start.dtype.kind == "i" else INT64
            return Cast(start.dtype)(Count(length, first, int(step), dtype)())
    else:
        steps = (limit.array().item() - start.array().item()) / step
        if not math.isfinite(steps):
            raise ModelError("a range's bounds are not finite")
        length = max(math.ceil(steps), 0)
    wide = Cast(computed_dtype(start.dtype))
    offsets = apply("mul", wide(Count(length)()), wide(Reshape(())(delta)))
    return Cast(start.dtype)(apply("add", offsets, wide(Reshape(())(start))))


def _whole(bound: Value) -> Value | None:
    """A range's bound as an integer, if it is one. Exporters cast extents to float."""
    if bound.dtype.kind == "i":
        return bound
    if bound.call and isinstance(bound.call.op, Cast) and bound.call.inputs[0].dtype.kind == "i":
        return bound.call.inputs[0]
    number = float(bound.array().item())
    return constant(number, INT64) if number.is_integer() and abs(number) < 2**24 else None
