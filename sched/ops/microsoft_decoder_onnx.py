"""ONNX Runtime's operators for decoders, in which each sample is at a position of its own."""

from collections.abc import Sequence

import numpy as np
from attrs import evolve

from clsched.errors import ModelError, ShapeError
from clsched.extent import Extent, larger, smaller
from clsched.graph import Value, constant
from clsched.ops.attention import Attention
from clsched.ops.attention_onnx import merge_heads, split_heads
from clsched.ops.bounds import Within
from clsched.ops.converter import OnnxNode
from clsched.ops.counting import positions
from clsched.ops.elementwise import Cast, apply
from clsched.ops.indexed import GatherAt
from clsched.ops.microsoft_attention_onnx import parts
from clsched.ops.microsoft_onnx import OFF, Only, fused, standard
from clsched.ops.pad import resized_with_zeros
from clsched.ops.views import Concat, Expand, Reshape, Take
from clsched.tensor import INT64


def _turned(node: OnnxNode, x: Value, places: Value, cos: Value, sin: Value, pairs: str) -> Value:
    """Heads, as far as the tables reach. `pairs` names the attribute that interleaves them."""
    settings = {"interleaved": node[pairs], "rotary_embedding_dim": 2 * cos.shape[1]}
    checked = Within(0, cos.shape[0] - 1, "a token's position")(places)
    return standard("RotaryEmbedding", evolve(node, attributes=settings))(x, cos, sin, checked)


