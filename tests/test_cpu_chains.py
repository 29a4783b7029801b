"""A CPU's launches, run as the stages of chains."""

import pytest
from attrs import evolve

from clsched.compiler import Signature, cpu_chain
from clsched.plan_check import check_plan
from support import (
    DEVICES,
    assert_close,
    engine_for,
    graph_of,
    launches,
    normal,
    plan_for,
    reference,
)

CHAINING = evolve(DEVICES["cpu"], prefetch=True)


def residual_network(rng, blocks=5, batch=3):
    """Each stage reads, across the tiles' borders, what the one before it wrote."""
    kernels = [
        (normal(rng, 16, 16, 3, 3) / 12, normal(rng, 16, 16, 1, 1) / 8) for _ in range(blocks)
    ]

    def model(g, x):
        for wide, narrow in kernels:
            x = x + g.conv(g.pool(g.conv(x, wide, pads=1), "max", 3, pads=1), narrow)
        return x

    return graph_of(model, normal(rng, batch, 16, 22, 18))


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("cores", [1, 2, 7])
async def test_chains_are_right_however_many_groups_run_at_once(rng, cores):
    graph, inputs = residual_network(rng)
    async with engine_for(graph, facts={"compute_units": cores}) as engine:
        if not engine.device.is_cpu:
            pytest.skip("the device is no CPU")
        assert all(launch.stages for launch in launches(await engine.plan(inputs)))
        for batch in (3, 4):
            inputs = {"x0": normal(rng, batch, 16, 22, 18)}
            first = await engine.run(inputs)
            assert_close(first, reference(graph, inputs))
            for _ in range(30):
                assert_close(await engine.run(inputs), first, 0.0)


# Output channels, kernel and settings. No channels make a pool, and 1 depthwise.
STACKS = {
    "inverted": [
        (16, (3, 3), {"pads": 1}),
        *[(32, (1, 1), {}), (1, (3, 3), {"pads": 1}), (8, (1, 1), {})] * 2,
        *[(32, (1, 1), {}), (1, (3, 3), {"pads": 1, "strides": (2, 1)}), (24, (1, 1), {})],
        *[(0, 3, {"pads": 1})] * 2,
    ],
    "awkward": [
        (10, (5, 2), {}),
        (1, (3, 3), {"dilations": (3, 1), "pads": (0, 1, 4, 1)}),
        (13, (2, 1), {"pads": (3, 0, 3, 0)}),
        (0, 2, {"ceil_mode": True}),
        *[(16, (1, 1), {}), (16, (3, 3), {}), (16, (7, 1), {"pads": "SAME"})] * 2,
        (19, (1, 1), {}),
        (1, (1, 2), {"strides": (3, 1)}),
    ],
}


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(("stack", "varying"), [("inverted", (0,)), ("awkward", (0, 2, 3))])
async def test_pipelines_hold_every_line_that_is_read(rng, stack, varying):
    def model(g, x):
        channels = 3
        for outputs, kernel, settings in STACKS[stack]:
            if outputs == 0:
                x = g.pool(x, "max", kernel, **settings)
                continue
            groups, outputs = (channels, channels) if outputs == 1 else (1, outputs)
            weights = normal(rng, outputs, channels // groups, *kernel)
            x = g.conv(x, weights / weights[0].size ** 0.5, groups=groups, **settings)
            channels = outputs
        return x

    graph, inputs = graph_of(model, normal(rng, 7, 3, 63, 30), varying=varying)
    async with engine_for(graph, facts={"compute_units": 3, "cache_bytes": 200_000}) as engine:
        if not engine.device.is_cpu:
            pytest.skip("the device is no CPU")
        stages = [stage for chain in launches(await engine.plan(inputs)) for stage in chain.stages]
        assert sum(len(stage.launch.labels) for stage in stages) >= 7
        for shape in ((7, 3, 63, 30), (5, 3, 37, 19) if 2 in varying else (5, 3, 63, 30)):
            inputs = {"x0": normal(rng, *shape)}
            assert_close(await engine.run(inputs), reference(graph, inputs))


def test_a_long_plan_is_cut_into_chains_that_share_a_kernel(rng):
    graph, inputs = residual_network(rng, blocks=60, batch=2)
    plan = plan_for(graph, inputs, CHAINING)
    chains = launches(plan)
    assert len(chains) > 1 and len({chain.name for chain in chains}) <= 2
    assert max(chain.seconds(CHAINING) for chain in chains) <= cpu_chain._MAX_SECONDS
    assert all(len(chain.arguments) == len(chain.parameters) for chain in chains)
    separate = launches(plan_for(graph, inputs, CHAINING, queues=1))
    stages = [stage.launch.name for chain in chains for stage in chain.stages]
    assert stages == [launch.name for launch in separate]
    _, values = Signature.of(graph, [inputs["x0"].shape])
    assert check_plan(plan, plan.scope.bind(values), CHAINING) == []


def test_small_plans_and_untested_runtimes_keep_their_launches(rng):
    for blocks, device in ((1, CHAINING), (5, DEVICES["cpu"])):
        plan = plan_for(*residual_network(rng, blocks), device)
        assert not any(launch.stages for launch in launches(plan))
