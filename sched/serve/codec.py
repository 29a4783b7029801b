"""Turns a model's requests into arrays, and its outputs into replies."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from clsched import InputError, ModelError, TensorSpec
from clsched.errors import listed
from clsched.serve import messages
from clsched.serve.config import Config, Reshape
from clsched.serve.replies import Reply
from clsched.serve.tensors import DATATYPES, Array, from_json, to_json

JSON_LENGTH = b"inference-header-content-length"
_REMEMBERED_BYTES = 4096
_NO_PARAMETERS = messages.TensorParameters()


class Port(NamedTuple):
    """An input or output as clients see it."""

    name: str
    dtype: np.dtype[Any]
    datatype: str
    shape: tuple[int, ...]
    """-1 varies."""
    reshape: Reshape | None


class Order(NamedTuple):
    """What a request's JSON asks for."""

    id: str | None
    priority: int
    """The engine's: higher goes first."""
    seconds: float | None
    given: Mapping[str, Array]
    binary: Sequence[tuple[Port, tuple[int, ...], int]]
    """Inputs with their shapes, and their offsets in the binary data."""
    binary_size: int
    outputs: Sequence[tuple[Port, bool]]
    """With whether each is wanted as binary data."""


class Codec:
    def __init__(
        self,
        name: str,
        version: str,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        config: Config,
    ) -> None:
        self.inputs = {spec.name: _port(spec, config.inputs) for spec in inputs}
        self.outputs = {spec.name: _port(spec, config.outputs) for spec in outputs}
        self._identity = {"model_name": name, "model_version": version}
        self._default_level = config.default_priority_level
        # A client of binary tensors mostly sends the same JSON each time.
        self._remembered_order = functools.lru_cache(64)(self._parsed_order)

    def decode(
        self, body: bytes | bytearray, json_length: int | None
    ) -> tuple[Order, dict[str, Array]]:
        if json_length is None:
            hint = ". Binary tensors need the header Inference-Header-Content-Length"
            order = self._order(messages.parsed(body, messages.Inference, hint * (0 in body)))
            json_length = len(body)
        elif json_length > len(body):
            raise InputError("Inference-Header-Content-Length is more than the body's length")
        elif json_length == 0:
            order = self._raw_order(len(body))
        elif json_length <= _REMEMBERED_BYTES:
            order = self._remembered_order(bytes(body[:json_length]))
        else:
            order = self._parsed_order(body[:json_length])
        if len(body) - json_length != order.binary_size:
            raise InputError(
                f"the inputs declare {order.binary_size} bytes of binary data, "
                f"but {len(body) - json_length} follow the JSON"
            )
        inputs = dict(order.given)
        for port, shape, offset in order.binary:
            array = inputs[port.name] = np.ndarray(shape, port.dtype, body, json_length + offset)
            if port.datatype == "BOOL" and array.view(np.uint8).max(initial=0) > 1:
                raise InputError(f"input {port.name!r} is BOOL, so its bytes must be 0 or 1")
        return order, inputs

    def encode(self, order: Order, outputs: Mapping[str, Array]) -> Reply:
        described, parts = [], []
        for port, binary in order.outputs:
            array = outputs[port.name]
            shape = port.reshape.outward(port.name, array.shape) if port.reshape else array.shape
            tensor: dict[str, object] = {
                "name": port.name,
                "datatype": port.datatype,
                "shape": shape,
            }
            if binary:
                tensor["parameters"] = {"binary_data_size": array.nbytes}
                parts.append(array.tobytes())
            else:
                tensor["data"] = to_json(array)
            described.append(tensor)
        content: dict[str, object] = {**self._identity, "outputs": described}
        if order.id is not None:
            content["id"] = order.id
        text = msgspec.json.encode(content)
        if not parts:
            return Reply(text)
        headers = [(JSON_LENGTH, b"%d" % len(text))]
        return Reply(b"".join([text, *parts]), 200, headers, b"application/octet-stream")

    def _parsed_order(self, text: bytes | bytearray) -> Order:
        hint = ". Check Inference-Header-Content-Length"
        return self._order(messages.parsed(text, messages.Inference, hint))

    def _raw_order(self, size: int) -> Order:
        """Triton's raw binary request: no JSON, so the size has to tell the one input's shape."""
        ports = list(self.inputs.values())
        if len(ports) != 1 or ports[0].shape.count(-1) > 1:
            raise InputError("a body without JSON needs one input with at most one free extent")
        port = ports[0]
        free = size // max(1, abs(math.prod(port.shape)) * port.dtype.itemsize)
        shape = tuple(free if extent < 0 else extent for extent in port.shape)
        tensor = messages.Input(port.name, shape, port.datatype, messages.TensorParameters(size))
        parameters = messages.Parameters(binary_data_output=True)
        return self._order(messages.Inference([tensor], parameters=parameters))

    def _order(self, request: messages.Inference) -> Order:
        given, binary, offset = {}, [], 0
        ports = _named("input", request.inputs, self.inputs)
        for port, tensor in zip(ports, request.inputs, strict=True):
            name, size = port.name, (tensor.parameters or _NO_PARAMETERS).binary_data_size
            shape = _checked_shape(port, tensor)
            if (size is None) == (tensor.data is None):
                raise InputError(f"input {name!r} needs either data or binary_data_size")
            if size is None:
                given[name] = from_json(name, tensor.data, tensor.shape, port.dtype).reshape(shape)
                continue
            if size != (needed := math.prod(shape) * port.dtype.itemsize):
                raise InputError(
                    f"input {name!r} has {size} bytes, "
                    f"but {port.datatype} of shape {list(tensor.shape)} takes {needed}"
                )
            binary.append((port, shape, offset))
            offset += size
        parameters = request.parameters or messages.Parameters()
        wanted = request.outputs or [messages.Output(name) for name in self.outputs]
        outputs = []
        for port, output in zip(_named("output", wanted, self.outputs), wanted, strict=True):
            choice = (output.parameters or _NO_PARAMETERS).binary_data
            outputs.append(
                (port, bool(parameters.binary_data_output if choice is None else choice))
            )
        priority = self._default_level - parameters.priority if parameters.priority else 0
        seconds = parameters.timeout / 1e6 if parameters.timeout else None
        return Order(request.id, priority, seconds, given, binary, offset, outputs)


