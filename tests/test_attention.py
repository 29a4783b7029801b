"""The attention kernels, against the arithmetic written out in NumPy."""

import numpy as np
import pytest

from clsched.ops import Attention
from support import EACH_KIND, TOLERANCE, assert_close, graph_of, normal, run

LOWEST = float(np.finfo(np.float32).min)


def attended(q, k, v, mask=lambda scores: scores):
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1).astype(np.float64) for x in (k, v))
    scores = mask(q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3]))
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(3, keepdims=True))
        return (weights / weights.sum(3, keepdims=True) @ v).astype(np.float32)


def operands(rng, queries, keys, depth=8, width=8, shared=4):
    shapes = (3, 4, queries, depth), (3, shared, keys, depth), (3, shared, keys, width)
    return [normal(rng, *shape) for shape in shapes]


def check_attention(op, arrays, want, precision="fp32", **options):
    graph, inputs = graph_of(lambda g, *x: g.apply(op, *x), *arrays, varying=(0, 2))
    got = run(graph, inputs, precision=precision, **options)["y0"]
    assert_close(got, want, TOLERANCE[precision])


@EACH_KIND
@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param((5, 7, 6, 3, 2), marks=pytest.mark.oclgrind),
        pytest.param((1, 21, 8, 8, 2), marks=pytest.mark.oclgrind),
        (70, 150, 32, 32, 4),
        (9, 67, 80, 144, 1),
    ],
    ids=str,
)
def test_shapes_with_an_added_mask(rng, sizes, facts):
    arrays, bias = operands(rng, *sizes), normal(rng, 1, 4, *sizes[:2])
    want = attended(*arrays, lambda scores: scores + bias)
    check_attention(Attention(), [*arrays, bias], want, facts=facts)


@EACH_KIND
@pytest.mark.parametrize(
    ("fill", "zeroed"), [(LOWEST, None), (-np.inf, None), (-np.inf, "masked")], ids=str
)
def test_causality_with_padding_at_either_end(rng, fill, zeroed, facts):
    """The first rows of sample 1, and all of sample 2, see no key at all."""
    arrays, kept = operands(rng, 90, 100, shared=2), np.ones((3, 1, 1, 100), np.int64)
    kept[0, ..., 60:] = kept[1, ..., :75] = kept[2] = 0
    seen = np.tri(90, 100, 10, bool) & (kept != 0)
    want = attended(*arrays, lambda scores: np.where(seen, scores, fill))
    assert np.isnan(want[1, :, :65]).all() == (fill == -np.inf)
    op = Attention(causal=10, fills=[fill], zeroed=zeroed, future=fill)
    check_attention(op, [*arrays, kept], np.nan_to_num(want) if zeroed else want, facts=facts)


@EACH_KIND
def test_queries_ahead_of_every_key(rng, facts):
    arrays = operands(rng, 40, 6)
    want = attended(*arrays, lambda scores: np.where(np.tri(40, 6, -34, bool), scores, LOWEST))
    check_attention(Attention(causal=-34, future=LOWEST), arrays, want, facts=facts)


@EACH_KIND
def test_scores_beyond_the_range_of_halves(rng, facts):
    q, k, v = (x.astype(np.float16).astype(np.float32) for x in operands(rng, 4, 9))
    arrays = q * 512, k * 512, v
    check_attention(Attention(), arrays, attended(*arrays), "fp16", facts=facts)
