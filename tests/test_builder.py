"""The graph builder, against NumPy."""

import numpy as np
import pytest

from clsched import GraphBuilder, Traced
from clsched.errors import ModelError
from clsched.tensor import TensorSpec
from support import assert_close, graph_of, normal, reference, run


def by_reference(function, *arrays):
    return reference(*graph_of(lambda g, *tensors: function(*tensors), *arrays))["y0"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (1 - x) / (2 + abs(y)) - 3 * -x + 2 / (y**2 + 1) * 2**x,
        lambda x, y: np.float32([1, 2, 3]) - x * np.float32(2),
        lambda x, y: np.ones((5, 2), "f") @ x @ y.transpose(1, 0),
        lambda x, y: ((x < y) & ~(x >= 0)) | ((x > 1) & (y <= 0)),
        lambda x, y: ((x > 0) == (y > 0)) | ((x * 0 != 0) & (x == x)).transpose().transpose(1, 0),
        lambda x, y: x.reshape((3, 2)).transpose((1, 0)) + y.sum((0, 1)),
        lambda x, y: x.reshape(-1, 2).sum(0) + y.max() + x.mean(1, keepdims=True),
    ],
)
def test_operators_mean_what_numpys_do(rng, function):
    x, y = normal(rng, 2, 2, 3)
    assert_close(by_reference(function, x, y), function(x, y))


def test_indexing_is_numpys(rng):
    x = normal(rng, 3, 4, 5)

    def item():
        bounds = [rng.choice([None, *range(-7, 8)]) for _ in range(2)]
        cut = slice(*bounds, rng.choice([None, -2, -1, 1, 3]))
        return rng.choice([cut, cut, None, int(rng.integers(-3, 3))])

    for _ in range(300):
        items = [item() for _ in range(rng.integers(1, 4))]
        if rng.integers(2):
            items.insert(rng.integers(len(items) + 1), ...)
        key = tuple(items)
        assert_close(by_reference(lambda x, key=key: x[key], x), np.asarray(x[key]))


def test_where_chooses_between_numbers():
    g = GraphBuilder()
    g.output("y", g.elementwise("where", g.input("x", np.array([3])) == 0, 0.5, 2))
    assert_close(run(g.build(), {"x": [1, 0, 2]})["y"], np.float32([2, 0.5, 2]))


def test_outputs_are_described():
    g = GraphBuilder()
    x = g.input("x", ("batch", 3, None))
    g.output("flat", x.flatten())
    g.output("positive", x.sum(2) > 0)
    g.output("given", x, np.float32)
    assert g.build().outputs == (
        TensorSpec("flat", np.float32, ("batch", None)),
        TensorSpec("positive", np.bool_, ("batch", 3)),
        TensorSpec("given", np.float32, None),
    )


def test_constants_are_copied_and_may_be_outputs():
    weights = np.ones(3, np.float32)
    g = GraphBuilder()
    x = g.input("x", (3,))
    g.output("y", x * weights + [0.5, 1.0, 1.5])
    g.output("same", x)
    g.output("weights", weights)
    weights[:] = 7
    outputs = run(g.build(), {"x": np.float32([1, 2, 3])})
    assert {name: array.tolist() for name, array in outputs.items()} == {
        "y": [1.5, 3, 4.5],
        "same": [1, 2, 3],
        "weights": [1, 1, 1],
    }


def test_a_varying_extent_can_be_given_an_example():
    g = GraphBuilder()
    g.output("y", g.input("x", ("width",)).reshape(11, -1))
    with pytest.raises(ModelError, match=r"build\(width="):
        g.build()
    assert g.build(width=22).outputs[0].shape == (11, None)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda g, x: g.input("x", (1,)), "name of its own"),
        (lambda g, x: g.input("other", (-1, 2)), "varying extent as None"),
        (lambda g, x: x + GraphBuilder().input("x", (2, 3)), "another GraphBuilder"),
        (lambda g, x: g.apply("relu", x), "not an op"),
        (lambda g, x: x.cast(np.int32) * 0.5, "0.5 is no int32"),
        (lambda g, x: x.cast(np.uint8) + 256, "256 is no uint8"),
        (lambda g, x: x + np.ones(3), "float32, float64"),
        (lambda g, x: x[2], "index 2 is outside"),
        (lambda g, x: x[0, 0, 0], "does not index"),
        (lambda g, x: x[True], "takes integers"),
        (lambda g, x: x[[0, 1]], "use gather"),
        (lambda g, x: g.apply(Traced(lambda x: x.array()), x), "give each output.. its dtype"),
        (lambda g, x: g.apply(Traced(lambda x: x), x, name="mine", outputs=2)[0], "'mine'"),
    ],
)
def test_mistakes_are_named(mistake, message):
    g = GraphBuilder()
    x = g.input("x", (2, 3))
    with pytest.raises(ModelError, match=message):
        g.output("y", mistake(g, x))
        g.build()


def test_a_tensor_has_no_truth_value_and_no_items():
    x = GraphBuilder().input("x", (2,))
    for use in (bool, list):
        with pytest.raises(TypeError):
            use(x)
