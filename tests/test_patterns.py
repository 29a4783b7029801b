"""Spelled-out ops are recognised and near misses are not. ONNX Runtime judges both."""

from collections import Counter

import numpy as np
import pytest
from onnx.parser import parse_node

from clsched.compiler import traced_for
from clsched.compiler.rewrite import live_calls
from clsched.onnx import load
from clsched.ops import Attention, Elementwise
from support import CPU, GPU, check_onnx, launches, normal, onnx_model, plan_for

LOWEST = float(np.finfo(np.float32).min)
NUMBERS = {
    "zero": 0,
    "half": 0.5,
    "one": 1,
    "two": 2,
    "three": 3,
    "eps": 1e-5,
    "root2": 2**0.5,
    "cubic": 0.044715,
    "slope": (2 / np.pi) ** 0.5,
    "lowest": LOWEST,
    "minus_inf": -np.inf,
}


class Spelled:
    """A model from lines of ONNX's text syntax, whose outputs are y and any z. It is checked."""

    def __init__(self, text, inputs, constants=None, varying=(0,), **options):
        nodes = [parse_node(line) for line in text.replace(";", "\n").split("\n") if line.strip()]
        known = {name: np.float32(number) for name, number in NUMBERS.items()} | (constants or {})
        used = {name: known[name] for node in nodes for name in node.input if name in known}
        outputs = [name for node in nodes for name in node.output if name in ("y", "z")]
        model = onnx_model(nodes, inputs, outputs, used, opset=17, varying=varying)
        self.outputs = check_onnx(model, inputs, **options)
        graph = load(model.SerializeToString())
        _, _, traced = traced_for(graph, [array.shape for array in inputs.values()])
        self.ops = [call.op for call in live_calls(traced)]
        self.names = {
            op.function if isinstance(op, Elementwise) else type(op).__name__ for op in self.ops
        }
        self.launches = Counter(each.family for each in launches(plan_for(graph, inputs)))

    @property
    def attention(self):
        return next((op for op in self.ops if isinstance(op, Attention)), None)


LAYER_NORM = """
    m = ReduceMean<axes=[-1]>(x); d = Sub(x, m); s = Pow(d, two); v = ReduceMean<axes=[-1]>(s)
    e = Add(v, eps); r = Sqrt(e); n = Div(d, r); g = Mul(n, w); y = Add(g, w)"""
RMS_NORM = """
    s = Pow(x, two); v = ReduceMean<axes=[-1]>(s); e = Add(v, eps); r = Sqrt(e)
    i = Reciprocal(r); n = Mul(x, i); y = Mul(w, n)"""
GELU = "a = Div(x, root2); b = Erf(a); c = Add(b, one); d = Mul(x, c); y = Mul(d, half)"
GELU_TANH = """
    h = Mul(x, half); c = Pow(x, three); d = Mul(c, cubic); e = Add(x, d); f = Mul(e, slope)
    t = Tanh(f); u = Add(t, one); y = Mul(h, u)"""
SILU = "s = Sigmoid(x); y = Mul(s, x)"


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (LAYER_NORM, "Normalize"),
        (RMS_NORM, "Normalize"),
        (GELU, "gelu"),
        (GELU_TANH, "gelu_tanh"),
        (SILU, "silu"),
    ],
    ids=["layer", "rms", "gelu", "tanh", "silu"],
)
def test_norms_and_activations_are_one_launch(rng, text, name):
    model = Spelled(text, {"x": normal(rng, 2, 6, 6) * 2}, {"w": normal(rng, 6)})
    assert name in model.names
    assert model.launches.total() == 1


@pytest.mark.parametrize(
    ("text", "old", "new", "name"),
    [
        (LAYER_NORM, "Div(d, r)", "Div(x, r)", "Normalize"),
        (LAYER_NORM, "Pow(d, two)", "Mul(d, x)", "Normalize"),
        (LAYER_NORM, "[-1]>(s)", "[-1], keepdims=0>(s)", "Normalize"),
        (LAYER_NORM, "e = Add(v, eps); r = Sqrt(e)", "e = Sqrt(v); r = Add(e, half)", "Normalize"),
        (RMS_NORM, "Reciprocal(r)", "Div(two, r)", "Normalize"),
        (GELU, "Div(x, root2)", "Div(x, two)", "gelu"),
        (GELU, "Mul(x, c)", "Mul(a, c)", "gelu"),
        (GELU_TANH, "Pow(x, three)", "Pow(x, two)", "gelu_tanh"),
        (SILU, "s = Sigmoid(x)", "a = Mul(x, two); s = Sigmoid(a)", "silu"),
    ],
    ids=lambda value: value if "(" in value and len(value) < 30 else "",
)
def test_near_misses_keep_their_arithmetic(rng, text, old, new, name):
    inputs, weights = {"x": normal(rng, 6, 6, 6)}, {"w": normal(rng, 6)}
    assert name not in Spelled(text.replace(old, new), inputs, weights).names


