"""ONNX Runtime's operators on weights of a few bits, which have a scale for each block."""

import numpy as np

from clsched.errors import ModelError, ShapeError
from clsched.extent import Extent, ceil_div
from clsched.graph import Value, constant
from clsched.ops.converter import OnnxNode
from clsched.ops.elementwise import Cast, apply
from clsched.ops.few_bits import few_bit_matmul
from clsched.ops.gather import Gather
from clsched.ops.matmul import MatMul
from clsched.ops.microsoft_onnx import fused, plus
from clsched.ops.quantize_onnx import centred, spread
from clsched.ops.views import Reshape, Take, Transpose
from clsched.tensor import FLOAT32, normal_axis

_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_LEVELS = (
    np.concatenate([_FP4, -_FP4]),
    np.array(
        [
            *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036),
            *(0.0, 0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684),
            1.0,
        ]
    ),
)
"""What the 16 codes stand for, in bitsandbytes' formats FP4 and NF4."""


def _fields(packed: Value, bits: int, count: Extent, *, low_first: bool = True) -> Value:
    """The first `count` numbers of so many bits along the last axis of some bytes."""
    if bits not in (2, 4, 8):
        raise ModelError(f"weights of {bits} bits are not supported")
    *outer, length = packed.shape
    shifts = constant(np.arange(0, 8, bits)[:: 1 if low_first else -1], np.uint8)
    shifted = apply("shift_right", Reshape((*outer, length, 1))(packed), shifts)
    numbers = Reshape((*outer, length * 8 // bits))(apply("bitwise_and", shifted, 2**bits - 1))
    return Take(len(outer), 0, count)(numbers)


def _dequantized(
    node: OnnxNode, codes: Value, scales: Value, zeros: Value | None, axis: int
) -> Value:
    """Codes in bytes lie around the middle of their range, unless they have zero points."""
    if zeros is None and codes.dtype == np.uint8:
        zeros = constant(2 ** (node["bits"] - 1), FLOAT32)
    block = node["block_size"] or int(codes.shape[axis])
    whole = centred(codes, zeros and spread(zeros, codes, axis, block))
    factors = spread(Cast(FLOAT32)(scales), codes, axis, block)
    return Cast(scales.dtype)(apply("mul", whole, factors))


@fused("MatMulNBits", K=None, N=None, bits=4, block_size=None, accuracy_level=0)
def _matmul_n_bits(
    node: OnnxNode,
    a: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
) -> Value:
    if groups is not None:
        raise ModelError("g_idx is not supported")
    by_column, depth, bits = Reshape((node["N"], -1)), node["K"], node["bits"]
    blocks = ceil_div(depth, node["block_size"])
    if 8 * packed.size != node["N"] * blocks * node["block_size"] * bits:
        raise ShapeError(f"the weights {packed.shape} do not suit its attributes")
    zeros = zeros and by_column(zeros)
    if zeros and zeros.dtype == np.uint8:
        zeros = _fields(zeros, bits, blocks)
    packed, scales = by_column(packed), by_column(scales)
    matrix = Transpose((1, 0))(_dequantized(node, _fields(packed, bits, depth), scales, zeros, 1))
    packing = (packed, *(Cast(FLOAT32)(each) for each in (scales, zeros) if each))
    return plus(few_bit_matmul(a, matrix, bits, node["block_size"], *packing), bias)


@fused("MatMulBnb4", K=None, N=None, block_size=None, quant_type=None, transB=1, training_mode=0)
def _matmul_bnb4(node: OnnxNode, a: Value, packed: Value, scales: Value) -> Value:
    if node["quant_type"] not in (0, 1):
        raise ModelError(f"the quant_type {node['quant_type']} is not supported")
    codes = _fields(Reshape((-1,))(packed), 4, node["N"] * node["K"], low_first=False)
    levels = Gather()(constant(_LEVELS[node["quant_type"]], FLOAT32), codes)
    flat = _dequantized(node, levels, Reshape((-1,))(scales), None, 0)
    weights = Reshape((node["N"], node["K"]))(flat)
    return MatMul()(a, Transpose((1, 0))(weights) if node["transB"] else weights)


@fused("GatherBlockQuantized", bits=4, block_size=128, gather_axis=0, quantize_axis=1)
def _gather(
    node: OnnxNode, table: Value, indices: Value, scales: Value, zeros: Value | None = None
) -> Value:
    along = normal_axis(node["gather_axis"], table.rank)
    axis = normal_axis(node["quantize_axis"], table.rank)

    def restored(table: Value, scales: Value, zeros: Value | None, axis: int) -> Value:
        if table.dtype == np.uint8:
            table = _fields(table, node["bits"], table.shape[-1] * 8 // node["bits"])
            zeros = zeros and _fields(zeros, node["bits"], scales.shape[-1])
        return _dequantized(node, table, scales, zeros, axis)

    pick = Gather(along)
    if along in (axis, table.rank - 1) or scales.shape[along] != table.shape[along]:
        return pick(restored(table, scales, zeros, axis), indices)
    # Only the rows that are asked for become floats.
    rows = (pick(table, indices), pick(scales, indices), zeros and pick(zeros, indices))
    return restored(*rows, axis if axis < along else axis + indices.rank - 1)
