"""ONNX Runtime's own operators for attention, against it."""

import math

import anyio
import numpy as np
import pytest
from onnx.helper import make_attribute, make_node
from onnx.numpy_helper import from_array

from clsched import InputError, ModelError
from support import (
    EACH_KIND,
    assert_close,
    check_onnx,
    engine_for,
    normal,
    onnx_model,
    onnxruntime_outputs,
    run,
    run_each,
)

CACHED = ["y", "keys", "values"]


def model_of(name, operands, outputs, inputs, constants=None, **attributes):
    node = make_node(name, operands, outputs, domain="com.microsoft", **attributes)
    return onnx_model(node, inputs, constants=constants)


def tables(rng, pairs):
    angles = normal(rng, 40, pairs)
    return {"cos": np.cos(angles), "sin": np.sin(angles)}


MASKS = {
    "ends": np.int32([7, 5]),
    "ends and starts": np.int32([7, 6, 0, 2]),
    "keys": np.int32([[1] * 7, [0, 0, 1, 1, 1, 1, 1]]),
    "pairs": np.int32(np.arange(42).reshape(2, 3, 7) % 4 != 1),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("causal", [0, 1])
def test_attention_with_a_past(rng, mask, causal):
    inputs = {"x": normal(rng, 2, 3, 8), "mask": MASKS[mask], "past": normal(rng, 2, 2, 2, 4, 4)}
    constants = {"w": normal(rng, 8, 24) / 2, "b": normal(rng, 24)}
    operands, outputs = ["x", "w", "b", "mask", "past"], ["y", "present"]
    settings = {"num_heads": 2, "unidirectional": causal}
    check_onnx(model_of("Attention", operands, outputs, inputs, constants, **settings), inputs)


@pytest.mark.parametrize("columns", [(), (24,)])
def test_quantised_attention(rng, columns):
    inputs = {"x": rng.integers(0, 256, (2, 7, 8), np.uint8), "mask": MASKS["ends"]}
    constants = {
        "w": rng.integers(-60, 60, (8, 24), np.int8),
        "b": normal(rng, 24),
        "x_scale": np.float32(0.01),
        "w_scale": rng.uniform(0.005, 0.02, columns).astype(np.float32),
        "x_zero": np.uint8(120),
        "w_zero": np.zeros(columns, np.int8),
    }
    operands = ["x", "w", "b", "x_scale", "w_scale", "mask", "x_zero", "w_zero"]
    check_onnx(model_of("QAttention", operands, ["y"], inputs, constants, num_heads=2), inputs)


@pytest.mark.parametrize("mask, causal", [("ends", 0), ("keys", 1), ("pairs", 0)])
def test_multi_head_attention_with_a_past(rng, mask, causal):
    inputs = {name: normal(rng, 2, 3, 8) for name in "qkv"}
    inputs |= {"bias": normal(rng, 24), "mask": MASKS[mask], "added": normal(rng, 1, 2, 3, 7)}
    inputs |= {name: normal(rng, 2, 2, 4, 4) for name in ("past_k", "past_v")}
    settings = {"num_heads": 2, "unidirectional": causal, "scale": 0.3}
    check_onnx(model_of("MultiHeadAttention", [*inputs], CACHED, inputs, **settings), inputs)


@pytest.mark.parametrize("keys, values", [((2, 5, 8), (2, 5, 12)), ((2, 2, 5, 4), (2, 2, 5, 4))])
def test_cross_attention(rng, keys, values):
    inputs = {"q": normal(rng, 2, 3, 8), "k": normal(rng, *keys), "v": normal(rng, *values)}
    inputs["bias"] = normal(rng, 28 if len(keys) == 3 else 24)
    check_onnx(model_of("MultiHeadAttention", [*inputs], ["y"], inputs, num_heads=2), inputs)


@pytest.mark.parametrize(
    "shape, places, pairs, settings",
    [
        ((2, 3, 16), [5], 4, {}),
        ((2, 2, 3, 8), [[4, 1, 9], [0, 39, 2]], 4, {"interleaved": 1}),
        ((2, 3, 16), [[4, 1, 9], [0, 39, 2]], 2, {"num_heads": 2, "rotary_embedding_dim": 4}),
    ],
)
def test_rotary_embeddings(rng, shape, places, pairs, settings):
    inputs, constants = {"x": normal(rng, *shape), "places": np.array(places)}, tables(rng, pairs)
    model = model_of("RotaryEmbedding", [*inputs, *constants], ["y"], inputs, constants, **settings)
    check_onnx(model, inputs)
    with pytest.raises(InputError, match="position must be from 0 to 39, not -"):
        run(model, inputs | {"places": inputs["places"] - 50})


def step(rng, length, cached, lengths, total=None):
    """Inputs for four heads of 16, which share two keys."""
    batch = len(lengths)
    return {
        "qkv": normal(rng, batch, length, 128),
        "past_k": normal(rng, batch, 2, cached, 16),
        "past_v": normal(rng, batch, 2, cached, 16),
        "last": np.int32(lengths) - 1,
        "mask": np.ones((batch, total or cached + length), np.int64),
    }


def decoder(rng, more=(), **settings):
    """As exporters write it, with the total taken from a mask's shape."""
    inputs = step(rng, 3, 5, [8, 8]) | dict(more)
    operands = ["qkv", "", "", "past_k", "past_v", "last", "total", "cos", "sin", *dict(more)]
    settings = {"domain": "com.microsoft", "num_heads": 4, "kv_num_heads": 2, **settings}
    nodes = [
        make_node("Shape", ["mask"], ["wide"], start=1),
        make_node("Cast", ["wide"], ["total"], to=6),
        make_node("GroupQueryAttention", operands, CACHED, **settings),
    ]
    model = onnx_model(nodes, inputs, constants=tables(rng, 8))
    for described in model.graph.input:
        described.type.tensor_type.ClearField("shape")
    return model


@EACH_KIND
@pytest.mark.parametrize(
    "settings",
    [{}, {"do_rotary": 1, "local_window_size": 3, "softcap": 2.0, "rotary_interleaved": 1}],
    ids=["plain", "all"],
)
def test_group_query_attention(rng, settings, facts):
    requests = [
        step(rng, 5, 0, [5, 5]),
        step(rng, 6, 0, [6, 2]),
        step(rng, 1, 0, [1]),
        step(rng, 1, 5, [6, 3]),
        step(rng, 1, 6, [2, 7]),
        step(rng, 3, 5, [8]),
        step(rng, 3, 6, [7]),
        # A cache of a fixed size, with room to spare.
        step(rng, 4, 12, [4], total=4),
        step(rng, 1, 12, [5, 9], total=9),
    ]
    model = decoder(rng, **settings)
    for inputs, got in zip(requests, run_each(model, requests, facts=facts), strict=True):
        assert_close(got, onnxruntime_outputs(model, inputs))


@pytest.mark.parametrize("capacity", [3, 6])
def test_a_cache_that_slides(rng, capacity):
    """Only the rows that the operator's text calls resident are compared."""
    model = decoder(rng, do_rotary=1, local_window_size=3, sliding_window_cache=1)
    cases = [(2, [2]), (9, [9]), (4, [11]), (8, [13]), *((1, [n, 15 - n]) for n in (3, 4, 6, 7))]
    requests = [step(rng, length, capacity, ends, total=max(ends)) for length, ends in cases]
    for inputs, got in zip(requests, run_each(model, requests), strict=True):
        want, group = onnxruntime_outputs(model, inputs), capacity - 2
        for sample, end in enumerate(inputs["last"] + 1):
            resident = end - group * max(0, math.ceil((end - capacity) / group))
            for cache in (got["keys"], got["values"], want["keys"], want["values"]):
                cache[sample, :, resident:] = 0
        assert_close(got, want)
    with pytest.raises(InputError, match="must hold its window of 3"):
        run(model, step(rng, 1, 2, [3]))


@pytest.mark.parametrize("length, cached, lengths", [(3, 0, [3, 3]), (3, 5, [8]), (1, 5, [6, 4])])
def test_given_positions_and_a_bias(rng, length, cached, lengths):
    more = {"places": rng.integers(30, size=(len(lengths), length))}
    more["added"] = normal(rng, len(lengths), 1, length, cached + length)
    check_onnx(decoder(rng, more, do_rotary=1), step(rng, length, cached, lengths) | more)


@pytest.mark.oclgrind
def test_a_length_beyond_the_cache_fails_alone(rng):
    model = decoder(rng, do_rotary=1)
    good, answers = step(rng, 1, 5, [4]), []

    async def refused(engine, length):
        with pytest.raises(InputError, match=f"length must be from 1 to 6, not {length}"):
            await engine.run(step(rng, 1, 5, [length]))

    async def answered(engine):
        answers.append(await engine.run(good))

    async def main():
        async with engine_for(model) as engine, anyio.create_task_group() as tasks:
            for length in (0, 7, 1 << 30):
                tasks.start_soon(refused, engine, length)
                tasks.start_soon(answered, engine)

    anyio.run(main)
    assert len(answers) == 3
    for answer in answers:
        assert_close(answer, onnxruntime_outputs(model, good))


def test_what_is_not_heeded_is_refused(rng):
    inputs = step(rng, 3, 5, [8])
    check_onnx(decoder(rng, smooth_softmax=0, k_quant_type="NONE"), inputs)
    with pytest.raises(ModelError, match="'smooth_softmax' is not supported at 1"):
        run(decoder(rng, smooth_softmax=1), inputs)
    more = {"places": np.int64([[5, 6, 7]]), "added": normal(rng, 1, 1, 3, 8)}
    more["sinks"] = normal(rng, 4)
    with pytest.raises(ModelError, match="sinks"):
        run(decoder(rng, more), inputs | more)
    model = decoder(rng)
    model.graph.node[-1].input.extend([""] * 7 + ["last"])
    with pytest.raises(ModelError, match="input 16 is not supported"):
        run(model, inputs)


def test_norms_of_queries_and_keys(rng):
    """ONNX Runtime has them only on GPUs, so it gets operands that NumPy has normalised."""
    inputs, scales = step(rng, 3, 5, [8]), {"q": normal(rng, 16), "k": normal(rng, 16)}
    model, heads = decoder(rng, do_rotary=1), inputs["qkv"].reshape(3, 8, 16).copy()
    for part, scale, epsilon in (
        (heads[:, :4], scales["q"], 0.5),
        (heads[:, 4:6], scales["k"], 1e-6),
    ):
        part *= scale / np.sqrt((part**2).mean(-1, keepdims=True) + epsilon)
    want = onnxruntime_outputs(model, inputs | {"qkv": heads.reshape(1, 3, 128)})
    model.graph.initializer.extend(map(from_array, scales.values(), scales, strict=True))
    model.graph.node[-1].input.extend([""] * 5 + [*scales])
    model.graph.node[-1].attribute.append(make_attribute("q_norm_epsilon", 0.5))
    assert_close(run(model, inputs), want)
