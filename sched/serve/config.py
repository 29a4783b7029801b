"""What a Triton config.pbtxt says about which file answers, and with which shapes."""

import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from clsched import InputError, ModelError

_SCHEMA = {
    "Config": {
        "platform": "string",
        "backend": "string",
        "max_batch_size": "int32",
        "default_model_filename": "string",
        "version_policy": "Policy",
        "dynamic_batching": "Batching",
        "sequence_batching": "Empty",
        "input": "Tensor[]",
        "output": "Tensor[]",
    },
    "Policy": {"latest": "Latest", "all": "Empty", "specific": "Specific"},
    "Latest": {"num_versions": "uint32"},
    "Specific": {"versions": "int64[]"},
    "Batching": {"default_priority_level": "uint64"},
    "Tensor": {"name": "string", "dims": "int64[]", "reshape": "Reshape"},
    "Reshape": {"shape": "int64[]"},
    "Empty": {},
}
"""The part of Triton's ModelConfig that is read. The text format needs no field numbers."""
_BEFORE_LIST = re.compile(r"""\b(?=(?:\s|#.*\n)*\[)|(#.*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')""")
"""The end of a name that a list follows with no colon, or else a comment or a string."""


class Reshape(NamedTuple):
    """A tensor's shape for clients and for the model. Their -1s correspond, in order."""

    outer: tuple[int, ...]
    inner: tuple[int, ...]

    def inward(self, name: str, shape: Sequence[int]) -> tuple[int, ...]:
        if (result := _carried(shape, self.outer, self.inner)) is None:
            raise InputError(f"input {name!r} has the shape {list(shape)}, not {list(self.outer)}")
        return result

    def outward(self, name: str, shape: Sequence[int]) -> tuple[int, ...]:
        if (result := _carried(shape, self.inner, self.outer)) is None:
            raise ModelError(
                f"output {name!r} has the shape {list(shape)}, "
                f"but config.pbtxt says {list(self.inner)}"
            )
        return result


class Config(NamedTuple):
    backend: str = ""
    filename: str = ""
    latest: int | None = 1
    """How many of the highest versions are served. None is all."""
    specific: tuple[int, ...] = ()
    default_priority_level: int = 2
    """One level is more urgent than a request that names none, and the rest are less so."""
    stateful: bool = False
    inputs: Mapping[str, Reshape] = {}
    outputs: Mapping[str, Reshape] = {}

    @property
    def is_onnx(self) -> bool:
        return self.backend in ("", "onnxruntime", "onnxruntime_onnx")


def read_config(folder: Path) -> Config:
    path = folder / "config.pbtxt"
    if not path.exists():
        return Config()
    try:
        # The colon is optional, but protobuf can skip an unknown list only after one.
        text = _BEFORE_LIST.sub(lambda match: match[1] or ":", path.read_text("utf-8-sig"))
        config = text_format.Parse(text, _message_class()(), allow_unknown_field=True)
        policy, batch = config.version_policy, (-1,) * (config.max_batch_size > 0)
        return Config(
            config.backend or config.platform,
            config.default_model_filename,
            None if policy.HasField("all") else policy.latest.num_versions or 1,
            tuple(policy.specific.versions),
            config.dynamic_batching.default_priority_level or Config().default_priority_level,
            config.HasField("sequence_batching"),
            _reshapes(config.input, batch),
            _reshapes(config.output, batch),
        )
    except (OSError, ValueError, text_format.ParseError) as error:
        raise ModelError(f"{path}: {error}") from None


def _reshapes(tensors: Iterable[Any], batch: tuple[int, ...]) -> dict[str, Reshape]:
    reshapes = {}
    for tensor in tensors:
        if tensor.HasField("reshape"):
            outer, inner = (*batch, *tensor.dims), (*batch, *tensor.reshape.shape)
            if outer.count(-1) != inner.count(-1) or math.prod(outer) != math.prod(inner):
                raise ValueError(f"the dims and reshape of {tensor.name!r} differ in size")
            reshapes[tensor.name] = Reshape(outer, inner)
    return reshapes


def _carried(
    shape: Sequence[int], source: Sequence[int], target: Sequence[int]
) -> tuple[int, ...] | None:
    pairs = list(zip(shape, source, strict=False))
    if len(shape) != len(source) or any(fixed not in (-1, extent) for extent, fixed in pairs):
        return None
    free = (extent for extent, fixed in pairs if fixed == -1)
    return tuple(next(free) if fixed == -1 else fixed for fixed in target)


@functools.cache
def _message_class() -> Any:
    described = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="config.proto")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, (field_name, kind) in enumerate(fields.items(), 1):
            label = described.LABEL_REPEATED if kind.endswith("[]") else described.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            if (kind := kind.removesuffix("[]")) in _SCHEMA:
                field.type, field.type_name = described.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = described.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Config"))
