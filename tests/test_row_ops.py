"""Reductions, softmax and normalisation, against NumPy in float64."""

import numpy as np
import pytest

from clsched.ops import ArgReduce, Normalize, Reduce, Softmax
from support import EACH_KIND, GPU, assert_close, check, graph_of, launches, normal, plan_for, run

small = pytest.mark.oclgrind


def results(function, *arrays, varying=(0,), **options):
    return [*run(*graph_of(function, *arrays, varying=varying), **options).values()]


def softmax(x, axis):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


@EACH_KIND
@pytest.mark.parametrize(
    ("shape", "axis", "varying"),
    [
        pytest.param((5, 37), 1, (0, 1), marks=small),
        pytest.param((2, 9, 20), 1, (0,), marks=small),
        ((3, 384), 1, (0,)),
        ((2, 20011), 1, (0,)),
    ],
)
def test_rows_of_each_length_and_direction(rng, shape, axis, varying, facts):
    x, scale = normal(rng, *shape) * 3 + 1, normal(rng, shape[-1])

    def model(g, x):
        normalised = g.apply(Normalize([axis], 1e-3), x) * scale + 1
        return normalised, x.softmax(axis), x.sum(axis), g.apply(ArgReduce("max", axis), x)

    wide = x.astype(np.float64)
    deviation = np.sqrt(wide.var(axis, keepdims=True) + 1e-3)
    normalised = (wide - wide.mean(axis, keepdims=True)) / deviation * scale + 1
    want = [*(a.astype(x.dtype) for a in (normalised, softmax(wide, axis), wide.sum(axis)))]
    got = results(model, x, varying=varying, facts=facts)
    for pair in zip(got, [*want, x.argmax(axis)], strict=True):
        assert_close(*pair)


@EACH_KIND
def test_each_reduction_over_axes_that_are_apart(rng, facts):
    x = normal(rng, 3, 5, 6)
    wide, axes = x.astype(np.float64), (0, 2)
    want = {
        "mean": wide.mean(axes),
        "prod": wide.prod(axes),
        "min": wide.min(axes),
        "l1": abs(wide).sum(axes),
        "l2": np.sqrt((wide**2).sum(axes)),
        "log_sum_exp": np.log(np.exp(wide).sum(axes)),
    }
    got = results(lambda g, x: [g.apply(Reduce(kind, axes), x) for kind in want], x, facts=facts)
    for array, exact in zip(got, want.values(), strict=True):
        assert_close(array, exact.astype(np.float32))


@EACH_KIND
def test_a_long_sum_keeps_its_accuracy(facts):
    x = np.full(3_000_001, 0.1, np.float32)
    assert results(lambda g, x: x.mean(0), x, facts=facts)[0] == pytest.approx(0.1, rel=2e-6)


@EACH_KIND
def test_halves_are_summed_in_float32(facts):
    def model(g, x):
        tens = g.pool(x, "max", 1).map("relu6") * 2
        return g.pool(tens, "average"), tens.sum(2, 3) / 1e4

    x = np.full((1, 8, 112, 112), 5, np.float32)
    mean, total = results(model, x, facts=facts, precision="fp16")
    assert_close(mean, np.full((1, 8, 1, 1), 10, np.float32))
    assert_close(total, np.full((1, 8), 12.544, np.float32), 1e-3)


@EACH_KIND
def test_infinities_nans_and_ties(facts):
    x = np.float32([[1e30, 0, -1e30, 1e30, 0], [-np.inf] * 5, [0, np.nan, 2, np.nan, -np.inf]])
    x = np.concatenate([x, np.float32([[-np.inf, -200, -np.inf, 0, -np.inf]])])

    def model(g, x):
        last = g.apply(ArgReduce("max", 1, last=True), x)
        return x.softmax(), g.apply(Softmax(log=True), x), x.max(1), last

    weights, logs, top, last = results(model, x, facts=facts)
    nan = [np.nan] * 5
    assert_close(weights, np.float32([[0.5, 0, 0, 0.5, 0], nan, nan, [0, 0, 0, 1, 0]]))
    assert_close(logs[3], x[3])
    assert_close(top, x.max(1))
    assert last.tolist() == [3, 4, 3, 3]


@small
@EACH_KIND
@pytest.mark.parametrize("axis", [0, 1])
def test_positions_among_ties_and_nans(rng, facts, axis):
    x = rng.choice(np.float32([-np.inf, 0, 1, np.inf, np.nan]), (7, 37), p=[0.23] * 4 + [0.08])
    ops = [ArgReduce(kind, axis, last=last) for last in (False, True) for kind in ("max", "min")]
    got = results(lambda g, x: [g.apply(op, x) for op in ops], x, facts=facts)
    flipped, end = np.flip(x, axis), x.shape[axis] - 1
    want = x.argmax(axis), x.argmin(axis), end - flipped.argmax(axis), end - flipped.argmin(axis)
    np.testing.assert_array_equal(got, want)


@EACH_KIND
def test_a_large_mean_does_not_cancel_the_variance(rng, facts):
    x = normal(rng, 2, 96) + 1000
    wide = x.astype(np.float64)
    centred, rms = results(
        lambda g, x: [g.apply(Normalize(epsilon=0, centre=c), x) for c in (True, False)],
        x,
        facts=facts,
    )
    want = (wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True)
    assert_close(centred, want.astype(np.float32), 2e-4)
    assert_close(rms, (wide / np.sqrt((wide**2).mean(1, keepdims=True))).astype(np.float32))


def test_integers_are_reduced_exactly(rng):
    x = rng.integers(-(2**55), 2**55, (3, 41))
    total, top = results(lambda g, x: (x.sum(1), x.max(0)), x, facts=GPU)
    assert_close(total, x.sum(1))
    assert_close(top, x.max(0))


@pytest.mark.oclgrind
@EACH_KIND
def test_elementwise_ops_join_the_row_op_that_reads_them(rng, facts):
    x, mask = normal(rng, 2, 7, 12), rng.integers(2, size=(2, 7, 1))

    def model(g, x, mask):
        pooled = (x * mask.cast(np.float32)).sum(1)
        nearest = g.apply(ArgReduce("min", 2), abs(x - 1))
        return pooled, (x * 2 + 1).softmax(1), g.apply(Normalize(), x.relu()) + x, nearest

    assert len(launches(plan_for(*graph_of(model, x, mask)))) == 4
    check(model, x, mask, facts=facts)


@EACH_KIND
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_few_long_rows_are_normalised_in_parts(rng, precision, facts):
    x, scale = normal(rng, 1, 8, 300, 500) + 3, normal(rng, 8, 1, 1)

    def model(g, x):
        return g.apply(Normalize([1, 2, 3]), x.map("tanh") * 2) * scale, x.mean(2, 3)

    assert len(launches(plan_for(*graph_of(lambda g, x: model(g, x)[0], x)))) > 1
    check(model, x, facts=facts, precision=precision)
