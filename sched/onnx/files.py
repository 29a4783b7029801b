"""Reads a model's file in pieces, so that no call holds the GIL for long or copies a weight."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from clsched.errors import ModelError

if TYPE_CHECKING:
    from clsched.onnx.tensors import TensorStore

_PIECE = 1 << 16
_MAX_DEPTH = 100  # protobuf's own limit
_LENGTH_DELIMITED = 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_VIEWED = ("raw_data", "float_data", "double_data")  # All are little-endian arrays on the wire.
_VARINTS = ("int32_data", "int64_data", "uint64_data")

_LFS_POINTER = b"version https://git-lfs"
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint; export the model to ONNX",
    b"\x1f\x8b": "gzip data; unpack it first",
    b"\x89HDF": "an HDF5 file, such as a Keras model; export the model to ONNX",
    b"\x93NUMPY": "a NumPy array",
    b"GGUF": "a GGUF model",
    b"\x80\x02": "a Python pickle; export the model to ONNX",
    b"\x80\x04": "a Python pickle; export the model to ONNX",
    b"<": "HTML or other markup; a download may have saved a web page",
    b"{": "JSON text",
    b"ir_version": "ONNX's text format; save it with onnx.save",
}
_LATER_MARKS = {(4, b"TFL3"): "a TFLite model", (4, b"ORTM"): "an ONNX Runtime .ort file"}
_LATER_MARKS[8, b'{"'] = "a safetensors file, which holds weights but no graph"


def read_file(path: Path, offset: int = 0, length: int | None = None) -> memoryview:
    """A private copy of a regular file, or of a part of it."""
    try:
        if not path.is_file():
            raise ModelError("it is not a file" if path.exists() else "there is no such file")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ModelError("it is a Git LFS pointer; fetch the data with `git lfs pull`")
            size = file.seek(0, 2)
            length = max(size - offset, 0) if length is None else length
            if offset + length <= size:
                file.seek(offset)
                contents = np.empty(length, np.uint8).data
                if file.readinto(contents) == length:
                    return contents.toreadonly()
    except (OSError, ValueError) as error:
        raise ModelError(str(error)) from error
    raise ModelError(f"it is cut short: {size} bytes, where {offset + length} are needed")


def parse_model(contents: memoryview, store: TensorStore) -> ModelProto:
    """The model, less its large tensors' data, which `store` keeps as views of `contents`."""
    model = ModelProto()
    try:
        _merge(model, contents, store, 0)
    except (DecodeError, UnicodeDecodeError) as error:
        raise ModelError(_diagnose(contents, f"it is damaged or not ONNX: {error}")) from error
    if not model.HasField("graph"):
        raise ModelError(_diagnose(contents, "it is damaged or not ONNX: it holds no graph"))
    return model


def _diagnose(contents: memoryview, otherwise: str) -> str:
    head = bytes(contents[:64])
    if not head:
        return "it is empty"
    if head.startswith(_LFS_POINTER):
        return "it is a Git LFS pointer; fetch the data with `git lfs pull`"
    kinds = [kind for mark, kind in _OTHER_FORMATS.items() if head.lstrip().startswith(mark)]
    kinds = [kind for (at, mark), kind in _LATER_MARKS.items() if head.startswith(mark, at)] + kinds
    return f"it is not an ONNX model but {kinds[0]}" if kinds else otherwise


def _merge(message: Any, data: memoryview, store: TensorStore, depth: int) -> None:
    """Parsing a message's fields in runs gives the same as parsing them at once."""
    if depth > _MAX_DEPTH:
        raise DecodeError("its messages are nested too deeply")
    merged = 0
    for number, start, body, end in _fields(data):
        field = message.DESCRIPTOR.fields_by_number.get(number) if end - body > _PIECE else None
        if field is not None or start - merged > _PIECE:
            message.MergeFromString(bytes(data[merged:start]))
            merged = start
        if field is None:
            continue
        if field.message_type is not None:
            part = getattr(message, field.name)
            _merge(part.add() if hasattr(part, "add") else part, data[body:end], store, depth + 1)
            merged = end
        elif isinstance(message, TensorProto) and field.name in _VIEWED + _VARINTS:
            store.hold(message, data[body:end], varints=field.name in _VARINTS)
            merged = end
    message.MergeFromString(bytes(data[merged:]))


def _fields(data: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and where it starts, its contents start, and it ends."""
    end = 0
    while (start := end) < len(data):
        tag, body = _varint(data, start)
        if tag & 7 == _LENGTH_DELIMITED:
            length, body = _varint(data, body)
            end = body + length
        elif tag & 7 in _FIXED_WIDTHS:
            end = body + _FIXED_WIDTHS[tag & 7]
        elif tag & 7 == 0 and tag:
            end = _varint(data, body)[1]
        else:
            raise DecodeError("it is no protobuf message")
        if end > len(data):
            raise DecodeError(f"it is cut short by at least {end - len(data)} bytes")
        yield tag >> 3, start, body, end


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise DecodeError("it is cut short, or no protobuf message")
