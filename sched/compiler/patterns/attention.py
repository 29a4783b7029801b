"""Attention and rotary embeddings, spelled out."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence

from attrs import evolve, frozen

from clsched.compiler.matching import either_way, operands, scalar, scaled
from clsched.compiler.patterns.views import reshaped_broadcast, transposed
from clsched.ctype import computed_dtype
from clsched.extent import Extent, same, same_shape
from clsched.graph import Call, Value
from clsched.ops.affine import affine
from clsched.ops.attention import Attention, rotated
from clsched.ops.elementwise import Cast, Elementwise, apply
from clsched.ops.matmul import LoopBatchMatMul
from clsched.ops.softmax import Softmax
from clsched.ops.views import Concat, Expand, Reshape, Take, Transpose
from clsched.tensor import BOOL, FLOAT32, Shape

_MAX_DEPTH = 256
"""Past this, the products dwarf the scores, and do better as products."""
_MAX_STEPS = 12
"""Between the two products, and between a product and its operand's scale."""
_SWALLOWS = -1e30
"""Adding this or less to a score gives that same number."""


@frozen(eq=False)
class _Mask:
    """`value` broadcasts to `shape`. It is added or, with a `fill`, true where scores stay."""

    value: Value
    shape: Shape
    fill: float | None = None


@frozen(eq=False)
class _Scores:
    product: Call
    scale: float = 1
    masks: tuple[_Mask, ...] = ()


def attention(call: Call, uses: Mapping[Value, int]) -> Value | None:
    """softmax(q @ k.T, scaled and masked) @ v, where nothing else reads the scores."""
    if not isinstance(call.op, LoopBatchMatMul) or computed_dtype(call.inputs[0].dtype) != FLOAT32:
        return None
    weights, v = call.inputs
    found = _softmax_input(weights, uses)
    scores = _scores(found[0], uses, _MAX_STEPS) if found else None
    if found is None or scores is None:
        return None
    q, k = scores.product.inputs
    depths = (q.shape[-1], v.shape[-1])
    if not all(isinstance(depth, int) and 0 < depth <= _MAX_DEPTH for depth in depths):
        return None
    if q.rank != k.rank or weights.rank != v.rank or q.dtype != v.dtype or weights.size == 0:
        return None

    (q, first), (k, second) = _unscaled(q, _MAX_STEPS), _unscaled(k, _MAX_STEPS)
    k = transposed(k, (*range(k.rank - 2), k.rank - 1, k.rank - 2))
    # Masks may have been applied under other batch axes. The finest serve them all.
    shape = max((weights.shape, *(mask.shape for mask in scores.masks)), key=len)
    q, k, v = (Reshape((*shape[:-2], *x.shape[-2:]))(x) for x in (q, k, v))
    shared = _ungrouped(k), _ungrouped(v)
    if same_shape(shared[0].shape[:-1], shared[1].shape[:-1]):
        k, v = shared
    masks, causal = _simplified(scores.masks)
    values = [reshaped_broadcast(mask.value, mask.shape, shape) for mask in masks]
    pairs = zip(masks, values, strict=True)
    if any(
        x is None or (mask.fill is None and x.dtype not in (q.dtype, FLOAT32)) for mask, x in pairs
    ):
        return None
    fills = [mask.fill for mask in masks if mask.fill is not None]
    op = Attention(scores.scale * first * second, causal, fills, "nan" if found[1] else None)
    return Reshape(call.outputs[0].shape)(op(q, k, v, *values))


def _relabelled(value: Value) -> Value | None:
    """The source of a cast between floats, or of a reshape that keeps each matrix."""
    if value.call is None or not isinstance(value.call.op, Cast | Reshape):
        return None
    source = value.call.inputs[0]
    matrices = same_shape(source.shape[-2:], value.shape[-2:])
    return source if matrices and computed_dtype(source.dtype) == FLOAT32 else None


def _softmax_input(value: Value, uses: Mapping[Value, int]) -> tuple[Value, bool] | None:
    """What the softmax behind the weights reads, and whether its NaNs become zeros."""
    readers, zeroed = 1, False
    for _ in range(_MAX_STEPS):
        if value.call is None or uses[value] > readers:
            return None
        op, choice, readers = value.call.op, operands(value, "where"), 1
        if isinstance(op, Softmax):
            return (value.call.inputs[0], zeroed) if op == Softmax(value.rank - 1) else None
        if choice and operands(choice[0], "is_nan") == choice[2:] and scalar(choice[1]) == 0:
            value, readers, zeroed = choice[2], 2, True
        elif source := _relabelled(value):
            value = source
        else:
            return None
    return None


def _scores(value: Value, uses: Mapping[Value, int], steps: int) -> _Scores | None:
    if value.call is None or uses[value] > 1 or not steps:
        return None
    if isinstance(value.call.op, LoopBatchMatMul):
        return _Scores(value.call)
    if source := _relabelled(value):
        return _scores(source, uses, steps - 1)
    if factor := scaled(value):
        found = _scores(factor[0], uses, steps - 1)
        return evolve(found, scale=found.scale * factor[1]) if found and not found.masks else None
    for source, mask in _maskings(value):
        if same_shape(source.shape, value.shape) and (found := _scores(source, uses, steps - 1)):
            return evolve(found, masks=(*found.masks, mask))
    return None


def _maskings(value: Value) -> Iterator[tuple[Value, _Mask]]:
    for source, addend in either_way(value, "add"):
        yield source, _Mask(addend, value.shape)
    if choice := operands(value, "where"):
        if (fill := scalar(choice[2])) is not None:
            yield choice[1], _Mask(choice[0], value.shape, fill)
        elif (fill := scalar(choice[1])) is not None:
            yield choice[2], _Mask(apply("not", choice[0]), value.shape, fill)


