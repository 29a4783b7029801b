"""ONNX Runtime's operators for attention whose samples have caches of one length."""

from collections.abc import Sequence
from typing import Any

from clsched.errors import ModelError, ShapeError
from clsched.extent import Extent
from clsched.graph import Value, constant
from clsched.ops.attention import Attention
from clsched.ops.attention_onnx import merge_heads, split_heads
from clsched.ops.converter import OnnxNode
from clsched.ops.counting import positions
from clsched.ops.elementwise import Cast, apply
from clsched.ops.matmul import MatMul
from clsched.ops.microsoft_onnx import OFF, fused, plus
from clsched.ops.views import Concat, Reshape, Take, picked, stacked
from clsched.tensor import INT64

ATTENTION_SETTINGS: dict[str, Any] = {
    "num_heads": None,
    "scale": None,
    "unidirectional": 0,
    "mask_filter_value": -1e4,
    "do_rotary": OFF,
    "past_present_share_buffer": OFF,
}


def parts(x: Value, widths: Sequence[Extent]) -> list[Value]:
    """Cut along the last axis."""
    if x.shape[-1] != sum(widths):
        raise ShapeError(f"{x.shape} does not hold a query, a key and a value of {widths}")
    return [Take(x.rank - 1, sum(widths[:n]), width)(x) for n, width in enumerate(widths)]


def _attended(
    node: OnnxNode,
    heads: Sequence[Value],
    past: Extent,
    mask: Value | None,
    addend: Value | None,
) -> Value:
    """With the heads merged. The keys and values include the `past` ones."""
    q, k, v = heads
    masks = [addend] if addend else []
    if mask is not None:
        fill = constant(node["mask_filter_value"], q.dtype)
        masks.append(apply("where", _hidden_keys(mask, q.shape[0], k.shape[2]), fill, 0))
    causal = past if node["unidirectional"] and q.shape[2] != 1 else None
    return merge_heads(Attention(node["scale"] or None, causal)(q, k, v, *masks))


def _hidden_keys(mask: Value, batch: Extent, keys: Extent) -> Value:
    """From each sample's end and perhaps its start, or from a zero for each hidden key or pair."""
    if mask.rank == 1 and mask.size in (batch, 2 * batch):
        ends, *starts = (
            Reshape((batch, 1, 1, 1))(Take(0, n * batch, batch)(Cast(INT64)(mask)))
            for n in range(1 if mask.size == batch else 2)
        )
        columns = positions(keys, 0, 1)
        late = apply("less_equal", ends, columns)
        return apply("or", late, apply("less", columns, *starts)) if starts else late
    if mask.rank not in (2, 3):
        raise ShapeError(f"a mask of the shape {mask.shape} is not supported")
    rows = mask.shape[1] if mask.rank == 3 else 1
    return apply("less_equal", Reshape((mask.shape[0], 1, rows, mask.shape[-1]))(mask), 0)


def self_attention(
    node: OnnxNode, projected: Value, mask: Value | None, past: Value | None, addend: Value | None
) -> Sequence[Value]:
    """The result, and the keys and values stacked, as `past` has the earlier ones."""
    widths = node.get("qkv_hidden_sizes") or (projected.shape[2] // 3,) * 3
    q, k, v = (split_heads(x, node["num_heads"]) for x in parts(projected, widths))
    if past is None and node.output_count == 1:
        return [_attended(node, (q, k, v), 0, mask, addend)]
    present = stacked((k, v), 0)
    present = Concat(3)(past, present) if past else present
    k, v = picked(present, 0, 0), picked(present, 0, 1)
    return [_attended(node, (q, k, v), past.shape[3] if past else 0, mask, addend), present]


@fused("Attention", qkv_hidden_sizes=None, **ATTENTION_SETTINGS)
def _attention(
    node: OnnxNode,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    addend: Value | None = None,
) -> Sequence[Value]:
    return self_attention(node, plus(MatMul()(x, weights), bias), mask, past, addend)


@fused("MultiHeadAttention", **ATTENTION_SETTINGS)
def _multi_head_attention(
    node: OnnxNode,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    addend: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
) -> Sequence[Value]:
    if key is None or value is None:
        raise ModelError("packed queries, keys and values are not supported")
    operands = [query, key, value]
    if bias is not None:
        width = query.shape[2]
        biases = parts(bias, (width, width, bias.size - 2 * width))
        # Keys and values that come in heads are a cache, and have had their biases.
        operands = [x if x.rank == 4 else plus(x, b) for x, b in zip(operands, biases, strict=True)]
    q, k, v = (split_heads(x, node["num_heads"]) for x in operands)
    past: Extent = 0
    if past_key and past_value and key.rank == 3:
        past, k, v = past_key.shape[2], Concat(2)(past_key, k), Concat(2)(past_value, v)
    elif past_key or past_value:
        raise ModelError("past_key needs past_value, and a key of three dimensions")
    return [_attended(node, (q, k, v), past, mask, addend), k, v]
