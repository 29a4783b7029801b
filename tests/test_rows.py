"""Wherever the proof lets rows be joined, the ops' references agree. No device is needed."""

import contextlib
from collections import Counter

import numpy as np
from attrs import evolve
from conformance import all_cases, is_plain
from traffic import model_of

import clsched
from clsched import onnx, ops
from clsched.builder import Traced
from clsched.compiler import Signature
from clsched.compiler.rows import Unproven, prove
from clsched.compiler.trace import trace
from clsched.compiler.widen import widened, with_free_rows
from clsched.extent import product
from clsched.graph import Undecided, constant, evaluate
from clsched.ops.elementwise import apply
from clsched.ops.views import Take
from support import normal


def evaluated(graph, arrays):
    signature, values = Signature.of(graph, [array.shape for array in arrays])
    inputs = signature.inputs(graph, values)[1]
    outputs = trace(graph, inputs)
    return evaluate([*outputs.values()], dict(zip(inputs.values(), arrays, strict=True)))


def is_joined(graph, joined_graph, first, second):
    """Whether it is proven for these two requests. If so, each must get what it would alone."""
    both = [np.concatenate(pair) for pair in zip(first, second, strict=True)]
    shapes = [array.shape for array in both]
    try:
        proof = prove(joined_graph, shapes)
        alone = [evaluated(graph, request) for request in (first, second)]
    except Unproven, Undecided, clsched.Error:
        return False
    if not proof.scope.bind([len(first[0]), *Signature.of(joined_graph, shapes)[1][1:]]):
        return False
    outputs = evaluated(joined_graph, both)
    for axis, whole, *wanted in zip(proof.axes.values(), outputs, *alone, strict=True):
        parts = [whole] * 2 if axis is None else np.split(whole, 2, axis)
        for got, want in zip(parts, wanted, strict=True):
            assert got.shape == want.shape, graph.name
            np.testing.assert_allclose(got, want, 2e-3, 1e-4, err_msg=graph.name)
    return True


def check_both_ways(graph, first, second, counts):
    counts["tried"] += 1
    with contextlib.suppress(Unproven):
        counts["directly"] += is_joined(graph, with_free_rows(graph), first, second)
    counts["by rows"] += is_joined(
        graph, widened(graph), *([a[:1] for a in r] for r in (first, second))
    )


def test_every_operator_in_onnxs_node_tests():
    counts = Counter()
    for name, case in all_cases().items():
        if "expanded" in name or not is_plain(case):
            continue
        try:
            graph = onnx.load(case.model.SerializeToString())
        except clsched.ModelError:
            continue
        given = dict(zip(graph.inputs, map(np.asarray, case.data_sets[0][0]), strict=False))
        able = [spec for spec, array in given.items() if array.ndim and array.size]
        alike = tuple(spec for spec in able if len(given[spec]) == len(given[able[0]]))
        for varying in {alike, *((spec,) for spec in able[:3])} - {()}:
            fixed = {s.name: constant(array) for s, array in given.items() if s not in varying}
            free = tuple(evolve(spec, shape=("rows", *given[spec].shape[1:])) for spec in varying)
            changed = evolve(graph, inputs=free, constants={**graph.constants, **fixed}, name=name)
            first = [given[spec] for spec in varying]
            check_both_ways(changed, first, [np.flip(array) for array in first], counts)
    print(counts)
    assert min(counts["directly"], counts["by rows"]) > 600


def moved(choices, x):
    """A random op on random axes. Extents are often equal, which hides mistakes from shapes."""
    axis, other = (int(n) for n in choices.integers(x.rank, size=2))
    order, shape = choices.permutation(x.rank).tolist(), x.shape
    moves = [
        lambda: ops.Softmax(axis)(x),
        lambda: apply("sub", x, ops.Reduce("mean", (axis,), keepdims=True)(x)),
        lambda: ops.Transpose(order)(x),
        lambda: apply("mul", x, ops.Transpose(order)(x)),
        lambda: ops.Concat(axis)(x, apply("neg", x)),
        lambda: Take(axis, shape[axis] - 1, shape[axis], -1)(x),
        lambda: ops.Gather(axis)(x, constant([0, -1, 0, 0])),
        lambda: ops.MatMul()(x, constant(np.float32([[1, 2], [3, 5]]))),
        lambda: apply("add", x, constant(np.float32([1, 2]).reshape(2, *[1] * other))),
        lambda: ops.Reshape((product(shape[:axis]), product(shape[axis:])))(x),
        lambda: ops.Reshape((*shape[:axis], 2, -1, *shape[axis + 1 :]))(x),
        lambda: ops.Reshape((*shape[:axis], -1, 2, *shape[axis + 1 :]))(x),
        lambda: ops.Reshape((*shape[:axis], 1, *shape[axis:]))(x),
        lambda: ops.Reshape([shape[n] for n in order])(x),
    ]
    return moves[choices.integers(len(moves))]()


def test_random_chains_of_views_and_reductions(rng):
    counts = Counter()
    for seed in range(1500):

        def chain(x, seed=seed):
            choices = np.random.default_rng(seed)
            for _ in range(4):
                x = moved(choices, x)
            return x

        with contextlib.suppress(clsched.ModelError):
            graph = model_of(lambda g, x: g.apply(Traced(chain), x), ("rows", 2, 2), name=str(seed))
            check_both_ways(graph, [normal(rng, 2, 2, 2)], [normal(rng, 2, 2, 2)], counts)
    print(counts)
    assert 100 < min(counts["directly"], counts["by rows"]) < 0.8 * counts["tried"]