@fused(
    "RotaryEmbedding",
    **dict.fromkeys(("interleaved", "num_heads", "rotary_embedding_dim"), 0),
    is_packed_batching=OFF,
    scale=Only((1,)),
)
def _rotary_embedding(node: OnnxNode, x: Value, places: Value, *tables: Value) -> Value:
    """A lone position is that of the first token."""
    if places.rank < 2:
        places = apply("add", Reshape(())(places), positions(x.shape[-2], 1, 2))
    if turned := node["rotary_embedding_dim"]:
        tables = tuple(map(Take(1, 0, turned // 2), tables))
    cos, sin = tables
    heads = split_heads(x, node["num_heads"] if turned else int(x.shape[-1] // cos.shape[1] // 2))
    return merge_heads(_turned(node, heads, places, cos, sin, "interleaved"), x)


@fused(
    "GroupQueryAttention",
    **dict.fromkeys(("num_heads", "kv_num_heads", "scale", "q_norm_epsilon", "k_norm_epsilon")),
    **dict.fromkeys(("do_rotary", "rotary_interleaved", "softcap", "sliding_window_cache"), 0),
    **dict.fromkeys(("kv_cache_bit_width", "qk_output"), OFF),
    **dict.fromkeys(("k_quant_type", "v_quant_type"), Only(("NONE",))),
    causal=Only((1,)),
    smooth_softmax=Only((-1, 0)),
    local_window_size=-1,
    qk_norm_epsilon=1e-6,
)
def _group_query_attention(
    node: OnnxNode,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_places: Value,
    total: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    places: Value | None = None,
    addend: Value | None = None,
    sinks: Value | None = None,
    key_scale: Value | None = None,
    value_scale: Value | None = None,
    query_norm: Value | None = None,
    key_norm: Value | None = None,
) -> Sequence[Value]:
    """A sample's part of the cache is padded on the right."""
    if sinks or key_scale or value_scale:
        raise ModelError("sinks and quantised caches are not supported")
    q, k, v = _heads(node, query, key, value)
    q, k = _normalized(node, q, query_norm, "q"), _normalized(node, k, key_norm, "k")
    batch, _, length, _ = q.shape
    (longest,) = total.extents()
    if k.shape[2] != length or longest < length:
        raise ShapeError(f"{length} queries and {k.shape[2]} keys do not suit a total of {longest}")
    cached = past_key.shape[2] if past_key else 0
    slides, window = node["sliding_window_cache"], node["local_window_size"]
    if window == 0:
        raise ModelError("a local_window_size of 0 leaves no key")
    if slides and (addend or not 0 < window <= cached):
        raise ShapeError(f"a sliding cache must hold its window of {window}, and takes no bias")
    room = cached + length if slides else larger(longest, cached)

    first = longest == length  # A first prompt ignores the cache, and may itself be padded.
    most = longest if slides or first else smaller(room, cached + length)
    ends = apply("add", Reshape((batch, 1, 1, 1))(Cast(INT64)(last_places)), 1)
    ends = Within(1 if first else length, most, "a sequence's length")(ends)
    starts = constant(np.zeros((1, 1, 1, 1), INT64)) if first else apply("sub", ends, length)
    steps = positions(length, 2, 4)
    if node["do_rotary"] == 1:
        if cos is None or sin is None:
            raise ModelError("do_rotary needs cosines and sines")
        at = places or Reshape((starts.shape[0], length))(apply("add", starts, steps))
        if places and first:  # The operator then reads only the very first position.
            at = apply("add", Take(1, 0, 1)(Take(0, 0, 1)(places)), positions(length, 1, 2))
        q, k = (_turned(node, x, at, cos, sin, "rotary_interleaved") for x in (q, k))

    if slides:  # From here on, positions count from the oldest row in the cache.
        gone = _evicted(starts, cached, window)
        starts, shift = (apply("sub", x, gone) for x in (starts, _evicted(ends, cached, window)))
    if not first:
        k, v = _written(past_key, k, starts, room), _written(past_value, v, starts, room)
    keys = k.shape[2]
    if slides:
        kept = apply("add", shift, positions(cached, 2, 4))
        present = [_rows(x, kept) for x in (k, v)]
    else:
        present = [resized_with_zeros(x, 2, room) for x in (k, v)]

    # Padding sees the keys that the last token does.
    latest = apply("min", apply("add", starts, steps), apply("sub", ends, 1))
    behind = apply("sub", latest, positions(keys, 3, 4))
    masks = [resized_with_zeros(addend, 3, keys)] if addend else []
    masks.append(apply("less_equal", 0, behind))
    masks += [apply("less", behind, window)] if window >= 0 else []
    cap = node["softcap"] if node["softcap"] > 0 else None
    attention = Attention(node["scale"] or None, keys - length, cap=cap)
    return [merge_heads(attention(q, k, v, *masks)), *present]


def _normalized(node: OnnxNode, x: Value, scale: Value | None, letter: str) -> Value:
    settings = {"epsilon": node[f"{letter}_norm_epsilon"] or node["qk_norm_epsilon"]}
    return standard("RMSNormalization", evolve(node, attributes=settings))(x, scale) if scale else x


def _evicted(lengths: Value, capacity: Extent, window: int) -> Value:
    """The tokens that have left a sliding cache. When it is full, all but the window go at once."""
    group = capacity - window + 1
    beyond = apply("max", apply("sub", lengths, window), 0)
    return apply("mul", apply("div", beyond, group), group)


def _rows(x: Value, places: Value) -> Value:
    """Each sample's rows at its own places, or at the nearest that there are."""
    batch, heads, length, depth = x.shape
    if length == 1:
        return Expand((batch, heads, places.shape[2], depth))(x)
    nearest = apply("clip", places, 0, length - 1)
    return GatherAt((0, 1, None, 3), (batch, heads, places.shape[2], depth))(x, nearest)


def _heads(node: OnnxNode, query: Value, key: Value | None, value: Value | None) -> list[Value]:
    """Without keys and values of their own, those follow the queries."""
    counts = (node["num_heads"], node["kv_num_heads"], node["kv_num_heads"])
    if key and value:
        operands = [query, key, value]
    else:
        operands = parts(query, [query.shape[2] // sum(counts) * count for count in counts])
    return list(map(split_heads, operands, counts, strict=True))


def _written(cache: Value | None, new: Value, starts: Value, room: Extent) -> Value:
    """`room` rows for each sample: the cache's before its start, the new ones, and then zeros."""

    def rows(first: Extent, count: Extent, earlier: Value | int) -> Value:
        ahead = apply("sub", apply("add", positions(count, 2, 4), first), starts)
        later = apply("where", apply("less", ahead, new.shape[2]), _rows(new, ahead), 0)
        return apply("where", apply("less", ahead, 0), earlier, later)

    cached = cache.shape[2] if cache else 0
    return Concat(2)(rows(0, cached, cache or 0), rows(cached, room - cached, 0))
