"""Seeded chains of views, slices and small ops: rewriting them must change no value."""

import numpy as np
import pytest

from clsched.compiler import traced_for
from clsched.graph import evaluate
from clsched.ops import Expand, Normalize
from support import CPU, GPU, assert_close, graph_of, normal, run


def factors(rng, size):
    """A random shape of that size."""
    shape = []
    while size > 1:
        shape.append(int(rng.choice([n for n in range(1, size + 1) if size % n == 0])))
        size //= shape[-1]
    return shape[:4] + ([int(np.prod(shape[4:]))] if shape[4:] else []) or [1]


def chain(seed):
    """The model is built beside its NumPy equal, which also keeps track of the shapes."""
    rng = np.random.default_rng(seed)
    start = normal(rng, 4, 6, 6)
    wanted = []

    def model(g, x):
        a, earlier = start.astype(np.float64), []
        for _ in range(12):
            earlier.append((x, a))
            axis = int(rng.integers(a.ndim))
            move = rng.choice(
                ["reshape", "transpose", "bias", "residual", "product", "roll", "row", "repeat"],
                p=[0.24, 0.24, 0.12, 0.14, 0.1, 0.06, 0.07, 0.03],
            )
            if move == "reshape":
                shape = factors(rng, a.size)
                x, a = x.reshape(*shape), a.reshape(shape)
            elif move == "transpose":
                order = rng.permutation(a.ndim).tolist()
                x, a = x.transpose(*order), a.transpose(order)
            elif move == "bias":
                bias = normal(rng, *(n if rng.random() < 0.5 else 1 for n in a.shape[axis:]))
                x, a = (x + bias).map("tanh"), np.tanh(a + bias)
            elif move == "residual":
                y, b = earlier[rng.integers(len(earlier))]
                if b.size == a.size:
                    x, a = x - y.reshape(*a.shape) * 0.5, a - b.reshape(a.shape) * 0.5
            elif move == "product":
                weights = normal(rng, a.shape[-1], a.shape[-1]) / np.float32(a.shape[-1] ** 0.5)
                x, a = x @ weights, a @ weights
            elif move == "roll" and a.shape[axis] > 1:
                cut, lead = int(rng.integers(1, a.shape[axis])), (slice(None),) * axis
                x = g.concat([x[*lead, cut:], x[*lead, :cut]], axis)
                a = np.roll(a, -cut, axis)
            elif move == "row":
                x = g.apply(Normalize([axis], 1), x)
                a = (a - a.mean(axis, keepdims=True)) / np.sqrt(a.var(axis, keepdims=True) + 1)
            elif move == "repeat" and a.ndim < 5:
                x, a = g.apply(Expand((2, *a.shape)), x), np.stack([a, a])
        wanted.append(a.astype(np.float32))
        return x

    return *graph_of(model, start, varying=()), wanted[0]


def test_the_rewritten_graph_computes_the_same():
    for seed in range(400):
        graph, inputs, want = chain(seed)
        _, values, outputs = traced_for(graph, [inputs["x0"].shape])
        (got,) = evaluate([outputs["y0"]], {values["x0"]: inputs["x0"]})
        np.testing.assert_allclose(got, want, atol=1e-4, err_msg=f"seed {seed}")


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.soak) for n in range(8, 200))]
)
def test_on_the_device(seed):
    graph, inputs, want = chain(seed)
    assert_close(run(graph, inputs, facts=(CPU, GPU)[seed % 2])["y0"], want, 1e-4)
