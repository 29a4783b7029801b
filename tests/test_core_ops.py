"""Conv, ConvTranspose, ConvertConvWeights, Crop and Pool, where ONNX's operators do not reach."""

import itertools
import math

import numpy as np
import pytest
from onnx.helper import make_node
from onnx_cases import KINDS

from clsched import ModelError
from clsched.ops import Conv, ConvertConvWeights, Crop, Pool, Transpose, WeightLayout
from support import (
    CPU,
    TOLERANCE,
    assert_close,
    check,
    check_onnx,
    graph_of,
    launches,
    normal,
    onnx_model,
    onnxruntime_outputs,
    plan_for,
    run,
    run_each,
)


def applied(op, *arrays, **options):
    graph, inputs = graph_of(lambda g, *tensors: g.apply(op, *tensors), *arrays, varying=())
    return run(graph, inputs, **options)["y0"]


@KINDS
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("groups", [pytest.param(1, marks=pytest.mark.oclgrind), 2, 6])
def test_weights_that_change_with_each_request(rng, facts, groups, precision):
    def request():
        weights = normal(rng, 6, 6 // groups, 3, 3)
        return {"x": normal(rng, 1, 6, 5, 7), "w": weights, "b": normal(rng, 6)}

    nodes = [
        make_node("Conv", ["x", "w", "b"], ["given"], group=groups, pads=[1, 0, 1, 2]),
        make_node("Tanh", ["w"], ["t"]),
        make_node("Conv", ["x", "t"], ["computed"], group=groups, strides=[2, 1]),
    ]
    requests = [request(), request()]
    model = onnx_model(nodes, requests[0], ["given", "computed"])
    results = run_each(model, requests, facts=facts, precision=precision)
    for inputs, got in zip(requests, results, strict=True):
        assert_close(got, onnxruntime_outputs(model, inputs), TOLERANCE[precision])


@pytest.mark.parametrize("activation, top", [("relu", np.inf), ("relu6", 6)])
def test_an_activation_is_fused_and_constant_weights_are_packed_at_load(rng, activation, top):
    x, weights = normal(rng, 1, 1, 40) * 5, normal(rng, 1, 1, 3)
    conv = Conv(pads="SAME", activation=activation)
    graph, inputs = graph_of(lambda g, x: g.apply(conv, x, weights), x)
    want = np.correlate(x.ravel(), weights.ravel(), "same").clip(0, top)
    assert_close(run(graph, inputs)["y0"].ravel(), want)
    assert len(launches(plan_for(graph, inputs))) == 1


@pytest.mark.oclgrind
@KINDS
@pytest.mark.parametrize(
    "pool",
    [
        Pool("max", 9, pads=4),
        Pool("average", (9, 7), (1, 2), pads=(4, 1, 5, 3), ceil_mode=True),
        Pool("average", (7, 9), (1, 3), pads=(3, 4), ceil_mode=True, count_padding=True),
    ],
    ids=repr,
)
def test_a_large_window_is_pooled_axis_by_axis(rng, facts, pool):
    def model(g, x):
        return g.apply(pool, x) * 2

    x = normal(rng, 2, 3, 9, 11)
    assert len(launches(plan_for(*graph_of(model, x)))) == 2
    check(model, x, facts=facts, varying=(0, 3))


@pytest.mark.oclgrind
@pytest.mark.parametrize("varying", [(), (0, 1, 2)])
def test_a_transposed_operand_is_read_in_blocks(rng, varying):
    x, y = normal(rng, 2, 21, 37), normal(rng, 2, 37, 21)
    check(lambda g, x, y: x.transpose(0, 2, 1) - y, x, y, facts=CPU, varying=varying)


def test_weights_are_rearranged_once(rng):
    weights = normal(rng, 5, 40, 7)

    def model(g, x):
        return x @ g.apply(Transpose((1, 0, 2)), weights).reshape(40, 35)

    x = normal(rng, 3, 40)
    assert len(launches(plan_for(*graph_of(model, x)))) == 1
    check(model, x)


def test_same_padding_is_never_negative():
    x = np.arange(8, dtype=np.float32).reshape(1, 1, 8)
    assert applied(Conv(4, pads="SAME"), x, np.ones((1, 1, 1), np.float32)).tolist() == [[[0, 4]]]
    assert applied(Pool("max", 1, 4, pads="SAME"), x).tolist() == [[[0, 4]]]


@KINDS
@pytest.mark.parametrize(
    "shape, weights, attributes",
    [
        ((2, 18, 9), (18, 1, 1024), {"strides": [256]}),
        ((1, 4, 5), (4, 3, 16), {"strides": [8], "pads": [4, 4], "group": 2}),
        ((1, 2, 3), (2, 3, 3), {"strides": [7], "pads": [2, 0], "output_padding": [6]}),
        ((2, 3, 4, 3), (3, 1, 7, 4), {"strides": [3, 4], "pads": [5, 0, 6, 1], "group": 3}),
        ((1, 2, 3, 3), (2, 2, 4, 4), {"strides": [4, 4]}),
    ],
)
@pytest.mark.parametrize("finite", [True, False])
def test_long_strides_of_a_transposed_convolution(rng, facts, shape, weights, attributes, finite):
    inputs, outputs = {"x": normal(rng, *shape)}, weights[1] * attributes.get("group", 1)
    if not finite:
        inputs["x"].flat[1] = np.inf  # It must reach no output beyond its own taps.
    constants = {"w": normal(rng, *weights), "b": normal(rng, outputs)}
    node = make_node("ConvTranspose", ["x", "w", "b"], ["y"], **attributes)
    check_onnx(onnx_model(node, inputs, None, constants, varying=(0, 2)), inputs, facts=facts)


@pytest.mark.oclgrind
@KINDS
@pytest.mark.parametrize("name, size, outputs, inputs", [("i4o4", 2, 9, 5), ("o4i4", 3, 2, 7)])
def test_tflites_layouts(rng, facts, name, size, outputs, inputs):
    weights = normal(rng, outputs, 2, 3, inputs)
    want = np.zeros((math.ceil(outputs / 4 / size), 6, math.ceil(inputs / 4), size, 4, 4), "f4")
    for o, y, x, i in np.ndindex(weights.shape):
        want[o // 4 // size, y * 3 + x, i // 4, o // 4 % size, i % 4, o % 4] = weights[o, y, x, i]
    pack = ConvertConvWeights(getattr(WeightLayout, name)(size))

    def model(g, x):
        # The second is written over NaNs, wherever memory is reused.
        spoiled = g.apply(pack, x).softmax(0) * np.nan
        return g.apply(pack, x + spoiled.map("is_nan").cast("f4").max() - 1), g.apply(pack, weights)

    for got in run(*graph_of(model, weights, varying=()), facts=facts).values():
        assert_close(got, want if name == "i4o4" else want.swapaxes(4, 5), 1e-6)
        assert np.count_nonzero(got) == weights.size


def test_a_layout_of_ones_own(rng):
    weights = normal(rng, 5, 3, 2)
    got = applied(ConvertConvWeights(WeightLayout([("o", None), ("r", None), ("o", 4)])), weights)
    padded = np.pad(weights.reshape(5, 6), [(0, 3), (0, 0)])
    np.testing.assert_array_equal(got, padded.reshape(2, 4, 6).swapaxes(1, 2))
    with pytest.raises(ModelError, match="no room for 5 values of o"):
        applied(ConvertConvWeights(WeightLayout([("o", 4), ("r", None)])), weights)


@pytest.mark.oclgrind
@pytest.mark.parametrize(
    "crop, region",
    [
        (Crop(), np.s_[:, :, :2, :3, :1]),
        (Crop(offsets=[1]), np.s_[:, :, 1:3, 1:4, 1:2]),
        (Crop(1, [3, 0, 2, 1]), np.s_[:, 3:5, :2, 2:5, 1:2]),
        (Crop(-2, [1, 2]), np.s_[..., 1:4, 2:3]),
        (Crop(0, [1]), np.s_[1:2, 1:3, 1:3, 1:4, 1:2]),
    ],
)
def test_crop(rng, crop, region):
    x, like = normal(rng, 2, 6, 4, 5, 3), np.zeros((1, 2, 2, 3, 1), np.int8)
    np.testing.assert_array_equal(applied(crop, x, like), x[region], strict=True)


@pytest.mark.parametrize("offsets", [[2], [0, 3], [-1], [0, 0, 0]])
def test_a_crop_that_does_not_fit(rng, offsets):
    with pytest.raises(ModelError, match="offset"):
        applied(Crop(offsets=offsets), normal(rng, 1, 1, 4, 5), normal(rng, 1, 1, 3, 3))


def pooled(x, pool):
    """One axis, cell by cell."""
    (before, after), reach = pool.pads, (pool.kernel - 1) * pool.dilations + 1
    steps = (len(x) + before + after - reach) / pool.strides
    last = math.ceil(steps) if pool.ceil_mode else math.floor(steps)
    for start in range(-before, last * pool.strides - before + 1, pool.strides):
        if pool.ceil_mode and start >= len(x):
            break
        cells = [n for n in range(start, start + reach, pool.dilations) if n < len(x) + after]
        values = [x[n] for n in cells if 0 <= n < len(x)]
        count = len(cells if pool.count_padding else values)
        yield max(values, default=-np.inf) if pool.mode == "max" else sum(values) / max(count, 1)


@pytest.mark.oclgrind
@KINDS
def test_pools_at_their_edges(rng, facts):
    """Windows lie wholly in the padding, overhang it, and hold only values far below zero."""
    x = -1e6 * (1 + abs(normal(rng, 1, 1, 7)))
    windows = [(2, 3, 1, (3, 2), True), (3, 2, 2, (1, 0), True), (2, 2, 1, (0, 4), False)]
    kinds = [("max", False), ("average", False), ("average", True)]
    pools = [Pool(mode, *w, counts) for w, (mode, counts) in itertools.product(windows, kinds)]
    outputs = run(*graph_of(lambda g, x: [g.apply(pool, x) for pool in pools], x), facts=facts)
    for pool, got in zip(pools, outputs.values(), strict=True):
        assert_close(got.ravel(), np.float32(list(pooled(x.ravel(), pool))))
