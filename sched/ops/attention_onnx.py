"""ONNX's Attention and RotaryEmbedding."""

import math
from collections.abc import Sequence

import numpy as np

from clsched.ctype import computed_dtype
from clsched.errors import ModelError, ShapeError
from clsched.extent import Extent
from clsched.graph import Value, constant
from clsched.ops.attention import Attention, rotated
from clsched.ops.converter import OnnxNode, converts
from clsched.ops.counting import Count, from_extents
from clsched.ops.elementwise import Cast, apply
from clsched.ops.gather import Gather
from clsched.ops.matmul import MatMul
from clsched.ops.reduce import Reduce
from clsched.ops.softmax import Softmax
from clsched.ops.views import Concat, Expand, Reshape, Take, Transpose
from clsched.tensor import BOOL

_SWAP_HEADS = Transpose((0, 2, 1, 3))


def split_heads(x: Value, heads: int | None) -> Value:
    """(batch, heads, length, depth), from that or from (batch, length, heads * depth)."""
    if x.rank == 4:
        return x
    if x.rank != 3 or not heads:
        raise ShapeError(f"{x.shape} needs 4 dimensions, or 3 and a number of heads")
    return _SWAP_HEADS(Reshape((*x.shape[:2], heads, x.shape[2] // heads))(x))


def merge_heads(x: Value, like: Value | None = None) -> Value:
    batch, heads, length, depth = x.shape
    if like and like.rank == 4:
        return x
    return Reshape((batch, length, heads * depth))(_SWAP_HEADS(x))


@converts("Attention")
def _attention(
    node: OnnxNode,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
) -> Sequence[Value]:
    q = split_heads(query, node.get("q_num_heads"))
    k, v = (split_heads(x, node.get("kv_num_heads")) for x in (key, value))
    past: Extent = 0
    if past_key is not None and past_value is not None and lengths is None:
        past, k, v = past_key.shape[2], Concat(2)(past_key, k), Concat(2)(past_value, v)
    elif past_key is not None or past_value is not None:
        raise ModelError("past_key needs past_value, and excludes nonpad_kv_seqlen")

    masks = [] if mask is None else [_padded(mask, k.shape[2], q)]
    softcap = node.get("softcap", 0)
    whole = node.output_count < 4
    causal = past if node.get("is_causal") and whole and lengths is None else None
    masks += _position_masks(node, q.shape[2], k.shape[2], past, lengths, causal is None)
    scale = node.get("scale", 1 / math.sqrt(int(q.shape[3])))
    if whole:
        op = Attention(scale, causal, zeroed="masked", cap=softcap if softcap > 0 else None)
        result = op(q, k, Cast(q.dtype)(v), *masks)
        return [merge_heads(result, query), k, v]
    result, *stages = _in_stages(q, k, v, masks, scale, softcap)
    return [merge_heads(result, query), k, v, stages[node.get("qk_matmul_output_mode", 0)]]


def _padded(mask: Value, keys: Extent, q: Value) -> Value:
    """A short mask hides the keys past its end."""
    mask = mask if mask.dtype == BOOL else Cast(q.dtype)(mask)
    if not mask.rank or mask.shape[-1] >= keys:
        return mask
    hidden = constant(False if mask.dtype == BOOL else -math.inf, mask.dtype)
    return Concat(-1)(mask, Expand((*mask.shape[:-1], keys - mask.shape[-1]))(hidden))


def _position_masks(
    node: OnnxNode, queries: Extent, keys: Extent, past: Extent, lengths: Value | None, causal: bool
) -> list[Value]:
    """One mask, or none, for causality, the sliding window and the cache's unused end."""
    columns, conditions = Count(keys)(), []
    start = from_extents(np.array(past, object))
    if lengths is not None:
        lengths = Reshape((lengths.size, 1, 1, 1))(lengths)
        start = apply("sub", lengths, queries)
        conditions.append(apply("less", columns, lengths))
    ahead = apply("sub", columns, apply("add", Reshape((queries, 1))(Count(queries)()), start))
    if causal and node.get("is_causal"):
        conditions.append(apply("less_equal", ahead, 0))
    if (left := node.get("left_window_size", -1)) >= 0:
        conditions.append(apply("less_equal", -left, ahead))
    if (right := node.get("right_window_size", -1)) >= 0:
        conditions.append(apply("less_equal", ahead, right))
    while len(conditions) > 1:
        conditions.append(apply("and", conditions.pop(), conditions.pop()))
    return conditions


def _in_stages(
    q: Value, k: Value, v: Value, masks: Sequence[Value], scale: float, softcap: float
) -> list[Value]:
    """The result, and the scores as they are scaled, capped, masked and normalised."""
    wide = Cast(computed_dtype(q.dtype))

    def repeated(x: Value) -> Value:
        batch, heads, *matrix = x.shape
        copies = Expand((q.shape[1] // heads, 1, 1))(Reshape((batch, heads, 1, *matrix))(wide(x)))
        return Reshape((batch, q.shape[1], *matrix))(copies)

    scaled = capped = apply("mul", MatMul()(wide(q), Transpose((0, 1, 3, 2))(repeated(k))), scale)
    if softcap > 0:
        capped = apply("mul", apply("tanh", apply("div", scaled, softcap)), softcap)
    masked = capped
    for mask in masks:
        if mask.dtype == BOOL:
            masked = apply("where", mask, masked, -math.inf)
        else:
            masked = apply("add", masked, wide(mask))
    hidden = apply("equal", Reduce("max", (-1,), keepdims=True)(masked), -math.inf)
    weights = apply("where", hidden, 0, Softmax()(masked))
    stages = (MatMul()(weights, repeated(v)), scaled, capped, masked, weights)
    return [Cast(q.dtype)(stage) for stage in stages]


@converts("RotaryEmbedding")
def _rotary_embedding(
    node: OnnxNode, source: Value, cos: Value, sin: Value, positions: Value | None = None
) -> Value:
    x = split_heads(source, node.get("num_heads"))
    *outer, depth = x.shape
    half = (node.get("rotary_embedding_dim") or depth) // 2
    axis, pairs = (-1, (half, 2)) if node.get("interleaved") else (-2, (2, half))

    def angles(table: Value) -> Value:
        table = table if positions is None else Gather()(table, positions)
        if table.rank != 3 or table.shape[2] != half:
            raise ShapeError(f"the angles {table.shape} do not suit {half} pairs")
        spread = (half, 1) if axis == -1 else (1, half)
        return Reshape((table.shape[0], 1, table.shape[1], *spread))(table)

    paired = Reshape((*outer, *pairs))(Take(3, 0, 2 * half)(x))
    result = Reshape((*outer, 2 * half))(rotated(paired, angles(cos), angles(sin), axis))
    if depth != 2 * half:
        result = Concat(3)(result, Take(3, 2 * half, depth - 2 * half)(x))
    return merge_heads(result, source)
