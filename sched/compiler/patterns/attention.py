"""Attention, spelled out."""

from collections.abc import Iterator, Mapping

from attrs import evolve, frozen

from clsched.compiler.matching import either_way, operands, scalar, scaled
from clsched.compiler.patterns.masks import Mask, simplified_masks
from clsched.compiler.patterns.views import reshaped_broadcast, transposed
from clsched.ctype import computed_dtype
from clsched.extent import same_shape
from clsched.graph import Call, Value
from clsched.ops.attention import Attention
from clsched.ops.elementwise import Cast, apply
from clsched.ops.matmul import LoopBatchMatMul
from clsched.ops.softmax import Softmax
from clsched.ops.views import Expand, Reshape, Transpose
from clsched.tensor import FLOAT32

_MAX_DEPTH = 256
"""Past this, the products dwarf the scores, and do better as products."""
_MAX_STEPS = 12
"""Between the two products, and between a product and its operand's scale."""


@frozen(eq=False)
class _Scores:
    product: Call
    scale: float = 1
    masks: tuple[Mask, ...] = ()
    cap: float | None = None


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
    masks, causal, future = simplified_masks(scores.masks)
    values = [reshaped_broadcast(mask.value, mask.shape, shape) for mask in masks]
    pairs = zip(masks, values, strict=True)
    if any(
        x is None or (mask.fill is None and x.dtype not in (q.dtype, FLOAT32)) for mask, x in pairs
    ):
        return None
    fills = [mask.fill for mask in masks if mask.fill is not None]
    scale, zeroes_nan = scores.scale * first * second, found[1]
    op = Attention(scale, causal, fills, "nan" if zeroes_nan else None, future, scores.cap)
    return Reshape(call.outputs[0].shape)(op(q, k, v, *values))


def _relabelled(value: Value) -> Value | None:
    """The source of a cast between floats, or of a reshape that keeps each matrix."""
    if value.call is None or not isinstance(value.call.op, Cast | Reshape):
        return None
    source = value.call.inputs[0]
    matrices = same_shape(source.shape[-2:], value.shape[-2:])
    return source if matrices and source.dtype.name in ("float32", "float16", "bfloat16") else None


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
        if found is None or found.masks:
            return None
        return evolve(found, scale=found.scale * factor[1], cap=found.cap and found.cap * factor[1])
    if inner := operands(value, "tanh"):
        found = _scores(inner[0], uses, steps - 1)
        return evolve(found, cap=1) if found and not found.masks and found.cap is None else None
    for source, mask in _maskings(value):
        if same_shape(source.shape, value.shape) and (found := _scores(source, uses, steps - 1)):
            return evolve(found, masks=(*found.masks, mask))
    return None


def _maskings(value: Value) -> Iterator[tuple[Value, Mask]]:
    for source, addend in either_way(value, "add"):
        yield source, Mask(addend, value.shape)
    if choice := operands(value, "where"):
        if (fill := scalar(choice[2])) is not None:
            yield choice[1], Mask(choice[0], value.shape, fill)
        elif (fill := scalar(choice[1])) is not None:
            yield choice[2], Mask(apply("not", choice[0]), value.shape, fill)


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
