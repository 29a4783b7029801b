"""Operators over all their attributes, against ONNX Runtime."""

import numpy as np
import pytest
import random_nodes
from onnx.helper import make_node
from onnx_cases import together
from random_nodes import explicitly_padded, pick

from support import (
    CPU,
    GPU,
    TOLERANCE,
    assert_close,
    normal,
    onnxruntime_outputs,
    run,
    with_non_finite,
)

DRAWS = ["conv", "conv_transpose", "pool", "resize", "pad", "slice_", "gather"]
SETTINGS = {
    "cpu": {"facts": CPU, "precision": "fp32"},
    "gpu": {"facts": GPU, "precision": "fp32"},
    "cpu-fp16": {"facts": CPU, "precision": "fp16"},
    "gpu-fp16": {"facts": GPU, "precision": "fp16"},
    "own-fp16": {"precision": "fp16"},
}


def runs_there(case, shape):
    """ONNX Runtime's pools refuse padding that is as wide as the undilated kernel."""
    operator, _, attributes = explicitly_padded(case, shape)
    pads = attributes.get("pads") if operator.endswith("Pool") else None
    return not pads or (np.array(pads) < attributes["kernel_shape"] * 2).all()


def check_drawn(draw, seed, count, shape=None, *, finite=True, **options):
    """Half of the nodes read an input, and half a computed tensor that has its channels last."""
    rng = np.random.default_rng(seed)
    rank = pick(rng, [1, 2, 2, 2, 3])
    shape = shape or (pick(rng, [1, 2, 3]), pick(rng, [3, 4, 6, 16]), *rng.integers(5, 12, rank))
    inputs = {"last": normal(rng, shape[0], *shape[2:], shape[1]), "x": normal(rng, *shape)}
    if not finite:
        inputs = {name: with_non_finite(rng, array, 1) for name, array in inputs.items()}
    first = [
        make_node("Tanh", ["last"], ["bounded"]),
        make_node("Transpose", ["bounded"], ["t"], perm=np.argsort([0, *range(2, len(shape)), 1])),
    ]
    drawn = (getattr(random_nodes, draw)(rng, "xt"[n % 2], shape) for n in range(count))
    cases = [case for case in drawn if runs_there(case, shape)]
    varying = pick(rng, [(), (0,), (0, 2)])
    got = run(together(cases, inputs, varying=varying, first=first), inputs, **options)
    oracle = together([explicitly_padded(case, shape) for case in cases], inputs, first=first)
    for case, (name, want) in zip(cases, onnxruntime_outputs(oracle, inputs).items(), strict=True):
        print(seed, shape, case[0], [x for x in case[1] if np.size(x) < 9], case[2])
        assert_close(got[name], want, TOLERANCE[options["precision"]])


@pytest.mark.parametrize("setting", ["cpu", "gpu", "cpu-fp16"])
@pytest.mark.parametrize("draw", DRAWS)
def test_attributes(draw, setting):
    count = 2 if draw == "conv_transpose" else 5  # That one may take several kernels.
    check_drawn(
        draw, [DRAWS.index(draw), list(SETTINGS).index(setting)], count, **SETTINGS[setting]
    )


@pytest.mark.parametrize("setting", ["cpu", "gpu"])
@pytest.mark.parametrize("draw", ["conv", "conv_transpose"])
def test_infinities_and_nans(draw, setting):
    check_drawn(draw, list(SETTINGS).index(setting), 2, finite=False, **SETTINGS[setting])


@pytest.mark.oclgrind
@pytest.mark.parametrize("setting", ["cpu", "gpu-fp16"])
@pytest.mark.parametrize("draw", DRAWS)
def test_small_odd_shapes(draw, setting):
    check_drawn(draw, len(setting), 2, (1, 3, 5, 7), **SETTINGS[setting])


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("draw", DRAWS)
def test_many_more(draw, seed):
    check_drawn(draw, seed, 10, **list(SETTINGS.values())[seed % len(SETTINGS)])
