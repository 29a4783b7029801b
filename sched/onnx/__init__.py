"""ONNX files to graphs. Most models load without importing the onnx package, which is slow."""

import os
from pathlib import Path

from clsched.errors import ModelError
from clsched.graph import Graph
from clsched.spill import Copies, release_pages

__all__ = ["load"]


def load(model: str | os.PathLike[str] | bytes, *, on_disk: bool = False) -> Graph:
    """The graph of an ONNX file or of its bytes. Later changes to the file do not affect it.

    With `on_disk`, a large file's weights are kept in a temporary file rather than in memory.
    """
    # Converters import this package's `tensors`, and the importer imports them.
    from clsched.onnx.files import parse_model, read_file
    from clsched.onnx.importer import convert_model
    from clsched.onnx.tensors import TensorStore

    path = None
    try:
        with Copies(on_disk=on_disk) as copies:
            if isinstance(model, str | os.PathLike):
                contents = read_file(path := Path(model), copies)
            else:
                data = model if isinstance(model, bytes) else bytes(memoryview(model))
                contents = memoryview(data)
            graph = convert_model(parse_model(contents), TensorStore(path, copies))
    except ModelError as error:
        raise ModelError(f"cannot load {path or 'the model'}: {error}") from error
    release_pages()
    return graph
