"""RandomNormal and RandomNormalLike."""

import math

import numpy as np
import pytest
from onnx_cases import parsed

from support import run, run_each


def noisy(attributes):
    return parsed(f"""(float[N, 1000] x) => (float[N, 1000] a, float[N, 1000] b) {{
        a = RandomNormalLike<mean = 3.0, scale = 2.0 {attributes}>(x)
        b = RandomNormalLike<mean = 3.0, scale = 2.0>(x)
    }}""")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_noise_is_normal_and_never_repeats(precision):
    inputs = {"x": np.zeros((100, 1000), np.float32)}
    first, second = run_each(noisy(""), [inputs] * 2, precision=precision)
    draws = (np.stack([first["a"], first["b"], second["a"]]).reshape(3, -1) - 3) / 2
    # Each bound is over six standard deviations.
    for edge in (-3, -2, -1, -0.3, 0, 0.5, 1.5, 2.5):
        assert abs((draws < edge).mean() - (1 + math.erf(edge / math.sqrt(2))) / 2) < 0.006
    series = [*draws, np.roll(draws[0], 1), np.roll(draws[0], 1000)]
    assert abs(np.corrcoef(series) - np.eye(5)).max() < 0.02


def test_a_seed_fixes_the_series():
    requests = [{"x": np.zeros((1, 1000), np.float32)}] * 2
    one, other = ([y["a"] for y in run_each(noisy(", seed = 5.0"), requests)] for _ in range(2))
    np.testing.assert_array_equal(one, other)
    assert not np.array_equal(*one)


def test_a_model_of_no_inputs():
    y = run(
        parsed("() => (float16[3, 5] y) { y = RandomNormal<shape = [3, 5], dtype = 10>() }"), {}
    )
    assert (y["y"].dtype, y["y"].shape) == (np.float16, (3, 5))
    assert len(np.unique(y["y"])) > 10
