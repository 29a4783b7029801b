"""Softmax and LogSoftmax in the forms of ONNX's function bodies."""

import numpy as np
import pytest
from onnx_cases import KINDS, parsed

from clsched.onnx import load
from support import check_onnx, launches, normal, plan_for, run


def spelled(last, summed="one"):
    return parsed(f"""(float[N, M] x) => (float[N, M] y) {{
        zero = Constant<value = int64[1] {{0}}>()
        one = Constant<value = int64[1] {{1}}>()
        top = ReduceMax(x, one)
        d = Sub(x, top)
        e = Exp(d)
        total = ReduceSum(e, {summed})
        log = Log(total)
        y = {last}
    }}""")


@pytest.mark.parametrize(
    "last, summed, whole",
    [
        ("Div(e, total)", "one", True),
        ("Sub(d, log)", "one", True),
        ("Div(e, total)", "zero", False),
        ("Div(d, total)", "one", False),
        ("Div(e, log)", "one", False),
        ("Sub(e, total)", "one", False),
        ("Sub(x, log)", "one", False),
    ],
)
def test_only_the_real_thing_becomes_one_launch(rng, last, summed, whole):
    model, inputs = spelled(last, summed), {"x": normal(rng, 5, 19)}
    check_onnx(model, inputs)
    assert (len(launches(plan_for(load(model.SerializeToString()), inputs))) == 1) == whole


@KINDS
@pytest.mark.parametrize("length", [pytest.param(19, marks=pytest.mark.oclgrind), 5000])
def test_log_probabilities_near_zero_keep_their_digits(facts, length):
    x = np.full((4, length), -27, np.float32)
    x[:, 7], x[1, -1], x[2, 0], x[3, 1] = 0, 0, -np.inf, np.nan
    wide = x.astype(np.float64)
    want = wide - np.log1p(np.exp(np.delete(wide, 7, 1)).sum(1, keepdims=True))
    got = run(spelled("Sub(d, log)"), {"x": x}, facts=facts)["y"]
    np.testing.assert_allclose(got, want, 1e-5)
