"""ONNX Runtime's operators for decoders, in which each sample is at a position of its own."""

from collections.abc import Sequence

from attrs import evolve

from clsched.errors import ModelError, ShapeError
from clsched.extent import Extent, larger, smaller
from clsched.graph import Value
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
from clsched.ops.views import Concat, Reshape, Take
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
    **dict.fromkeys(("num_heads", "kv_num_heads", "scale", "qk_norm_epsilon")),
    **dict.fromkeys(("do_rotary", "rotary_interleaved", "softcap"), 0),
    **dict.fromkeys(("kv_cache_bit_width", "qk_output", "sliding_window_cache"), OFF),
    **dict.fromkeys(("k_quant_type", "v_quant_type"), Only(("NONE",))),
    causal=Only((1,)),
    smooth_softmax=Only((-1, 0)),
    local_window_size=-1,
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
) -> Sequence[Value]:
    """A sample's part of the cache is padded on the right."""
    q, k, v = _heads(node, query, key, value)
    batch, _, length, _ = q.shape
    (longest,) = total.extents()
    if k.shape[2] != length or longest < length:
        raise ShapeError(f"{length} queries and {k.shape[2]} keys do not suit a total of {longest}")
    cached = past_key.shape[2] if past_key else 0
    room = larger(longest, cached)

    starts, own_places = None, positions(length, 1, 2)
    if longest != length:  # Otherwise it is a first prompt, which ignores the cache.
        lengths = apply("add", Reshape((batch, 1))(Cast(INT64)(last_places)), 1)
        checked = Within(length, smaller(room, cached + length), "a sequence's length")(lengths)
        starts = apply("sub", checked, length)
        own_places = apply("add", starts, own_places)
    if node["do_rotary"] == 1:
        if cos is None or sin is None:
            raise ModelError("do_rotary needs cosines and sines")
        at = places or own_places
        if places and starts is None:  # The operator then reads only the very first position.
            at = apply("add", Take(1, 0, 1)(Take(0, 0, 1)(places)), own_places)
        q, k = (_turned(node, x, at, cos, sin, "rotary_interleaved") for x in (q, k))
    if starts is None:
        present = resized_with_zeros(k, 2, room), resized_with_zeros(v, 2, room)
    else:
        k, v = present = _written(past_key, k, starts, room), _written(past_value, v, starts, room)

    keys = k.shape[2]
    rows = Reshape((own_places.shape[0], 1, length, 1))(own_places)
    behind = apply("sub", rows, positions(keys, 3, 4))
    masks = [resized_with_zeros(addend, 3, keys)] if addend else []
    if starts is not None:
        masks.append(apply("less_equal", 0, behind))
    if node["local_window_size"] >= 0:
        masks.append(apply("less", behind, node["local_window_size"]))
    cap = node["softcap"] if node["softcap"] > 0 else None
    attention = Attention(node["scale"] or None, keys - length, cap=cap)
    return [merge_heads(attention(q, k, v, *masks)), *present]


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
    batch, heads, length, depth = new.shape

    def rows(first: Extent, count: Extent, earlier: Value | int) -> Value:
        places = apply("add", positions(count, 2, 4), first)
        ahead = apply("sub", places, Reshape((batch, 1, 1, 1))(starts))
        taken = new
        if length != 1:
            nearest = apply("clip", ahead, 0, length - 1)
            taken = GatherAt((0, 1, None, 3), (batch, heads, count, depth))(new, nearest)
        later = apply("where", apply("less", ahead, length), taken, 0)
        return apply("where", apply("less", ahead, 0), earlier, later)

    cached = cache.shape[2] if cache else 0
    return Concat(2)(rows(0, cached, cache or 0), rows(cached, room - cached, 0))
