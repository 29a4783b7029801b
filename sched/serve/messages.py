"""The JSON that clients send. Unknown fields are ignored, and null is as good as absent."""

import json
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from clsched import InputError
from clsched.serve.replies import Refused

MAX_JSON = 32 << 20
"""Parsing holds the interpreter's lock, and takes many times the text's memory."""
MAX_CONTAINERS = 1_000_000
"""Arrays and objects, which cost ten times what numbers do."""
MAX_CONTROL = 1 << 16
"""For the bodies of all requests but inference."""
_Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class TensorParameters(Struct, frozen=True):
    binary_data_size: _Count | None = None
    binary_data: bool | None = None
    classification: Any = None
    shared_memory_region: Any = None

    def __post_init__(self) -> None:
        if self.classification or self.shared_memory_region:
            raise ValueError("classification and shared memory are not supported")


class Input(Struct):
    name: str
    shape: Annotated[tuple[_Count, ...], Meta(max_length=32)]
    datatype: str
    parameters: TensorParameters | None = None
    data: Any = None


class Output(Struct):
    name: str
    parameters: TensorParameters | None = None


class Parameters(Struct, frozen=True):
    priority: _Count | None = None
    timeout: _Count | None = None
    binary_data_output: bool | None = None
    sequence_id: Any = None

    def __post_init__(self) -> None:
        if self.sequence_id:
            raise ValueError("sequences are not supported")


class Inference(Struct):
    inputs: list[Input]
    outputs: list[Output] | None = None
    parameters: Parameters | None = None
    id: str | None = None

    def __post_init__(self) -> None:
        (self.id or "").encode()  # It is sent back, and JSON can spell half a surrogate pair.


class Index(Struct):
    ready: bool | None = None


class Control(Struct):
    parameters: dict[str, Any] | None = None


def parsed[T](text: bytes | bytearray, kind: type[T], hint: str = "") -> T:
    """Unlike msgspec's parser, Python's takes a BOM, and the NaN that tritonclient writes."""
    if len(text) > MAX_JSON:
        raise Refused(413, f"the JSON is over {MAX_JSON} bytes: send tensors as binary data")
    if text.count(b"[") + text.count(b"{") > MAX_CONTAINERS:
        raise Refused(413, f"the JSON has over {MAX_CONTAINERS} arrays and objects: send flat data")
    try:
        content = json.loads(text)
    except RecursionError:
        raise InputError("the request's JSON is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"the request is not valid JSON: {error}{hint}") from None
    try:
        return msgspec.convert(content, kind, strict=False)  # People type timeout=1e6.
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"bad request: {error}") from None
