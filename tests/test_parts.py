"""A large request on an idle GPU runs as ranges of its rows."""

import numpy as np
import pytest

import clsched
from clsched.engine import parts
from support import GPU, assert_close, engine_for, graph_of, normal

pytestmark = pytest.mark.anyio
COLUMNS = 1 << 16


@pytest.fixture
def flights(monkeypatch):
    """The rows of the parts of each request that was divided."""
    seen, divided = [], parts.Divider.divided

    def watched(*arguments):
        if found := divided(*arguments):
            seen.append([len(request.inputs["x0"]) for request in found[0]])
        return found

    monkeypatch.setattr(parts.Divider, "divided", watched)
    return seen


async def test_outputs_are_put_together_along_their_own_axes(rng, flights):
    def model(g, x):
        return x * 2, (x + 1).transpose(1, 0), g.constant(np.arange(3, dtype=np.float32))

    graph, inputs = graph_of(model, normal(rng, 19, COLUMNS))
    async with engine_for(graph, facts=GPU, max_batch=1) as engine:
        await engine.warmup(inputs, tune=False)
        x = normal(rng, 19, COLUMNS)
        outputs = await engine.run({"x0": x})
        assert engine.stats().batches == {1: 1}
    assert flights == [[4, 5, 5, 5]]
    assert_close(outputs, {"y0": x * 2, "y1": (x + 1).T, "y2": np.arange(3, dtype=np.float32)}, 0)


async def test_rows_that_affect_each_other_stay_together(rng, flights):
    graph, inputs = graph_of(lambda g, x: x.softmax(0), normal(rng, 19, COLUMNS))
    async with engine_for(graph, facts=GPU) as engine:
        await engine.warmup(inputs, tune=False)
        outputs = await engine.run(inputs)
    assert flights == []
    np.testing.assert_allclose(outputs["y0"].sum(0), 1, rtol=1e-5)


async def test_a_bad_index_in_one_part_fails_the_request_alone(rng, flights):
    table = normal(rng, 5, COLUMNS)
    indices = rng.integers(5, size=40)
    graph, inputs = graph_of(lambda g, i: g.gather(g.constant(table), i), indices)
    async with engine_for(graph, facts=GPU, max_batch=1) as engine:
        await engine.warmup(inputs, tune=False)
        with pytest.raises(clsched.InputError, match="77"):
            await engine.run({"x0": np.where(np.arange(40) == 31, 77, indices)})
        np.testing.assert_array_equal((await engine.run(inputs))["y0"], table[indices])
    assert flights[0] == [13, 13, 14]