def _unscaled(value: Value, steps: int) -> tuple[Value, float]:
    """The value without the factors that were applied to it, also before views."""
    if steps and (found := scaled(value)):
        source, factor = _unscaled(found[0], steps - 1)
        return source, factor * found[1]
    if steps and value.call and isinstance(value.call.op, Reshape | Transpose):
        source, factor = _unscaled(value.call.inputs[0], steps - 1)
        if source is not value.call.inputs[0]:
            return value.call.op(source), factor
    return value, 1


def _ungrouped(value: Value) -> Value:
    """Keys or values before each head was repeated for a group of queries."""
    copies = value.call.inputs[0] if value.call and isinstance(value.call.op, Reshape) else None
    if copies is None or copies.call is None or not isinstance(copies.call.op, Expand):
        return value
    source, batch, matrix = copies.call.inputs[0], value.shape[:-3], value.shape[-2:]
    if value.rank < 3 or copies.rank != value.rank + 1:
        return value
    heads, repeats = copies.shape[-4:-2]
    if not same_shape(
        (*copies.shape, *source.shape), (*batch, heads, repeats, *matrix, *batch, heads, 1, *matrix)
    ):
        return value
    return Reshape((*batch, heads, *matrix))(source)


def _simplified(masks: Sequence[_Mask]) -> tuple[list[_Mask], Extent | None]:
    """The masks in forms that need the fewest launches, and the causality found among them."""
    kept, causal = [], None
    for mask in masks:
        choice = operands(_unexpanded(mask.value), "where") if mask.fill is None else ()
        fill = scalar(choice[2]) if choice and scalar(choice[1]) == 0 else None
        if fill is not None and fill <= _SWALLOWS and len(masks) == 1:
            mask = _Mask(choice[0], mask.shape, fill)
        if mask.fill is None:
            kept.append(evolve(mask, value=_unexpanded(mask.value)))
            continue
        terms = list(_conjuncts(mask.value, _MAX_STEPS))
        for term in terms if len(masks) == 1 else ():
            offset = _causal_offset(term, mask.shape)
            # A finite fill only counts as -inf while every row keeps a key.
            alone = mask.fill <= _SWALLOWS and len(terms) == 1
            if offset is not None and (mask.fill == -math.inf or (alone and offset >= 0)):
                causal = offset
                terms.remove(term)
                break
        if terms:
            kept.append(evolve(mask, value=_uncast(functools.reduce(Elementwise("and"), terms))))
    return kept, causal


def _unexpanded(value: Value) -> Value:
    while value.call and isinstance(value.call.op, Expand):
        value = value.call.inputs[0]
    return value


def _conjuncts(value: Value, steps: int) -> Iterator[Value]:
    value = _unexpanded(value)
    if steps > _MAX_STEPS - 3 and (pair := operands(value, "and")):
        for part in pair:
            yield from _conjuncts(part, steps - 1)
    else:
        yield value


def _causal_offset(condition: Value, shape: Shape) -> Extent | None:
    """c, if the condition is that a key's position is at most its query's plus c."""
    source = _relabelled_mask(condition)
    pair = operands(source, "less_equal")
    key, query = map(affine, pair) if pair else (None, None)
    if key is None or query is None or not same_shape(source.shape[-2:], shape[-2:]):
        return None
    ahead = (query - key).broadcast(source.rank)
    return ahead.start if same_shape(ahead.steps, (*(0,) * (source.rank - 2), 1, -1)) else None


def _relabelled_mask(value: Value) -> Value:
    if value.call and isinstance(value.call.op, Reshape):
        source = value.call.inputs[0]
        return source if same_shape(source.shape[-2:], value.shape[-2:]) else value
    return value


def _uncast(mask: Value) -> Value:
    """The integers that a mask was cast from, which the kernel can read just as well."""
    if mask.call and isinstance(mask.call.op, Reshape | Take):
        source = _uncast(mask.call.inputs[0])
        return mask if source.dtype == BOOL else mask.call.op(source)
    cast = mask.call and isinstance(mask.call.op, Cast) and mask.call.inputs[0].dtype.kind in "iu"
    return mask.call.inputs[0] if mask.call and cast else mask


def rotary_embedding(call: Call, _: Mapping[Value, int]) -> Value | None:
    """x * cos + concat(-x[half:], x[:half]) * sin, which needs no Concat."""
    value = call.outputs[0]
    for direct, turned in either_way(value, "add"):
        for x, cos in either_way(direct, "mul"):
            for swapped, sin in either_way(turned, "mul"):
                if not _is_turned(swapped, x) or not same_shape(x.shape, value.shape):
                    continue
                if all(same_shape(each.shape[-1:], x.shape[-1:]) for each in (cos, sin)):
                    pairs = (
                        Reshape((*v.shape[:-1], 2, x.shape[-1] // 2))(v) for v in (x, cos, sin)
                    )
                    return Reshape(value.shape)(rotated(*pairs, axis=-2))
    return None


def _is_turned(value: Value, x: Value) -> bool:
    if value.call is None or value.call.op != Concat(x.rank - 1) or len(value.call.inputs) != 2:
        return False
    negated, half = operands(value.call.inputs[0], "neg"), x.shape[-1] // 2
    return same(2 * half, x.shape[-1]) and all(
        part.call and part.call.inputs == (x,) and part.call.op == Take(x.rank - 1, start, half)
        for part, start in ((negated[0] if negated else x, half), (value.call.inputs[1], 0))
    )
