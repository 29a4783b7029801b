"""ONNX nodes as ops. Each family's converters stand beside it, in `<family>_onnx.py`."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from attrs import frozen

from clsched.errors import ModelError
from clsched.graph import Op, Value
from clsched.tensor import DType

type Converter = Callable[..., Value | Sequence[Value]]
"""Takes the `OnnxNode` and its inputs; one that is left out is None, or absent if it is last."""

_NUMPY_TYPES = {1: "f4", 2: "u1", 3: "i1", 4: "u2", 5: "i2", 6: "i4", 7: "i8", 9: "?", 10: "f2"}
_NUMPY_TYPES |= {11: "f8", 12: "u4", 13: "u8"}
_REFUSED_TYPES = {8: "string", 14: "complex64", 15: "complex128"}

CONVERTERS: dict[str, Converter] = {}
BUILDERS: dict[str, Callable[[OnnxNode], Op]] = {}
"""For operators that become an op of their own when the model is loaded."""


@frozen(eq=False)
class OnnxNode(Op):
    """Attributes are int, float, str, tuples of those, a constant `Value` or a `Graph`.

    Those that the model leaves out have their schema's default, if it has one.
    """

    op_type: str
    opset: int
    attributes: Mapping[str, Any]
    output_count: int = 1

    def __getitem__(self, name: str) -> Any:
        return self.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def expand(self, *inputs: Value | None) -> Sequence[Value]:
        results = CONVERTERS[self.op_type](self, *inputs)
        return [results] if isinstance(results, Value) else results


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    """Register a converter for operators of the default domain, or for "domain::Operator"."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


@functools.cache
def import_converters() -> None:
    """Fill `CONVERTERS` and `BUILDERS` from every `<family>_onnx.py`."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if module.name.endswith("_onnx"):
            importlib.import_module(f"{__package__}.{module.name}")


def numpy_dtype(code: int) -> DType:
    """The dtype for one of `TensorProto.DataType`."""
    if code in _NUMPY_TYPES:
        return np.dtype(_NUMPY_TYPES[code])
    if code in _REFUSED_TYPES:
        raise ModelError(f"{_REFUSED_TYPES[code]} tensors are not supported")
    from onnx import helper

    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ModelError(f"the element type {code} is unknown") from None
