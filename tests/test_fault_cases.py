"""Kinds of fault that users of other engines met. Memory's growth is in test_budget.py."""

import numpy as np
import pytest
from onnx.helper import make_node
from onnx_cases import KINDS, check_cases, parsed, together

from clsched import InputError
from support import assert_close, engine_for, normal, onnx_model, onnxruntime_outputs, run, run_each

LOWEST, HIGHEST = -(2**63), 2**63 - 1


@pytest.mark.oclgrind
@KINDS
def test_an_average_never_counts_beyond_the_padding(facts):
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
    x = np.arange(1, 17, dtype=np.float32).reshape(1, 1, 4, 4)
    want = np.float32([[[[14 / 9, 30 / 9, 2], [57 / 9, 11, 6], [4.5, 7.5, 4]]]])
    cases = [("AveragePool", ["x"], {**window, "count_include_pad": 1})]
    check_cases(cases, {"x": x}, want=[want], facts=facts)


@pytest.mark.oclgrind
@pytest.mark.parametrize("varying", [(), (0,)])
def test_slices_at_the_ends_of_int64(varying):
    spans = {
        (-1, LOWEST, -1): [4, 3, 2, 1, 0],
        (HIGHEST, LOWEST, -2): [4, 2, 0],
        (HIGHEST, LOWEST, LOWEST): [4],
        (LOWEST, HIGHEST, HIGHEST): [0],
        (LOWEST, HIGHEST, 1): [0, 1, 2, 3, 4],
        (HIGHEST, HIGHEST, 1): [],
        (2**32 + 1, 2**32 + 3, 1): [],
        (1, 2**32 + 2, 2**32 + 1): [1],
    }
    cases = [("Slice", ["x", *np.array([[a], [b], [0], [step]])], {}) for a, b, step in spans]
    x, want = np.arange(5), [np.array(each, np.int64) for each in spans.values()]
    check_cases(cases, {"x": x}, want=want, varying=varying)
    model = parsed("""(int64[N] x, int64[1] a, int64[1] b, int64[1] step) => (int64[?] y) {
        y = Slice(x, a, b, "", step)
    }""")
    requests = [{"x": x, "a": [a], "b": [b], "step": [step]} for a, b, step in spans]
    assert [each["y"].tolist() for each in run_each(model, requests)] == list(spans.values())


INDEXED = {
    "Gather": ("float[2, 3] x, int64[2] i", "Gather<axis = 1>(x, at)"),
    "GatherElements": ("float[2, 3] x, int64[2, 1] i", "GatherElements<axis = 1>(x, at)"),
    "GatherND": ("float[2, 3] x, int64[2, 1] i", "GatherND<batch_dims = 1>(x, at)"),
    "ScatterElements": ("float[2, 3] x, int64[2, 1] i", "ScatterElements<axis = 1>(x, at, new)"),
}


@pytest.mark.oclgrind
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("source", ["Identity(i)", "Max(i, i)"], ids=["input", "computed"])
@pytest.mark.parametrize("operator", INDEXED)
async def test_a_bad_index_is_named_and_the_next_request_works(operator, source):
    """Index 3 lies within the tensor, but not within its axis."""
    signature, call = INDEXED[operator]
    model = parsed(f"""({signature}) => (float[?] y) {{
        at = {source}
        new = Constant<value = float[2, 1] {{8, 9}}>()
        [lookup] z = {call}
        flat = Constant<value_ints = [-1]>()
        y = Reshape(z, flat)
    }}""")

    def inputs(index):
        shape = (2,) if operator == "Gather" else (2, 1)
        return {"x": np.float32([[1, 2, 3], [4, 5, 6]]), "i": np.reshape([index, 0], shape)}

    async with engine_for(model) as engine:
        for index in (3, -4, 2**32, LOWEST, HIGHEST):
            with pytest.raises(InputError, match=rf"'lookup'.* {index}\b"):
                await engine.run(inputs(index))
            assert_close(await engine.run(inputs(-3)), onnxruntime_outputs(model, inputs(-3)))


@KINDS
@pytest.mark.parametrize("dtype, precision", [("float32", "fp16"), ("float16", "fp32")])
def test_sums_of_halves_neither_overflow_nor_stall(facts, dtype, precision):
    inputs = {"x": np.full((1, 2, 112, 112), 10, dtype)}
    # After a convolution the tens are stored as halves.
    first = [
        make_node("Cast", ["x"], ["same"], to=1 if dtype == "float32" else 10),
        make_node("ReduceMin", ["same"], ["ten"]),
        make_node("Div", ["ten", "ten"], ["one"]),
        make_node("Concat", ["one", "one"], ["w"], axis=0),
        make_node("Conv", ["x", "w"], ["t"], group=2),
    ]
    cases = [
        ("GlobalAveragePool", ["t"], {}, 10),
        ("AveragePool", ["t"], {"kernel_shape": [110, 112]}, 10),
        ("ReduceMean", ["t"], {}, 10),
        ("ReduceL2", ["t", np.array([2, 3])], {}, 1120),
        ("GlobalLpPool", ["t"], {}, 1120),
        ("Conv", ["t", np.full((1, 2, 112, 112), 2**-8, dtype)], {}, 980),
    ]
    model = together([case[:3] for case in cases], inputs, first=first)
    outputs = run(model, inputs, facts=facts, precision=precision)
    for case, got in zip(cases, outputs.values(), strict=True):
        np.testing.assert_allclose(got, case[3], 1e-5, err_msg=case[0])


def test_sums_of_constant_halves_do_not_overflow():
    tens = np.full((112, 112), 10, np.float16)
    cases = [("ReduceL2", [tens], {"keepdims": 0}), ("ReduceMean", [tens], {"keepdims": 0})]
    check_cases(cases, {}, want=[np.float16(1120), np.float16(10)])


@KINDS
def test_one_convolution_at_changing_shapes(rng, facts):
    sizes = [(1, 8, 8), (4, 8, 8), (1, 8, 8), (3, 5, 7), (0, 8, 8), (4, 7, 6), (1, 8, 8)]
    requests = [{"x": normal(rng, batch, 3, *image)} for batch, *image in sizes]
    node = make_node("Conv", ["x", "w"], ["y"], strides=[2, 1], auto_pad="SAME_UPPER")
    model = onnx_model(node, requests[0], None, {"w": normal(rng, 5, 3, 3, 3)}, varying=(0, 2, 3))
    for inputs, got in zip(requests, run_each(model, requests, facts=facts), strict=True):
        assert_close(got, onnxruntime_outputs(model, inputs))