@pytest.mark.parametrize("change", [("[-1]>(x)", "[1]>(x)"), ("Add(g, w)", "Add(g, v)")], ids=str)
def test_norms_with_other_means_or_other_readers(rng, change):
    Spelled(LAYER_NORM.replace(*change), {"x": normal(rng, 2, 6, 6)}, {"w": normal(rng, 6)})


def attention(masking, weights="w = Softmax<axis=-1>(m)"):
    """`masking` makes m of the scores s."""
    scores = "t = Transpose<perm=[0,1,3,2]>(k); p = MatMul(q, t); s = Div(p, three)"
    return f"{scores}; {masking}; {weights}; y = MatMul(w, v)"


@pytest.fixture
def heads(rng):
    """Of the mask's samples, one is padded at its start and one is all padding."""
    mask = np.ones((3, 1, 1, 6), np.int64)
    mask[1, ..., :2] = mask[2] = 0
    return {name: normal(rng, 3, 2, 6, 8) for name in "qkv"} | {"mask": mask}


KEPT = "b = Cast<to=9>(mask)"
MASKINGS = {
    "bert": "f = Cast<to=1>(mask); n = Sub(one, f); a = Mul(n, lowest); m = Add(s, a)",
    "addend": f"{KEPT}; a = Where(b, zero, lowest); m = Add(s, a)",
    "masked_fill": f"{KEPT}; n = Not(b); m = Where(n, lowest, s)",
    "nan": f"{KEPT}; m = Where(b, s, minus_inf)",
    "causal": f"{KEPT}; c = And(b, lower); a = Where(c, zero, lowest); m = Add(s, a)",
    "causal, then added": f"{KEPT}; c = Where(lower, s, lowest); a = Where(b, zero, lowest);"
    "m = Add(c, a)",
    "causal, then filled": f"{KEPT}; c = Where(lower, s, minus_inf); m = Where(b, c, lowest)",
    "capped": f"{KEPT}; c = Tanh(s); d = Mul(c, three); m = Where(b, d, lowest)",
    "window": "m = Where(band, s, lowest)",
}
TRIANGLES = {"lower": np.tri(6, dtype=bool), "band": np.tri(6, 6, 1) != np.tri(6, 6, -2)}


@pytest.mark.parametrize("masking", MASKINGS)
def test_masks_give_the_models_own_result(heads, masking):
    model = Spelled(attention(MASKINGS[masking]), heads, TRIANGLES)
    assert (model.attention.causal == 0) == (masking == "causal")
    if masking in ("addend", "nan", "causal", "capped", "window"):
        assert model.launches.total() == 1


