"""ONNX's tensors as arrays, however they are stored."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from clsched.errors import ModelError
from clsched.onnx.files import external_file, read_file
from clsched.onnx.messages import SparseTensorProto, TensorProto
from clsched.onnx.wire import integer_array
from clsched.ops.converter import numpy_dtype
from clsched.spill import Copies
from clsched.tensor import MAX_ELEMENTS, Array

_PACKED_PREFIXES = ("int2", "uint2", "int4", "uint4", "float4", "float6")
_EXTERNAL = 1
_COPIED_BYTES = 4096
"""Smaller tensors are copied out of the file, which aligns them."""


class TensorStore:
    """Finds the data of one model's tensors."""

    def __init__(self, path: Path | None = None, copies: Copies | None = None) -> None:
        """`path` is the model's file, beside which its external data lies."""
        self._path = path
        self._copies = copies or Copies()
        self._external: dict[tuple[Path, int, int | None], memoryview] = {}
        self._bytes_read = Counter[Path]()

    def array(self, tensor: TensorProto) -> Array:
        try:
            array = self._decode(tensor)
        except ModelError as error:
            raise ModelError(f"tensor {tensor.name!r}: {error}") from error
        except (ValueError, TypeError, OverflowError, OSError, RuntimeError) as error:
            raise ModelError(f"tensor {tensor.name!r} is damaged: {error}") from error
        array.flags.writeable = False
        return array

    def dense(self, sparse: SparseTensorProto) -> Array:
        if sparse.values is None or sparse.indices is None:
            raise ModelError("a sparse tensor lacks its values or indices")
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
        packed = dtype.name.startswith(_PACKED_PREFIXES)
        size = math.prod(shape) * dtype.itemsize
        if tensor.data_location == _EXTERNAL:
            data = self._read_external(tensor, None if packed else size)
        elif tensor.raw_data:
            data = tensor.raw_data
        elif varints := tensor.int32_data or tensor.int64_data or tensor.uint64_data:
            bits = integer_array(_joined(varints)).astype(f"u{dtype.itemsize}")
            if packed:
                return _unpacked(tensor, int32_data=bits.tolist())
            data = bits.view(np.uint8).data
        else:
            data = _joined(tensor.float_data or tensor.double_data)
        if packed:
            return _unpacked(tensor, raw_data=bytes(data))
        if len(data) != size:
            raise ValueError(f"it holds {len(data)} bytes, and its shape {shape} needs {size}")
        array = np.frombuffer(data, dtype).reshape(shape)
        if dtype.kind == "b":
            return np.asarray(array.view(np.uint8) != 0)
        return array.copy() if size <= _COPIED_BYTES else array

    def _read_external(self, tensor: TensorProto, size: int | None) -> memoryview:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if self._path is None:
            raise ModelError(f"its data is in the file {location!r}: load the model by its path")
        path = external_file(self._path, location)
        offset = int(entries.get("offset", 0))
        length = int(entries["length"]) if "length" in entries else size
        if offset < 0 or (length is not None and length < 0):
            raise ValueError("its offset or length is negative")
        key = (path, offset, length)
        if key not in self._external:
            try:
                self._external[key] = read_file(path, self._copies, offset, length)
                self._bytes_read[path] += len(self._external[key])
                if self._bytes_read[path] > path.stat().st_size:
                    raise ModelError("the tensors in it overlap")
            except ModelError as error:
                raise ModelError(f"its external data {location!r}: {error}") from error
        return self._external[key]


def _shape(dims: tuple[int, ...]) -> tuple[int, ...]:
    if any(extent < 0 for extent in dims) or math.prod(dims) > MAX_ELEMENTS:
        raise ModelError(f"the shape {dims} is negative or has over {MAX_ELEMENTS} elements")
    return dims


def _joined(pieces: list[memoryview]) -> memoryview:
    return pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces))


def _unpacked(tensor: TensorProto, **data: Any) -> Array:
    """Elements narrower than a byte, each in a byte of its own."""
    import onnx

    inline = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, **data)
    return onnx.numpy_helper.to_array(inline)
