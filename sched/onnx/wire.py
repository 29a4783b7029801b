"""Decodes protobuf's wire format into attrs classes.

The protobuf library would hold the GIL for a whole model and copy every weight, and importing
ONNX's classes for it holds the GIL for up to a second. Here bulk data stays a view of the file.
"""

import functools
import struct
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from clsched.tensor import Array

_MAX_DEPTH = 100  # protobuf's own limit
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


class WireError(ValueError):
    """The bytes are no message of the expected type."""


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise WireError("it is cut short, or no protobuf message")


def _integers(data: memoryview) -> list[int]:
    numbers, at = [], 0
    while at < len(data):
        number, at = _varint(data, at)
        numbers.append((number + 2**63) % 2**64 - 2**63)
    return numbers


def integer_array(data: memoryview) -> Array:
    """A long run of varints, as uint64."""
    octets = np.frombuffer(data, np.uint8)
    lasts = np.flatnonzero(octets < 0x80)
    lengths = np.diff(lasts, prepend=-1)
    longest = lengths.max(initial=0)
    if lengths.sum() != len(octets) or longest > 10:
        raise WireError("its integers are malformed")
    values = octets[lasts].astype(np.uint64)
    for back in range(1, longest):
        longer = np.flatnonzero(lengths > back)
        values[longer] = values[longer] << 7 | octets[lasts[longer] - back] & 0x7F
    return values


_SCALARS: dict[str, tuple[int, Callable[[memoryview], list[Any]]]] = {
    "int": (_VARINT, _integers),
    "float": (_FIXED32, lambda data: [number for (number,) in struct.iter_unpack("<f", data)]),
    "str": (_DELIMITED, lambda data: [str(data, "utf-8")]),
    "bytes": (_DELIMITED, lambda data: [data]),
    # Left encoded. Joined, such pieces are the packed form, however the numbers were written.
    "varints": (_VARINT, lambda data: [data]),
    "floats": (_FIXED32, lambda data: [data]),
    "doubles": (_FIXED64, lambda data: [data]),
}


def one(number: int, kind: str | Callable[[], type], default: object = None) -> Any:
    """A field of a scalar kind, or of the message class that `kind` returns."""
    return attrs.field(default=default, metadata={"number": number, "kind": kind})


def many(number: int, kind: str | Callable[[], type]) -> Any:
    return attrs.field(factory=list, metadata={"number": number, "kind": kind})


@functools.cache
def _layout(message: type) -> dict[int, tuple[str, Any, bool]]:
    return {
        field.metadata["number"]: (
            field.name,
            kind if isinstance(kind := field.metadata["kind"], str) else kind(),
            isinstance(field.default, attrs.Factory),  # type: ignore[arg-type]
        )
        for field in attrs.fields(message)
    }


def decode[M](message: type[M], data: memoryview) -> M:
    """Fields that the class does not declare are skipped."""
    result = message()
    try:
        _merge(result, data, 0)
    except (struct.error, UnicodeDecodeError) as error:
        raise WireError("a name or a number in it is malformed") from error
    return result


def _merge(message: Any, data: memoryview, depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise WireError(f"its messages are nested over {_MAX_DEPTH} deep")
    layout, end = _layout(message.__class__), 0
    while end < len(data):
        tag, start = (data[end], end + 1) if data[end] < 0x80 else _varint(data, end)
        form = tag & 7
        if tag < 8 or form not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
            raise WireError("it is no protobuf message")
        if form == _DELIMITED:
            length, start = _varint(data, start)
            end = start + length
        else:
            end = (
                _varint(data, start)[1]
                if form == _VARINT
                else start + (4 if form == _FIXED32 else 8)
            )
        if end > len(data):
            raise WireError(f"it is cut short by at least {end - len(data)} bytes")
        if tag >> 3 not in layout:
            continue
        name, kind, repeated = layout[tag >> 3]
        expected = _SCALARS[kind][0] if isinstance(kind, str) else _DELIMITED
        if form != expected and not (repeated and form == _DELIMITED):
            raise WireError(f"its field {name!r} is of the wrong type")
        if isinstance(kind, str):
            items = _SCALARS[kind][1](data[start:end])
        else:
            items = [kind() if repeated else getattr(message, name) or kind()]
            _merge(items[0], data[start:end], depth + 1)
        if repeated:
            getattr(message, name).extend(items)
        else:
            setattr(message, name, items[0])
