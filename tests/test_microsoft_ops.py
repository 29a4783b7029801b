"""ONNX Runtime's own fused operators, against it."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node
from onnx_cases import KINDS, check_cases, together

from clsched import ModelError
from clsched.onnx import load
from support import (
    CPU,
    DEVICES,
    assert_close,
    check_onnx,
    launches,
    normal,
    onnx_model,
    onnxruntime_outputs,
    plan_for,
    run,
    run_each,
)


def fused(*cases):
    return [(f"com.microsoft::{name}", *rest) for name, *rest in cases]


def test_activations_and_products(rng):
    inputs = {"x": normal(rng, 2, 3, 4, 8), "m": normal(rng, 5, 8)}
    vector, filters = normal(rng, 8), normal(rng, 3, 3, 3, 3) / 4
    clipped = {"activation": "Clip", "activation_params": [-1.0, 2.0], "pads": [1] * 4}
    leaky = {"activation": "LeakyRelu", "activation_alpha": 0.2, "transB": 1}
    cases = fused(
        ("Gelu", ["x"], {}),
        ("BiasGelu", ["x", vector], {}),
        ("FastGelu", ["x", vector], {}),
        ("QuickGelu", ["x"], {}),
        ("FusedConv", ["x", filters, normal(rng, 3), "x"], clipped),
        ("FusedGemm", ["m", normal(rng, 8, 8), vector], leaky),
        ("FusedMatMul", ["x", "m"], {"transB": 1, "alpha": 0.5}),
        ("TransposeMatMul", ["x", "m"], {"transB": 1}),
        ("FusedMatMul", ["x", normal(rng, 3, 4, 2, 5)], {"transA": 1, "transBatchA": 1}),
    )
    check_cases(cases, inputs)


def test_quantised_products(rng):
    inputs = {"x": normal(rng, 3, 40)}
    weights, scales = rng.integers(-60, 60, (40, 6), np.int8), abs(normal(rng, 6)) / 50
    packed = [rng.integers(0, 256, (6, 3, 8), np.uint8), normal(rng, 18) / 8]
    blocks = {"K": 40, "N": 6, "bits": 4, "block_size": 16}
    cases = fused(
        ("DynamicQuantizeMatMul", ["x", weights, scales, "", normal(rng, 6)], {}),
        ("MatMulNBits", ["x", *packed], blocks),
        ("MatMulNBits", ["x", *packed, rng.integers(0, 256, 12, np.uint8)], blocks),
    )
    check_cases(cases, inputs)


def test_weights_in_blocks(rng):
    inputs = {"i": np.array([[5, 0], [-1, 2]]), "x": normal(rng, 3, 40)}

    def codes(*shape):
        return rng.integers(0, 256, shape, np.uint8)

    bnb, blocks = ["x", codes(120), abs(normal(rng, 8))], {"K": 40, "N": 6, "block_size": 32}
    table, small = [codes(6, 24), "i", normal(rng, 6, 3)], {"block_size": 16}
    nibbles = [rng.integers(-8, 8, shape).astype(ml_dtypes.int4) for shape in ((6, 40), (6, 3))]
    cases = fused(
        ("MatMulBnb4", bnb, blocks | {"quant_type": 0}),
        ("MatMulBnb4", bnb, blocks | {"quant_type": 1}),
        ("MatMulNBits", ["x", codes(6, 2, 32), normal(rng, 6, 2) / 99], blocks | {"bits": 8}),
        ("MatMulNBits", ["x", codes(6, 2, 16), normal(rng, 12) / 8, normal(rng, 12)], blocks),
        ("GatherBlockQuantized", table, small),
        ("GatherBlockQuantized", [*table, codes(6, 2)], small),
        ("GatherBlockQuantized", [codes(6, 48), *table[1:]], small | {"bits": 8}),
        ("GatherBlockQuantized", [nibbles[0], *table[1:], nibbles[1]], small),
        ("GatherBlockQuantized", [nibbles[0], *table[1:]], small | {"gather_axis": 1}),
    )
    check_cases(cases, inputs)


def few_bits_model(rng, bits, zeros, columns=75, dtype=np.float32):
    """Three blocks of 32, and an epilogue."""
    constants = {
        "codes": rng.integers(0, 256, (columns, 3, 4 * bits), np.uint8),
        "scales": (normal(rng, columns * 3) / 2**bits).astype(dtype),
    }
    if zeros:
        constants["zeros"] = rng.integers(0, 256, (columns, -(-3 * bits // 8)), np.uint8)
    settings = {"K": 96, "N": columns, "bits": bits, "block_size": 32, "domain": "com.microsoft"}
    nodes = [
        make_node("MatMulNBits", ["x", *constants], ["product"], **settings),
        make_node("Add", ["product", "bias"], ["y"]),
    ]
    constants["bias"] = normal(rng, columns, dtype=dtype)
    inputs = {"x": np.zeros((1, 1, 96), dtype)}
    return onnx_model(nodes, inputs, constants=constants, varying=(0, 1))


@KINDS
@pytest.mark.parametrize(
    "bits, zeros",
    [(2, False), (4, False), pytest.param(4, True, marks=pytest.mark.oclgrind), (8, True)],
)
def test_few_bits_for_any_number_of_rows(rng, bits, zeros, facts):
    model = few_bits_model(rng, bits, zeros)
    requests = [{"x": normal(rng, *rows, 96)} for rows in ((1, 1), (1, 3), (2, 4), (1, 9))]
    for inputs, got in zip(requests, run_each(model, requests, facts=facts), strict=True):
        assert_close(got, onnxruntime_outputs(model, inputs))


@pytest.mark.parametrize("width", [4, 8, 16])
def test_few_bits_with_halves_and_infinities(rng, width):
    facts = CPU | {"vector_width": width}
    inputs = {"x": normal(rng, 1, 2, 96)}
    inputs["x"][0, 0, 40] = np.inf
    check_onnx(few_bits_model(rng, 4, False, columns=64), inputs, facts=facts)
    model, halves = (
        few_bits_model(rng, 4, True, dtype="f2"),
        {"x": normal(rng, 1, 2, 96, dtype="f2")},
    )
    check_onnx(model, halves, facts=facts, tolerance=2e-3)


def test_a_cpu_reads_few_bits_without_making_floats(rng):
    graph = load(few_bits_model(rng, 4, False).SerializeToString())
    (launch,) = launches(plan_for(graph, {"x": normal(rng, 1, 1, 96)}, DEVICES["cpu"]))
    assert sum(view.footprint for view in launch.reads) < 75 * 96


def test_quantised_embeddings(rng):
    inputs = {name: rng.integers(0, 2, (2, 5), np.int32) for name in ("tokens", "segments")}
    shapes = [(9, 8), (6, 8), (2, 8), (8,), (8,)]
    operands = [*inputs, *(rng.integers(0, 256, shape, np.uint8) for shape in shapes), ""]
    operands += [*abs(normal(rng, 5)) / 99, *rng.integers(0, 256, 5, np.uint8)]
    model = together(fused(("QEmbedLayerNormalization", operands, {})), inputs, outputs=2)
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT
    check_onnx(model, inputs)


def test_norms_in_an_opset_that_lacks_them(rng):
    inputs, scale = {"x": normal(rng, 2, 3, 8)}, normal(rng, 8)
    cases = [
        ("LayerNormalization", ["x", scale, normal(rng, 8)], {}),
        ("SimplifiedLayerNormalization", ["x", scale], {}),
        ("SimplifiedLayerNormalization", ["x", normal(rng, 3, 8)], {"axis": 1, "epsilon": 0.1}),
    ]
    check_cases(cases, inputs, opset=12)


def test_statically_quantised_operators(rng):
    inputs = {
        "x": rng.integers(0, 256, (2, 3, 5, 4), np.uint8),
        "m": rng.integers(0, 256, (3, 20), np.uint8),
        "c": rng.random((2, 3, 5, 4)) < 0.5,
    }
    x, y = ["x", np.float32(0.0317), np.uint8(120)], [np.float32(0.0213), np.uint8(90)]
    other, unit = ["x", np.float32(0.011), np.uint8(7)], [np.float32(1 / 256), np.uint8(0)]
    weights = [
        rng.integers(-60, 60, (6, 20), np.int8),
        abs(normal(rng, 6)) / 300,
        np.zeros(6, "i1"),
    ]
    product = ["m", *x[1:], *weights, rng.integers(-999, 999, 6, np.int32)]
    cases = fused(
        ("QGemm", product, {"transB": 1, "alpha": 0.5}),
        ("QGemm", [*product, *y], {"transB": 1}),
        ("QLinearAdd", [*x, *other, *y], {}),
        ("QLinearMul", [*x, *other, *y], {}),
        ("QLinearSigmoid", [*x, *unit], {}),
        ("QLinearLeakyRelu", [*x, *y], {"alpha": 0.2}),
        ("QLinearSoftmax", [*x, *unit], {"axis": 2, "opset": 13}),
        ("QLinearSoftmax", [*x, *unit], {"axis": 2, "opset": 11}),
        ("QLinearWhere", ["c", *x, *other, *y], {}),
        ("QLinearConcat", [*y, *x, *other], {"axis": 1}),
        ("QLinearAveragePool", [*x, *y], {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1]}),
        ("QLinearGlobalAveragePool", [*x, *y], {"channels_last": 1}),
    )
    model = together(cases, inputs)
    for number, output in enumerate(model.graph.output):
        output.type.tensor_type.elem_type = TensorProto.UINT8 if number else TensorProto.FLOAT
    check_onnx(model, inputs)


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantised_lstm(rng, tmp_path, per_channel):
    from onnxruntime.quantization import quantize_dynamic

    inputs = {"x": normal(rng, 5, 2, 7)}
    weights = {"w": normal(rng, 2, 24, 7) / 3, "r": normal(rng, 2, 24, 6) / 3}
    node = make_node("LSTM", ["x", *weights], ["y"], hidden_size=6, direction="bidirectional")
    path = tmp_path / "quantised.onnx"
    model = onnx_model(node, inputs, constants=weights)
    quantize_dynamic(model, path, per_channel=per_channel, reduce_range=True)
    assert b"DynamicQuantizeLSTM" in path.read_bytes()
    check_onnx(path, inputs, tolerance=2e-2)


@pytest.mark.parametrize("mask, causal", [("lengths", 0), ("mask", 0), ("", 1)])
def test_an_encoder_layer(rng, mask, causal):
    inputs = {
        "tokens": rng.integers(0, 9, (2, 5), np.int32),
        "segments": rng.integers(0, 2, (2, 5), np.int32),
        "mask": np.int32([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]]),
    }
    shapes = {"words": (9, 8), "places": (6, 8), "kinds": (2, 8), "w": (8, 24), "b": (24,)}
    shapes |= dict.fromkeys(("scale", "shift", "bias"), (8,))

    def node(name, inputs, outputs, **attributes):
        return make_node(name, inputs, outputs, domain="com.microsoft", **attributes)

    embedded = ["tokens", "segments", "words", "places", "kinds", "scale", "shift", "mask"]
    nodes = [
        node("EmbedLayerNormalization", embedded, ["x", "lengths"]),
        node("Attention", ["x", "w", "b", mask], ["a"], num_heads=2, unidirectional=causal),
        node("SkipLayerNormalization", ["a", "x", "scale", "shift", "bias"], ["n", "", "", "sum"]),
        node("SkipSimplifiedLayerNormalization", ["n", "sum", "scale"], ["y"], epsilon=1e-5),
    ]
    constants = {name: normal(rng, *shape) / 2 for name, shape in shapes.items()}
    model = onnx_model(nodes, inputs, constants=constants)
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT
    check_onnx(model, inputs)


def test_an_attribute_that_is_not_heeded_is_refused(rng):
    inputs = {"x": normal(rng, 1, 2, 4)}
    cases = fused(("Attention", ["x", normal(rng, 4, 12)], {"num_heads": 1, "do_rotary": 1}))
    with pytest.raises(ModelError, match="do_rotary"):
        run(together(cases, inputs), inputs)
