"""ONNX's operators that order, accumulate, mask or contract along axes."""

from collections.abc import Sequence

from clsched.ctype import computed_dtype, is_float
from clsched.errors import ModelError, ShapeError
from clsched.extent import Extent
from clsched.graph import Value, constant
from clsched.ops.converter import OnnxNode, converts, numpy_dtype
from clsched.ops.counting import positions
from clsched.ops.cumulative import Cumulative
from clsched.ops.determinant import Determinant
from clsched.ops.einsum import Einsum
from clsched.ops.elementwise import Cast, apply
from clsched.ops.elementwise_onnx import power
from clsched.ops.indexed import GatherAt
from clsched.ops.pad import Pad
from clsched.ops.reduce import Reduce
from clsched.ops.strided import Frames
from clsched.ops.top_k import TopK
from clsched.ops.views import Reshape, Take, all_axes_but
from clsched.tensor import INT64, normal_axis


def single_extent(value: Value) -> Extent:
    if value.size != 1:
        raise ShapeError(f"one number is needed, not a tensor of the shape {value.shape}")
    return value.extents()[0]


@converts("TopK")
def _top_k(node: OnnxNode, x: Value, k: Value) -> Sequence[Value]:
    return TopK(single_extent(k), node["axis"], bool(node.get("largest", 1))).expand(x)


@converts("CumSum", "CumProd")
def _cumulative(node: OnnxNode, x: Value, axis: Value) -> Value:
    flags = bool(node["exclusive"]), bool(node["reverse"])
    op = Cumulative("sum" if node.op_type == "CumSum" else "prod", int(single_extent(axis)), *flags)
    return op(x)


@converts("LogCumSumExp")
def _log_cum_sum_exp(node: OnnxNode, x: Value) -> Value:
    return Cumulative("log_sum_exp", node["axis"])(x)


@converts("Einsum")
def _einsum(node: OnnxNode, *operands: Value) -> Value:
    return Einsum(node["equation"])(*operands)


@converts("Det")
def _det(node: OnnxNode, x: Value) -> Value:
    return Determinant()(x)


def _diagonal_numbers(x: Value) -> Value:
    """Column minus row, for the last two axes."""
    if x.rank < 2:
        raise ShapeError(f"{x.shape} is no matrix")
    return apply("sub", positions(x.shape[-1], 1, 2), positions(x.shape[-2], 0, 2))


@converts("Trilu")
def _trilu(node: OnnxNode, x: Value, k: Value | None = None) -> Value:
    sides = Reshape(())(k or constant(0, INT64)), _diagonal_numbers(x)
    return apply("where", apply("less_equal", *sides[:: 1 if node["upper"] else -1]), x, 0)


@converts("EyeLike")
def _eye_like(node: OnnxNode, x: Value) -> Value:
    dtype = numpy_dtype(node["dtype"]) if node.get("dtype") else x.dtype
    return Cast(dtype)(apply("equal", _diagonal_numbers(x), node["k"]))


@converts("OneHot")
def _one_hot(node: OnnxNode, indices: Value, depth: Value, values: Value) -> Value:
    count, axis = single_extent(depth), normal_axis(node["axis"], indices.rank + 1)
    if values.shape != (2,):
        raise ShapeError(f"the values must be off and on, not of the shape {values.shape}")
    spread = Reshape((*indices.shape[:axis], 1, *indices.shape[axis:]))(indices)
    hot = Cast(INT64)(spread)
    if computed_dtype(indices.dtype).kind != "u":
        hot = apply("where", apply("less", hot, 0), apply("add", hot, count), hot)
    chosen = apply("equal", hot, positions(count, axis, hot.rank))
    return apply("where", chosen, Take(0, 1, 1)(values), Take(0, 0, 1)(values))


@converts("ReverseSequence")
def _reverse_sequence(node: OnnxNode, x: Value, lengths: Value) -> Value:
    time, batch = node["time_axis"], node["batch_axis"]
    if {time, batch} != {0, 1} or x.rank < 2 or lengths.shape != (x.shape[batch],):
        raise ShapeError(f"the lengths {lengths.shape} do not suit axis {batch} of {x.shape}")
    ends = Reshape(x.shape[batch] if axis == batch else 1 for axis in range(x.rank))(lengths)
    steps = positions(x.shape[time], time, x.rank)
    mirrored = apply("sub", apply("sub", ends, 1), steps)
    places = apply("where", apply("less", steps, ends), mirrored, steps)
    return GatherAt(all_axes_but(time, x.rank), x.shape)(x, places)


@converts("LRN")
def _local_response_norm(node: OnnxNode, x: Value) -> Value:
    size = node["size"]
    before, after = (
        [n * (axis == 1) for axis in range(x.rank)] for n in ((size - 1) // 2, size // 2)
    )
    wide = Cast(computed_dtype(x.dtype))(x)
    squares = Reduce("sum_square", (2,))(Frames(1, size)(Pad(before, after)(wide)))
    base = apply("add", apply("mul", squares, node["alpha"] / size), node["bias"])
    return Cast(x.dtype)(apply("mul", wide, power(base, -node["beta"])))


def _lp_norm(x: Value, p: float, axes: Sequence[int]) -> Value:
    if p <= 0 or not is_float(x.dtype):
        raise ModelError(f"there is no {p}-norm of {x.dtype}")
    wide = Cast(computed_dtype(x.dtype))(x)
    if p in (1, 2):
        return Reduce(f"l{int(p)}", axes, keepdims=True)(wide)
    return power(Reduce("sum", axes, keepdims=True)(power(apply("abs", wide), p)), 1 / p)


@converts("LpNormalization")
def _lp_normalization(node: OnnxNode, x: Value) -> Value:
    norm = _lp_norm(x, node["p"], [node["axis"]])
    divisor = apply("where", apply("equal", norm, 0), 1, norm)
    return Cast(x.dtype)(apply("div", Cast(norm.dtype)(x), divisor))


@converts("GlobalLpPool")
def _global_lp_pool(node: OnnxNode, x: Value) -> Value:
    return Cast(x.dtype)(_lp_norm(x, node["p"], range(2, x.rank)))
