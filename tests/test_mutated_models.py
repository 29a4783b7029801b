"""A damaged model gives one of clsched's errors, or the result that ONNX Runtime gives."""

import collections

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, numpy_helper
from onnx_cases import parsed

from clsched import InputError, ModelError
from support import assert_close, normal, onnxruntime_outputs, run

NETWORK = """(float[N, 3, 6, 6] x) => (float[N, 2] y) {
    c = Conv<pads = [1, 1, 1, 1], strides = [1, 1], group = 1>(x, w, b)
    n = BatchNormalization<epsilon = 0.01>(c, b, b, b, v)
    r = LeakyRelu<alpha = 0.2>(n)
    p = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 0>(r)
    j = Concat<axis = 1>(p, p)
    t = Transpose<perm = [0, 2, 3, 1]>(j)
    shape = Constant<value = int64[2] {0, -1}>()
    f = Reshape(t, shape)
    g = Gemm<transB = 1>(f, m)
    y = Softmax<axis = -1>(g)
}"""

STEPS = """(float[N, 3, 6, 6] x) => (float[?, ?] y) {
    n = Constant<value = int64 {2}>()
    yes = Constant<value = bool {1}>()
    f = Flatten<axis = 3>(x)
    s = Loop(n, yes, f) <body = b (int64 i, bool c, float[?, 6] u) => (bool d, float[?, 6] z) {
        d = Identity(c)
        row = Gather<axis = 0>(f, i)
        z = own.Blend<share = 0.5>(u, row)
    }>
    zero = Constant<value = float {0}>()
    top = ReduceMax<keepdims = 0>(s)
    up = Greater(top, zero)
    y = If(up) <
        then_branch = t () => (float[?, ?] p) {
            starts = Constant<value = int64[2] {1, 0}>()
            ends = Constant<value = int64[2] {9, -1}>()
            p = Slice(s, starts, ends)
        },
        else_branch = e () => (float[?, ?] q) { q = Neg(s) }
    >
}
<domain: "own", opset_import: ["": 21]>
Blend<share>(a, b) => (c) {
    l = LeakyRelu<alpha: float = @share>(a)
    c = Add(l, b)
}"""

EXTREMES = [-(2**63), -(2**31), -7, -2, -1, 0, 1, 2, 3, 5, 2**31, 2**63 - 1]


def original(text, rng):
    model = parsed(text)
    weights = {"w": normal(rng, 2, 3, 3, 3), "b": normal(rng, 2), "m": normal(rng, 2, 36) / 6}
    for name, array in {**weights, "v": np.float32([1, 2])}.items():
        if any(name in node.input for node in model.graph.node):
            model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def with_other_bytes(model, rng):
    contents = bytearray(model.SerializeToString())
    at = rng.integers(len(contents))
    replaced, added = [(1, 1), (1, 1), (1, 0), (0, 1), (8, 8)][rng.integers(5)]
    flipped = bytes([contents[at] ^ 1 << rng.integers(8)])
    contents[at : at + replaced] = flipped if replaced == added == 1 else rng.bytes(added)
    return bytes(contents)


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for inner in value if hasattr(value, "extend") else [value]:
                yield from _messages(inner)


def with_other_fields(model, rng):
    """Still a valid message, but with one odd number, name, operator or tensor."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    messages = list(_messages(model))
    nodes = [each for each in messages if isinstance(each, onnx.NodeProto)]
    changeable = onnx.NodeProto | AttributeProto | onnx.TensorProto
    targets = [each for each in messages if isinstance(each, changeable)]

    def pick(choices):
        return choices[rng.integers(len(choices))]

    def change(items, choices):
        at = rng.integers(len(items) + 1)
        items[at : at + 1] = pick([[], [pick(choices)], [pick(choices)], [pick(choices)]])

    match target := pick(targets):
        case onnx.NodeProto() if rng.random() < 0.3:
            target.op_type = pick(nodes).op_type
        case onnx.NodeProto():
            names = ["", *(name for node in nodes for name in (*node.input, *node.output))]
            change(pick([target.input, target.input, target.output]), names)
        case AttributeProto(type=AttributeProto.INTS):
            change(target.ints, EXTREMES)
        case AttributeProto(type=AttributeProto.INT):
            target.i = pick(EXTREMES)
        case AttributeProto():
            target.type = rng.integers(15)
        case onnx.TensorProto() if target.int64_data and target.dims:
            change(target.int64_data, EXTREMES)
        case onnx.TensorProto() if rng.random() < 0.5:
            change(target.dims, EXTREMES)
        case onnx.TensorProto():
            target.data_type = rng.integers(30)
    return model.SerializeToString()


def has_huge_weight(model):
    sizes = (abs(numpy_helper.to_array(tensor)) for tensor in model.graph.initializer)
    return any(((size > 1e36) & np.isfinite(size)).any() for size in sizes)


def verdict(contents, inputs):
    try:
        got = run(contents, inputs)
    except ModelError, InputError:
        return "refused"
    try:
        want = onnxruntime_outputs(model := onnx.ModelProto.FromString(contents), inputs)
    except Exception:  # It also checks parts of the file that do not bear on the result.
        return "unjudged"
    if not np.isfinite(want.get("y", 0)).all() and has_huge_weight(model):
        return "unjudged"  # Whether a sum overflows depends on its order, and on folding.
    assert_close(got, want, 1e-4)
    return "right"


@pytest.mark.parametrize("count", [40, pytest.param(1500, marks=pytest.mark.soak)])
@pytest.mark.parametrize("mutate", [with_other_bytes, with_other_fields])
@pytest.mark.parametrize("text", [NETWORK, STEPS], ids=["network", "steps"])
def test_mutants(rng, text, mutate, count):
    model, inputs = original(text, rng), {"x": normal(rng, 2, 3, 6, 6)}
    assert verdict(model.SerializeToString(), inputs) == "right"
    verdicts = collections.Counter()
    for seed in range(count):
        print("seed", seed)
        verdicts[verdict(mutate(model, np.random.default_rng(seed)), inputs)] += 1
    assert verdicts["refused"] > verdicts["unjudged"]
