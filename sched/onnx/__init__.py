"""ONNX files to graphs. The onnx package is only imported when a model is loaded."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from clsched.errors import ModelError
from clsched.graph import Graph

if TYPE_CHECKING:
    from onnx import ModelProto

__all__ = ["from_proto", "load"]


def load(model: str | os.PathLike[str] | bytes) -> Graph:
    """The graph of an ONNX file or of its bytes. Later changes to the file do not affect it."""
    from clsched.onnx.files import parse_model, read_file
    from clsched.onnx.importer import convert_model
    from clsched.onnx.tensors import TensorStore

    path = Path(model) if isinstance(model, str | os.PathLike) else None
    try:
        contents = read_file(path) if path else memoryview(bytes(model))  # type: ignore[arg-type]
        store = TensorStore(path)
        return convert_model(parse_model(contents, store), store)
    except ModelError as error:
        raise ModelError(f"cannot load {path or 'the model'!s}: {error}") from error


def from_proto(model: ModelProto) -> Graph:
    """The graph of a model that the onnx package holds, with its external data loaded."""
    from clsched.onnx.importer import convert_model
    from clsched.onnx.tensors import TensorStore

    return convert_model(model, TensorStore())
