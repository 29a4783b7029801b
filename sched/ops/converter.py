"""ONNX nodes as ops. Each family's converters stand beside it, in `<family>_onnx.py`."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from attrs import frozen

from clsched.graph import Op, Value

Converter: TypeAlias = Callable[..., Value | Sequence[Value]]
"""Takes the `OnnxNode` and its inputs; one that is left out is None, or absent if it is last."""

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
