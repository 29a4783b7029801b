"""LoopGather against a loop written out, and the lookups that share a launch."""

import itertools

import anyio
import numpy as np
import pytest

from clsched import InputError, ModelError
from clsched.ops import Addressing, Gather, LoopGather
from clsched.plan import HostCall, Upload
from support import (
    EACH_KIND,
    assert_close,
    engine_for,
    graph_of,
    launches,
    normal,
    plan_for,
    run,
)


def looped(op, source, indices, initial=None):
    given = iter(indices)
    sides = [
        (side, next(given) if side.indexed else range(op.loop_number))
        for side in (op.source, op.destination)
    ]
    result = np.zeros(op.shape, source.dtype) if initial is None else initial.copy()
    for t, *block in itertools.product(*map(range, (op.loop_number, *op.size))):
        read, write = (s.offset + s.step * at[t] + np.dot(block, s.stride) for s, at in sides)
        result.flat[write] = source.flat[read]
    return result


LOOPS = {
    "strided": LoopGather(
        3, (2, 2, 3), Addressing(5, 1, (20, 9, -2)), Addressing(1, 13, (1, 2, 4)), (41,)
    ),
    "gather": LoopGather(
        4, (2, 1, 5), Addressing(2, 5, (30, 0, 1), True), Addressing(0, 10, (5, 0, 1)), (4, 2, 5)
    ),
    "scatter": LoopGather(
        4, (1, 2, 3), Addressing(0, 6, (0, 3, 1)), Addressing(1, 7, (0, 1, 2), True), (36,)
    ),
    "overlapping": LoopGather(
        4, (1, 1, 5), Addressing(0, 5, (0, 0, 1), True), Addressing(0, 2, (0, 0, 1), True), (16,)
    ),
}


@pytest.mark.oclgrind
@EACH_KIND
@pytest.mark.parametrize("name", LOOPS)
def test_loops(rng, name, facts):
    """An index repeats, so that the last iteration must win."""
    op, source = LOOPS[name], normal(rng, 60)
    indices = [np.array([3, 0, 4, 3])] * (op.source.indexed + op.destination.indexed)
    initial = [normal(rng, *op.shape)] if op.destination.indexed else []
    graph, inputs = graph_of(lambda g, *x: g.apply(op, *x), source, *indices, *initial, varying=())
    assert_close(run(graph, inputs, facts=facts)["y0"], looped(op, source, indices, *initial), 0)


def test_a_loop_that_leaves_its_tensor_is_refused(rng):
    with pytest.raises(ModelError):
        graph_of(lambda g, x: g.apply(LOOPS["strided"], x), normal(rng, 36), varying=())


def test_offsets_are_prepared_as_early_as_they_are_known(rng):
    table, indices = normal(rng, 3, 5000, 2), np.array([[4999, -1], [2049, -5000]])
    ways = {
        "constant": lambda g, x, i: g.gather(x, indices, 1),
        "input": lambda g, x, i: g.gather(x, i, 1),
        "computed": lambda g, x, i: g.gather(x, (i + 1) - 1, 1),
    }
    for way, model in ways.items():
        graph, inputs = graph_of(model, table, indices)
        steps = plan_for(graph, inputs).steps
        assert any(isinstance(step.action, HostCall) for step in steps) == (way == "input")
        assert_close(run(graph, inputs, precision="fp16")["y0"], table.take(indices, 1), 0)


def refuses_then_answers(graph, bad, message, good, want, **options):
    async def main():
        async with engine_for(graph, **options) as engine:
            with pytest.raises(InputError, match=message):
                await engine.run(bad)
            assert_close((await engine.run(good))["y0"], want)

    anyio.run(main)


@pytest.mark.oclgrind
@pytest.mark.parametrize("computed", [False, True], ids=["input", "computed"])
@pytest.mark.parametrize("index", [3, -4, 2**32 + 1])
def test_a_bad_index_is_named(rng, index, computed):
    """3 is within the tensor, but not within its axis."""
    x, good = normal(rng, 2, 3), np.array([0, -3, 2])
    graph, inputs = graph_of(
        lambda g, x, i: g.apply(Gather(1), x, (i + 1) - 1 if computed else i, name="pick"), x, good
    )
    bad = inputs | {"x1": np.array([0, index, 2])}
    refuses_then_answers(graph, bad, f"'pick'.*index {index} is out", inputs, x[:, good])


@EACH_KIND
@pytest.mark.parametrize("computed", [False, True], ids=["input", "computed"])
def test_stacked_lookups_share_a_launch(rng, computed, facts):
    tables = [normal(rng, rows, 8) for rows in (5, 11, 7, 9)]
    sparse = np.array([[4, -11, 0, 8], [-1, 10, 6, 3], [0, 2, -2, -9]])

    def model(g, sparse):
        sparse = (sparse + 1) - 1 if computed else sparse
        rows = (g.apply(Gather(), t, sparse[:, n], name=f"table{n}") for n, t in enumerate(tables))
        return g.concat([row.reshape(-1, 1, 8) for row in rows], 1)

    graph, inputs = graph_of(model, sparse)
    plan = plan_for(graph, inputs)
    assert [each.family for each in launches(plan)].count("loop_gather") == 1
    assert sum(isinstance(step.action, Upload) for step in plan.steps) == 1
    want, bad = np.stack([t[sparse[:, n]] for n, t in enumerate(tables)], 1), sparse.copy()
    bad[1, 2] = 7  # The next table's first row.
    refuses_then_answers(graph, {"x0": bad}, "'table2'.*index 7", inputs, want, facts=facts)


@EACH_KIND
def test_summed_embeddings_share_a_launch(rng, facts):
    tables = [normal(rng, rows, 10) for rows in (50, 2, 9)]
    indices = [rng.integers(-len(table), len(table), (2, 5)) for table in tables]

    def model(g, *indices):
        a, b, c = (g.gather(table, i) for table, i in zip(tables, indices, strict=True))
        return a + b + c

    graph, inputs = graph_of(model, *indices, varying=(0, 1))
    assert len(launches(plan_for(graph, inputs))) == 1
    want = sum(table[i] for table, i in zip(tables, indices, strict=True))
    bad = inputs | {"x1": np.full((2, 5), 2)}
    refuses_then_answers(graph, bad, "index 2 is out", inputs, want, facts=facts)
