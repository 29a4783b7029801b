"""How each dtype is spelled, loaded and stored in OpenCL C."""

import functools
import math

import numpy as np
from attrs import frozen

from clsched.errors import ModelError
from clsched.tensor import BOOL, FLOAT16, Array, DType

_STORED = {
    "bool": "uchar",
    "int8": "char",
    "uint8": "uchar",
    "int16": "short",
    "uint16": "ushort",
    "int32": "int",
    "uint32": "uint",
    "int64": "long",
    "uint64": "ulong",
    "float16": "half",
    "float32": "float",
    "float64": "double",
}


@frozen
class Narrow:
    """A dtype that is only ever stored. The snippets turn a value {0} into its bits and back."""

    computed: str
    encode: str
    decode: str
    lowest: float
    highest: float


def _small_float(highest: float, *layout: int) -> Narrow:
    """`layout` is the arguments of `encode_small` in narrow.cl."""
    arguments = f"({{0}}, {', '.join(map(str, layout))})"
    return Narrow(
        "float32", f"encode_small{arguments}", f"decode_small{arguments}", -highest, highest
    )


def _small_integer(bits: int, *, signed: bool) -> Narrow:
    """NumPy's extensions keep each of these in the low bits of a byte."""
    low, sign = f"(({{0}}) & {2**bits - 1})", 2 ** (bits - 1) if signed else 0
    computed, kind = ("int8", "char") if signed else ("uint8", "uchar")
    return Narrow(computed, low, f"({kind})(({low} ^ {sign}) - {sign})", -sign, 2**bits - 1 - sign)


NARROW = {
    "float16": Narrow("float32", "encode_half({0})", "decode_half({0})", -65504, 65504),
    "bfloat16": Narrow(
        "float32",
        "(isnan({0}) ? 0x7fc0u : rounded_bits({0}, 16))",
        "as_float((uint)({0}) << 16)",
        -255 * 2.0**120,
        255 * 2.0**120,
    ),
    "float8_e4m3fn": _small_float(448, 0x80, 3, 7, 0x7E, 0x7F, 0x7F),
    "float8_e4m3fnuz": _small_float(240, 0x80, 3, 8, 0x7F, 0x80, 0x80),
    "float8_e5m2": _small_float(57344, 0x80, 2, 15, 0x7B, 0x7C, 0x7E),
    "float8_e5m2fnuz": _small_float(57344, 0x80, 2, 16, 0x7F, 0x80, 0x80),
    "float6_e2m3fn": _small_float(7.5, 0x20, 3, 1, 0x1F, 0x1F, 0),
    "float6_e3m2fn": _small_float(28, 0x20, 2, 3, 0x1F, 0x1F, 0),
    "float4_e2m1fn": _small_float(6, 0x8, 1, 1, 0x7, 0x7, 0),
    "float8_e8m0fnu": Narrow(
        "float32",
        "min((as_uint(fabs({0})) + 0x3fffffu) >> 23, 255u)",
        "(({0}) == 255 ? NAN : as_float(max((uint)({0}) << 23, 0x400000u)))",
        2.0**-127,
        2.0**127,
    ),
    **{f"int{bits}": _small_integer(bits, signed=True) for bits in (2, 4)},
    **{f"uint{bits}": _small_integer(bits, signed=False) for bits in (2, 4)},
}
LANES = "0123456789abcdef"


@functools.cache  # NumPy works a dtype's name out anew each time.
def stored_type(dtype: DType) -> str:
    """The element type of a buffer."""
    if dtype.name in _STORED:
        return _STORED[dtype.name]
    if dtype.name in NARROW:
        return _STORED[f"uint{8 * dtype.itemsize}"]
    raise ModelError(f"tensors of {dtype.name} are not supported")


@functools.cache
def computed_dtype(dtype: DType) -> DType:
    """Arithmetic on halves and other narrow floats is in float32."""
    return np.dtype(NARROW[dtype.name].computed) if dtype.name in NARROW else dtype


def is_float(dtype: DType) -> bool:
    """Unlike `dtype.kind`, this knows bfloat16 and its kin."""
    return computed_dtype(dtype).kind == "f"


def limits(dtype: DType) -> tuple[float, float]:
    """The lowest and the highest finite value."""
    if narrow := NARROW.get(dtype.name):
        return narrow.lowest, narrow.highest
    if dtype.kind == "f":
        return float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    return (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def to_bits(dtype: DType, value: str) -> str:
    """An expression for the bits that store a scalar, as an unsigned integer."""
    kind = _STORED[f"uint{8 * dtype.itemsize}"]
    narrow = NARROW.get(dtype.name)
    return f"({kind}){narrow.encode.format(value)}" if narrow else f"as_{kind}({value})"


def from_bits(dtype: DType, bits: str) -> str:
    narrow = NARROW.get(dtype.name)
    return narrow.decode.format(bits) if narrow else f"as_{stored_type(dtype)}({bits})"


def value_type(dtype: DType, width: int = 1) -> str:
    """The type of `width` loaded elements."""
    return stored_type(computed_dtype(dtype)) + (str(width) if width > 1 else "")


def literal(scalar: Array) -> str:
    kind, number = value_type(scalar.dtype), scalar.item()
    if not is_float(scalar.dtype):
        return f"(({kind}){int(number) % 2**64:#x}ul)"
    if math.isnan(number):
        return f"(({kind})NAN)"
    if math.isinf(number):
        return f"(({kind}){'-' if number < 0 else ''}INFINITY)"
    return f"({float(number).hex()}{'f' if kind == 'float' else ''})"


def load(dtype: DType, address: str, width: int, aligned: bool) -> str:
    """An expression for `width` neighbouring elements."""
    if dtype == FLOAT16:
        if width == 1 or aligned:
            return f"load_half{width}({address})"
        return f"vload_half{width}(0, {address})"
    if computed_dtype(dtype) != dtype:
        lanes = (from_bits(dtype, f"({address})[{lane}]") for lane in range(width))
        return f"(({value_type(dtype, width)})({', '.join(lanes)}))"
    if width == 1 or aligned:
        return f"(*(const global {value_type(dtype, width)}*)({address}))"
    return f"vload{width}(0, {address})"


def store(dtype: DType, address: str, value: str, width: int, aligned: bool) -> str:
    """A statement that writes `width` neighbouring elements."""
    if dtype == FLOAT16:
        if width == 1 or aligned:
            return f"store_half{width}({value}, {address});"
        return f"vstore_half{width}({value}, 0, {address});"
    if computed_dtype(dtype) != dtype:
        lanes = [f"({value}).s{lane}" for lane in LANES[:width]] if width > 1 else [value]
        return " ".join(f"({address})[{n}] = {to_bits(dtype, x)};" for n, x in enumerate(lanes))
    if width == 1 or aligned:
        return f"*(global {value_type(dtype, width)}*)({address}) = {value};"
    return f"vstore{width}({value}, 0, {address});"