def _port(spec: TensorSpec, reshapes: Mapping[str, Reshape]) -> Port:
    if spec.dtype == object:
        raise ModelError(f"the output {spec.name!r} needs a declared type to be served")
    if spec.dtype.name not in DATATYPES:
        raise ModelError(f"{spec.name!r} is {spec.dtype}, for which the protocol has no datatype")
    declared = (None,) if spec.shape is None else spec.shape
    shape = tuple(extent if isinstance(extent, int) else -1 for extent in declared)
    reshape = reshapes.get(spec.name)
    outer = reshape.outer if reshape else shape
    return Port(spec.name, spec.dtype, DATATYPES[spec.dtype.name], outer, reshape)


def _named(
    kind: str, tensors: Sequence[messages.Input | messages.Output], ports: Mapping[str, Port]
) -> list[Port]:
    found: dict[str, Port] = {}
    for tensor in tensors:
        if tensor.name not in ports:
            raise InputError(f"unknown {kind} {tensor.name!r}. The model has {listed(ports)}")
        if tensor.name in found:
            raise InputError(f"{kind} {tensor.name!r} is listed twice")
        found[tensor.name] = ports[tensor.name]
    return list(found.values())


def _checked_shape(port: Port, tensor: messages.Input) -> tuple[int, ...]:
    """The shape for the engine, which compares it with the model's."""
    if tensor.datatype != port.datatype:
        raise InputError(f"input {port.name!r} must be {port.datatype}, not {tensor.datatype!r}")
    if math.prod(filter(None, tensor.shape)) >= 2**48:  # NumPy refuses these even when empty.
        raise InputError(f"input {port.name!r} has too large a shape: {list(tensor.shape)}")
    return port.reshape.inward(port.name, tensor.shape) if port.reshape else tensor.shape
