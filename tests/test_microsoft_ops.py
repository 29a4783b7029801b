"""ONNX Runtime's own fused operators, against it."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node
from onnx_cases import check_cases, together

from clsched import ModelError
from support import check_onnx, normal, onnx_model, run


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
