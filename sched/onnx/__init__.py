"""ONNX files to graphs. Most models load without importing the onnx package, which is slow."""

from __future__ import annotations

import os
from pathlib import Path

from clsched.errors import ModelError
from clsched.graph import Graph

__all__ = ["load"]


def load(model: str | os.PathLike[str] | bytes) -> Graph:
    """The graph of an ONNX file or of its bytes. Later changes to the file do not affect it."""
    # Converters import this package's `tensors`, and the importer imports them.
    from clsched.onnx.files import parse_model, read_file
    from clsched.onnx.importer import convert_model

    path = None
    try:
        if isinstance(model, str | os.PathLike):
            contents = read_file(path := Path(model))
        else:
            contents = memoryview(model if isinstance(model, bytes) else bytes(memoryview(model)))
        return convert_model(parse_model(contents), path)
    except ModelError as error:
        raise ModelError(f"cannot load {path or 'the model'}: {error}") from error
