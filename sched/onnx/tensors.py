"""ONNX's tensors as arrays, however they are stored."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from clsched.errors import ModelError
from clsched.onnx.files import read_file
from clsched.tensor import MAX_ELEMENTS, Array, DType

_PACKED_PREFIXES = ("INT2", "UINT2", "INT4", "UINT4", "FLOAT4", "FLOAT6")


def numpy_dtype(code: int) -> DType:
    """The dtype for one of `TensorProto.DataType`."""
    if code in (TensorProto.STRING, TensorProto.COMPLEX64, TensorProto.COMPLEX128):
        raise ModelError(f"{TensorProto.DataType.Name(code).lower()} tensors are not supported")
    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ModelError(f"the element type {code} is unknown") from None


class TensorStore:
    """Finds the data of one model's tensors."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        # By id, which lasts because the entry keeps its message alive.
        self._held: dict[int, tuple[TensorProto, memoryview, bool]] = {}
        self._external: dict[tuple[Path, int, int], memoryview] = {}

    def hold(self, tensor: TensorProto, data: memoryview, *, varints: bool) -> None:
        """Keep the data that was left out of a message."""
        self._held[id(tensor)] = (tensor, data, varints)

    def array(self, tensor: TensorProto) -> Array:
        try:
            array = self._decode(tensor)
        except ModelError as error:
            raise ModelError(f"tensor {tensor.name!r}: {error}") from error
        except (ValueError, TypeError, OverflowError) as error:
            raise ModelError(f"tensor {tensor.name!r} is damaged: {error}") from error
        array.flags.writeable = False
        return array

    def dense(self, sparse: SparseTensorProto) -> Array:
        values, indices = self.array(sparse.values), self.array(sparse.indices)
        shape = _shape(tuple(sparse.dims))
        array = np.zeros(shape, values.dtype)
        try:
            places = tuple(indices.T) if indices.ndim == 2 else np.unravel_index(indices, shape)
            array.reshape(-1)[np.ravel_multi_index(places, shape)] = values
        except (ValueError, TypeError) as error:
            raise ModelError(f"sparse tensor {sparse.values.name!r} is damaged: {error}") from error
        return array

    def _decode(self, tensor: TensorProto) -> Array:
        dtype, shape = numpy_dtype(tensor.data_type), _shape(tuple(tensor.dims))
        packed = TensorProto.DataType.Name(tensor.data_type).startswith(_PACKED_PREFIXES)
        size = math.prod(shape) * dtype.itemsize
        if id(tensor) in self._held:
            _, data, varints = self._held[id(tensor)]
            if varints:  # Each holds an element's bits, or a byte of packed ones.
                data = _decode_varints(data).astype(f"<u{dtype.itemsize}").view(np.uint8).data
        elif tensor.data_location == TensorProto.EXTERNAL:
            data = self._read_external(tensor, None if packed else size)
        else:
            return numpy_helper.to_array(tensor)
        if packed:
            inline = TensorProto(data_type=tensor.data_type, dims=shape, raw_data=bytes(data))
            return numpy_helper.to_array(inline)
        if len(data) != size:
            raise ValueError(f"it holds {len(data)} bytes, and its shape {shape} needs {size}")
        return np.frombuffer(data, dtype).reshape(shape)

    def _read_external(self, tensor: TensorProto, size: int | None) -> memoryview:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if self._path is None:
            raise ModelError(f"its data is in the file {location!r}: load the model by its path")
        # A model that is itself a link, as in Hugging Face's cache, has two folders.
        folders = (self._path.parent.resolve(), self._path.resolve().parent)
        found = [(folder / location).resolve() for folder in folders]
        path = next((path for path in found if path.exists()), found[0])
        if Path(location).is_absolute() or not any(map(path.is_relative_to, folders)):
            raise ModelError(f"its external data {location!r} is outside the model's folder")
        offset = int(entries.get("offset", 0))
        length = int(entries["length"]) if "length" in entries else size
        if offset < 0 or (length is not None and length < 0):
            raise ValueError("its offset or length is negative")
        key = (path, offset, -1 if length is None else length)
        if key not in self._external:
            try:
                self._external[key] = read_file(path, offset, length)
            except ModelError as error:
                raise ModelError(f"its external data {location!r}: {error}") from error
        return self._external[key]


def _shape(dims: tuple[int, ...]) -> tuple[int, ...]:
    if any(extent < 0 for extent in dims) or math.prod(dims) > MAX_ELEMENTS:
        raise ModelError(f"the shape {dims} is negative or has over {MAX_ELEMENTS} elements")
    return dims


def _decode_varints(data: memoryview) -> Array:
    octets = np.frombuffer(data, np.uint8)
    lasts = np.flatnonzero(octets < 0x80)
    lengths = np.diff(lasts, prepend=-1)
    if octets[-1] >= 0x80 or lengths.max() > 10:
        raise ValueError("its integers are malformed")
    values = octets[lasts].astype(np.uint64)
    for back in range(1, lengths.max()):
        longer = np.flatnonzero(lengths > back)
        values[longer] = values[longer] << 7 | octets[lasts[longer] - back] & 0x7F
    return values
