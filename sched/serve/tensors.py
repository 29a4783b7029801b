"""The protocol's datatypes, and tensors as JSON."""

import itertools
import json
import math
import reprlib
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from clsched import InputError

Array = NDArray[Any]

DATATYPES = {
    "bool": "BOOL",
    **{f"{kind}{n}": f"{kind.upper()}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)},
    **{f"float{n}": f"FP{n}" for n in (16, 32, 64)},
    "bfloat16": "BF16",
}
"""By the names of NumPy's dtypes."""
_EXACT = 2**53


def from_json(name: str, data: object, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Flat or nested data. Floats are rounded to the dtype, and nothing else may change."""
    values = _flattened(name, data if isinstance(data, list) else [data], shape)
    datatype, kinds = DATATYPES[dtype.name], set(map(type, values))

    def refusal(value: object) -> InputError:
        shown = "null" if value is None else reprlib.repr(value)
        return InputError(f"input {name!r} is {datatype}, which cannot hold its value {shown}")

    allowed = {bool, int} if datatype == "BOOL" else {int, float}
    if not kinds <= allowed:
        raise refusal(next(value for value in values if type(value) not in allowed))
    if dtype.kind in "biu":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        for value in values if float in kinds else ():
            if type(value) is float and not (value.is_integer() and abs(value) < _EXACT):
                raise refusal(value)
        for value in (min(values, default=0), max(values, default=0)):
            if not low <= value <= high:
                raise refusal(value)
        return np.array(values, dtype).reshape(shape)
    try:
        exact = np.array(values, np.float64)
    except OverflowError:
        raise refusal(max((value for value in values if type(value) is int), key=abs)) from None
    with np.errstate(over="ignore"):
        rounded = exact.astype(dtype)
    if (overflowed := np.isinf(rounded) & np.isfinite(exact)).any():
        raise refusal(values[overflowed.argmax()])
    return rounded.reshape(shape)


def to_json(array: Array) -> object:
    """Flat data for msgspec. NaN and Infinity are spelled as tritonclient reads them."""
    values = array.ravel().tolist()
    return values if np.isfinite(array).all() else msgspec.Raw(json.dumps(values))


def _flattened(name: str, values: list[Any], shape: Sequence[int]) -> list[Any]:
    if values and isinstance(values[0], list):
        values = [values]
        for extent in shape:
            if any(type(row) is not list or len(row) != extent for row in values):
                raise InputError(f"input {name!r} is not nested like its shape {list(shape)}")
            values = list(itertools.chain.from_iterable(values))
    if len(values) != math.prod(shape):
        raise InputError(
            f"input {name!r} has {len(values)} values, "
            f"but its shape {list(shape)} takes {math.prod(shape)}"
        )
    return values
