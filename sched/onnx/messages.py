"""The parts of onnx.proto that running a model needs, under the same names."""
# ruff: noqa: RUF009 (`one` and `many` make attrs fields)

from attrs import define

from clsched.onnx.wire import many, one


@define(eq=False)
class StringStringEntryProto:
    key: str = one(1, "str", "")
    value: str = one(2, "str", "")


@define(eq=False)
class TensorProto:
    dims: list[int] = many(1, "int")
    data_type: int = one(2, "int", 0)
    float_data: list[memoryview] = many(4, "floats")
    int32_data: list[memoryview] = many(5, "varints")
    int64_data: list[memoryview] = many(7, "varints")
    name: str = one(8, "str", "")
    raw_data: memoryview | None = one(9, "bytes")
    double_data: list[memoryview] = many(10, "doubles")
    uint64_data: list[memoryview] = many(11, "varints")
    external_data: list[StringStringEntryProto] = many(13, lambda: StringStringEntryProto)
    data_location: int = one(14, "int", 0)


@define(eq=False)
class SparseTensorProto:
    values: TensorProto | None = one(1, lambda: TensorProto)
    indices: TensorProto | None = one(2, lambda: TensorProto)
    dims: list[int] = many(3, "int")


@define(eq=False)
class Dimension:
    dim_value: int = one(1, "int", -1)
    dim_param: str = one(2, "str", "")


@define(eq=False)
class TensorShapeProto:
    dim: list[Dimension] = many(1, lambda: Dimension)


@define(eq=False)
class Tensor:
    elem_type: int = one(1, "int", 0)
    shape: TensorShapeProto | None = one(2, lambda: TensorShapeProto)


@define(eq=False)
class TypeProto:
    tensor_type: Tensor | None = one(1, lambda: Tensor)
    sequence_type: memoryview | None = one(4, "bytes")
    map_type: memoryview | None = one(5, "bytes")
    optional_type: memoryview | None = one(9, "bytes")


@define(eq=False)
class ValueInfoProto:
    name: str = one(1, "str", "")
    type: TypeProto | None = one(2, lambda: TypeProto)


@define(eq=False)
class AttributeProto:
    name: str = one(1, "str", "")
    f: float = one(2, "float", 0.0)
    i: int = one(3, "int", 0)
    s: memoryview | None = one(4, "bytes")
    t: TensorProto | None = one(5, lambda: TensorProto)
    g: GraphProto | None = one(6, lambda: GraphProto)
    floats: list[float] = many(7, "float")
    ints: list[int] = many(8, "int")
    strings: list[memoryview] = many(9, "bytes")
    type: int = one(20, "int", 0)
    ref_attr_name: str = one(21, "str", "")
    sparse_tensor: SparseTensorProto | None = one(22, lambda: SparseTensorProto)


@define(eq=False)
class NodeProto:
    input: list[str] = many(1, "str")
    output: list[str] = many(2, "str")
    name: str = one(3, "str", "")
    op_type: str = one(4, "str", "")
    attribute: list[AttributeProto] = many(5, lambda: AttributeProto)
    domain: str = one(7, "str", "")
    overload: str = one(8, "str", "")


@define(eq=False)
class GraphProto:
    node: list[NodeProto] = many(1, lambda: NodeProto)
    name: str = one(2, "str", "")
    initializer: list[TensorProto] = many(5, lambda: TensorProto)
    input: list[ValueInfoProto] = many(11, lambda: ValueInfoProto)
    output: list[ValueInfoProto] = many(12, lambda: ValueInfoProto)
    sparse_initializer: list[SparseTensorProto] = many(15, lambda: SparseTensorProto)


@define(eq=False)
class OperatorSetIdProto:
    domain: str = one(1, "str", "")
    version: int = one(2, "int", 0)


@define(eq=False)
class FunctionProto:
    name: str = one(1, "str", "")
    input: list[str] = many(4, "str")
    output: list[str] = many(5, "str")
    node: list[NodeProto] = many(7, lambda: NodeProto)
    opset_import: list[OperatorSetIdProto] = many(9, lambda: OperatorSetIdProto)
    domain: str = one(10, "str", "")
    attribute_proto: list[AttributeProto] = many(11, lambda: AttributeProto)
    overload: str = one(13, "str", "")


@define(eq=False)
class ModelProto:
    graph: GraphProto | None = one(7, lambda: GraphProto)
    opset_import: list[OperatorSetIdProto] = many(8, lambda: OperatorSetIdProto)
    functions: list[FunctionProto] = many(25, lambda: FunctionProto)
