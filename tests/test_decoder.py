"""A Llama-style layer as exporters write it, generating with a growing key-value cache."""

import anyio
import numpy as np
import pytest
from onnx import parser

from clsched.onnx import load
from support import (
    CPU,
    GPU,
    assert_close,
    engine_for,
    launches,
    normal,
    onnxruntime_outputs,
    plan_for,
)

REPEATED = """
    {0}_all = Concat<axis=2>(past_{0}, {0}_new)
    {0}_spread = Unsqueeze({0}_all, two)
    {0}_copies = Expand({0}_spread, copies)
    {0} = Reshape({0}_copies, all_heads)"""
MODEL = parser.parse_model(f"""
<ir_version: 10, opset_import: ["" : 18]>
layer (
    float[a, 4, b, 8] q, float[c, 2, d, 8] k_new, float[e, 2, f, 8] v_new,
    float[g, 2, h, 8] past_k, float[i, 2, j, 8] past_v, int64[m, n] mask
) => (float[?, 4, ?, 8] y, float[?, 2, ?, 8] k_all, float[?, 2, ?, 8] v_all)
<
    int64[1] one = {{1}}, int64[1] two = {{2}}, int64[2] middle = {{1, 2}},
    int64[3] copies = {{2, 1, 1}}, int64[4] all_heads = {{0, 4, -1, 8}},
    int64 first = {{0}}, int64 step = {{1}}, int64 third = {{2}},
    float zero = {{0}}, float lowest = {{-3.4028234e38}}, float scale = {{0.35}}
> {{
    {REPEATED.format("k")}
    {REPEATED.format("v")}
    past_shape = Shape(past_k)
    past = Gather(past_shape, third)
    query_shape = Shape(q)
    length = Gather(query_shape, third)
    total = Add(past, length)
    keys = Range(first, total, step)
    positions = Range(past, total, step)
    queries = Unsqueeze(positions, one)
    seen = LessOrEqual(keys, queries)
    real = Cast<to=9>(mask)
    padding = Unsqueeze(real, middle)
    kept = And(seen, padding)
    addend = Where(kept, zero, lowest)
    flipped = Transpose<perm=[0, 1, 3, 2]>(k)
    dots = MatMul(q, flipped)
    scores = Mul(dots, scale)
    masked = Add(scores, addend)
    weights = Softmax(masked)
    y = MatMul(weights, v)
}}""")


def request(rng, length, past_k, past_v):
    """The second sample is padded on the left, so its first queries see no key."""
    mask = np.ones((2, past_k.shape[2] + length), np.int64)
    mask[1, :2] = 0
    new = {name: normal(rng, 2, 2, length, 8) for name in ("k_new", "v_new")}
    return {
        "q": normal(rng, 2, 4, length, 8),
        **new,
        "past_k": past_k,
        "past_v": past_v,
        "mask": mask,
    }


@pytest.mark.parametrize("length", [1, 5])
def test_only_the_cache_is_copied(rng, length):
    past = normal(rng, 2, 2, 9, 8)
    plan = plan_for(load(MODEL.SerializeToString()), request(rng, length, past, past))
    assert [launch.family for launch in launches(plan)] == [*["map"] * 4, "attention_tiled"]


@pytest.mark.parametrize(("facts", "kept"), [(CPU, False), (GPU, True)], ids=["host", "device"])
def test_generating_compiles_only_at_a_new_size_class(rng, facts, kept):
    async def main():
        cache = held = [np.zeros((2, 2, 0, 8), np.float32)] * 2
        compiled = []
        async with engine_for(MODEL, facts=facts) as engine:
            for length in (17, *[1] * 14):
                inputs = request(rng, length, *cache)
                want = onnxruntime_outputs(MODEL, inputs)
                inputs["past_k"], inputs["past_v"] = held
                got = await engine.run(inputs, keep_on_device=["k_all", "v_all"] if kept else [])
                assert_close(got["y"], want["y"])
                cache, held = ([each["k_all"], each["v_all"]] for each in (want, got))
                compiled.append(engine.stats().compiled)
        assert compiled == [1, *[2] * 14]

    anyio.run(main)
