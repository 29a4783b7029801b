"""Reads a model's files, and says what is wrong with one that is no model."""

import os
from pathlib import Path

from clsched.errors import ModelError
from clsched.onnx.messages import ModelProto
from clsched.onnx.wire import WireError, decode
from clsched.spill import Copies

_LFS_POINTER = b"version https://git-lfs"
_FETCH_IT = "it is a Git LFS pointer; fetch the data with `git lfs pull`"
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
_LATER_MARKS = {
    (4, b"TFL3"): "a TFLite model",
    (4, b"ORTM"): "an ONNX Runtime .ort file",
    (8, b'{"'): "a safetensors file, which holds weights but no graph",
}


def read_file(path: Path, copies: Copies, offset: int = 0, length: int | None = None) -> memoryview:
    """A private copy of a regular file, or of a part of it."""
    try:
        if not path.is_file():
            raise ModelError("it is not a file" if path.exists() else "there is no such file")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ModelError(_FETCH_IT)
            size = file.seek(0, 2)
            length = max(size - offset, 0) if length is None else length
            if offset + length <= size:
                contents = copies.read(file, offset, length)
                if len(contents) == length:
                    return contents
    except (OSError, ValueError) as error:
        raise ModelError(str(error)) from error
    raise ModelError(f"it is cut short: {size} bytes, where {offset + length} are needed")


def external_file(model: Path, location: str) -> Path:
    """The real path of a file that a model names. No link may lead it out of the model's folder."""
    # A model that is itself a link may have its data beside the link or beside its target.
    folders = (model.parent.resolve(), model.resolve().parent)
    found = [(folder / location).resolve() for folder in folders]
    path = next((path for path in found if path.exists()), found[0])
    named_inside = not Path(location).anchor and os.pardir not in Path(location).parts
    if not named_inside or not any(map(path.is_relative_to, (*folders, *_blob_stores(folders[0])))):
        raise ModelError(f"its external data {location!r} is outside the model's folder")
    return path


def _blob_stores(folder: Path) -> tuple[Path, ...]:
    """In Hugging Face's cache, files are links into their repository's store or a shared one."""
    for parent in folder.parents:
        if parent.name == "snapshots" and parent.parent.name.startswith("models--"):
            return parent.parent / "blobs", parent.parent.parent / "blobs"
    return ()


def parse_model(contents: memoryview) -> ModelProto:
    """The model, whose tensors' data are views of `contents`."""
    try:
        model = decode(ModelProto, contents)
        if model.graph is None or not model.opset_import:
            raise WireError("it lacks a graph or an opset")
    except WireError as error:
        raise ModelError(_diagnose(contents, f"it is damaged or not ONNX: {error}")) from error
    return model


def _diagnose(contents: memoryview, otherwise: str) -> str:
    head = bytes(contents[:64])
    if not head:
        return "it is empty"
    if head.startswith(_LFS_POINTER):
        return _FETCH_IT
    kinds = [kind for mark, kind in _OTHER_FORMATS.items() if head.lstrip().startswith(mark)]
    kinds = [kind for (at, mark), kind in _LATER_MARKS.items() if head.startswith(mark, at)] + kinds
    return f"it is not an ONNX model but {kinds[0]}" if kinds else otherwise