@pytest.mark.parametrize("facts", [CPU, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize("hidden", [LOWEST, -1e9, -1e4])
def test_large_mask_constants_survive_fp16(heads, hidden, facts):
    """Also where the softmax stays a kernel of its own, as its weights are an output."""
    text, constants = attention(MASKINGS["bert"]), {"lowest": np.float32(hidden)}
    for each in (text, f"{text}; z = Identity(w)"):
        model = Spelled(each, heads, constants, precision="fp16", facts=facts)
        assert bool(model.attention) == (each == text)
        assert np.isfinite(model.outputs["y"]).all()


def test_nans_that_the_model_zeroes(heads):
    weights = "u = Softmax<axis=-1>(m); bad = IsNaN(u); w = Where(bad, zero, u)"
    model = Spelled(attention(MASKINGS["nan"], weights), heads)
    assert model.launches.total() == 1
    assert not model.outputs["y"][2].any()


@pytest.mark.parametrize(
    "text",
    [
        attention("m = Identity(s)", "w = Softmax<axis=2>(m)"),
        attention("m = Identity(s)", "w = LogSoftmax<axis=-1>(m)"),
        attention("c = Tanh(s); m = Tanh(c)"),
        attention(f"{KEPT}; a = Where(b, s, two); m = Mul(a, half)"),
        attention("m = Identity(s); z = Relu(s)"),
        attention("m = Identity(s)", "u = Softmax<axis=-1>(m); w = Mul(u, u)"),
    ],
    ids=["axis", "log", "capped twice", "scaled last", "scores read", "squared"],
)
def test_near_misses_of_attention(heads, text):
    assert Spelled(text, heads).attention is None


def test_a_slice_of_a_causal_table(rng):
    """As in GPT-2, for queries that follow cached keys."""
    masking = """
        keys = Shape<start=2, end=3>(k); queries = Shape<start=2, end=3>(q)
        past = Sub(keys, queries); rows = Slice(table, past, keys, two_)
        seen = Slice(rows, zero_, keys, three_); m = Where(seen, s, lowest)"""
    inputs = {name: normal(rng, 2, 2, n, 4) for name, n in zip("qkv", (3, 7, 7), strict=True)}
    constants = {
        "zero_": [0],
        "two_": [2],
        "three_": [3],
        "table": np.tri(16, dtype=bool)[None, None],
    }
    model = Spelled(attention(masking), inputs, constants, varying=(0, 2))
    assert (model.attention.causal, model.launches.total()) == (4, 1)


def test_grouped_keys_are_read_in_place(rng):
    repeated = "{0}1 = Unsqueeze({0}0, axis); {0}2 = Expand({0}1, copies); {0} = Reshape({0}2, all)"
    text = ";".join([*map(repeated.format, "kv"), attention("m = Identity(s)")])
    inputs = {"q": normal(rng, 2, 6, 5, 4), "k0": normal(rng, 2, 2, 7, 4)}
    constants = {"axis": [2], "copies": [3, 1, 1], "all": [0, 6, -1, 4]}
    model = Spelled(text, inputs | {"v0": normal(rng, 2, 2, 7, 4)}, constants, varying=(0, 2))
    assert model.launches.total() == 1


@pytest.mark.parametrize(("order", "count"), [("n, a", 1), ("a, n", 3)])
def test_rotary_embedding(rng, order, count):
    text = f"""
        a, b = Split<axis=2>(x); n = Neg(b); r = Concat<axis=-1>({order})
        c = Mul(x, cos); s = Mul(r, sin); y = Add(c, s)"""
    angles = {name: normal(rng, 5, 8) for name in ("cos", "sin")}
    assert Spelled(text, {"x": normal(rng, 2, 5, 8)}, angles).launches.total() == count


def test_sibling_products_are_merged(rng):
    text = """
        a = MatMul(x, wq); q = Add(a, bq); k = MatMul(x, wk); c = MatMul(x, wv); v = Add(bv, c)
        t = Transpose<perm=[0,2,1]>(k); s = MatMul(q, t); w = Softmax(s); y = MatMul(w, v)"""
    shapes = {"wq": (8, 4), "bq": (4,), "wk": (8, 4), "wv": (8, 12), "bv": (12,)}
    weights = {name: normal(rng, *shape) / 2 for name, shape in shapes.items()}
    assert Spelled(text, {"x": normal(rng, 2, 5, 8)}, weights).launches.total() == 2


def test_an_activation_moves_across_views(rng):
    text = "p = MatMul(x, w); r = Reshape(p, to); t = Transpose<perm=[1,2,0]>(r);"
    text += "a = Add(t, b); y = Relu(a)"
    constants = {"w": normal(rng, 4, 6), "to": [0, 2, 3], "b": normal(rng, 2, 3, 1)}
    assert Spelled(text, {"x": normal(rng, 5, 4)}, constants).launches.total() == 1


def test_what_is_rounded_stays_float32_in_fp16():
    text = "p = MatMul(x, w); t = Transpose(p); z = Relu(p); y = Floor(t)"
    x = np.float32([[1000, 0.75], [3000, 1.5]])
    model = Spelled(text, {"x": x}, {"w": np.float32([[1, 2], [1, 1]])}, precision="fp16")
    assert model.outputs["y"].tolist() == [[1000, 3001], [2000, 6001]]


def test_heads_that_were_merged_with_the_batch_are_read_in_place(rng):
    """As in PyTorch's MultiheadAttention."""
    split = "{0}1 = Reshape({0}0, merged); {0}2 = Transpose<perm=[1,0,2]>({0}1);"
    split += "{0} = Reshape({0}2, to)"
    text = "q0, k0, v0 = Split<axis=2>(x);" + ";".join(map(split.format, "qkv"))
    text += ";" + attention("m = Identity(s)")
    constants = {"merged": [5, 6, 4], "to": [2, 3, 5, 4]}
    assert Spelled(text, {"x": normal(rng, 5, 2, 36)}, constants, varying=()).launches.total() == 1


def test_a_residual_does_the_copy_that_a_reshape_needs(rng):
    """As when Swin joins its windows."""
    text = """
        p = MatMul(x, w); r = Reshape(p, windows); t = Transpose<perm=[0,2,1,3]>(r)
        u = Reshape(t, flat); y = Add(u, residual)"""
    constants = {"w": normal(rng, 4, 4), "windows": [2, 3, 5, 4], "flat": [30, 4]}
    inputs = {"x": normal(rng, 30, 4), "residual": normal(rng, 30, 4)}
    assert Spelled(text, inputs, constants, varying=()).launches.total() == 2


def test_a_roll_is_one_launch_with_what_follows(rng):
    text = """
        a, b = Split<axis=1>(x, cut); r = Concat<axis=1>(b, a)
        c, d = Split<axis=2>(r, cut); s = Concat<axis=2>(d, c); y = Add(s, x)"""
    assert Spelled(text, {"x": normal(rng, 2, 7, 7, 4)}, {"cut": [2, 5]}).launches.total() == 1
