"""How each dtype is spelled, loaded and stored in OpenCL C."""

import math

import numpy as np

from clsched.errors import ModelError
from clsched.tensor import BOOL, FLOAT16, FLOAT32, Array, DType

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


def stored_type(dtype: DType) -> str:
    """The element type of a buffer."""
    if dtype.name not in _STORED:
        raise ModelError(f"tensors of {dtype.name} are not supported")
    return _STORED[dtype.name]


def computed_dtype(dtype: DType) -> DType:
    """Halves are only ever stored: arithmetic is in float32."""
    return FLOAT32 if dtype == FLOAT16 else dtype


def value_type(dtype: DType, width: int = 1) -> str:
    """The type of `width` loaded elements."""
    return stored_type(computed_dtype(dtype)) + (str(width) if width > 1 else "")


def literal(scalar: Array) -> str:
    kind, number = value_type(scalar.dtype), scalar.item()
    if scalar.dtype == BOOL or np.issubdtype(scalar.dtype, np.integer):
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
    if width == 1 or aligned:
        return f"(*(const global {value_type(dtype, width)}*)({address}))"
    return f"vload{width}(0, {address})"


def store(dtype: DType, address: str, value: str, width: int, aligned: bool) -> str:
    """A statement that writes `width` neighbouring elements."""
    if dtype == FLOAT16:
        if width == 1 or aligned:
            return f"store_half{width}({value}, {address});"
        return f"vstore_half{width}({value}, 0, {address});"
    if width == 1 or aligned:
        return f"*(global {value_type(dtype, width)}*)({address}) = {value};"
    return f"vstore{width}({value}, 0, {address});"
