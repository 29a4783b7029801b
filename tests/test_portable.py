"""The path in standard OpenCL, on a device that has only what the standard promises, and images."""

import re

import anyio
import pyopencl as cl
import pytest
from attrs import evolve

from clsched.kernel import DeviceInfo, Launch, program_source
from clsched.ops import Crop
from clsched.plan import SCHEDULE
from support import (
    SMALL_GPU,
    TOLERANCE,
    assert_close,
    engine_for,
    graph_of,
    launches,
    normal,
    plan_for,
    reference,
    run,
)

FACTS = {**SMALL_GPU, "compute_units": 4, "prefetch": False, "image_texels": 1 << 16}
DEVICE = DeviceInfo(**FACTS)


@pytest.fixture
def network(rng):
    """A strided, a 3x3, a depthwise and a 1x1 convolution, a pool and a crop."""
    shapes = [(16, 3, 3, 3), (16, 16, 3, 3), (16, 1, 3, 3), (24, 16, 1, 1)]
    stem, square, depthwise, pointwise = (normal(rng, *shape) / 4 for shape in shapes)

    def model(g, x):
        x = g.conv(x, stem, strides=2, activation="relu")
        skip = g.conv(x, square, normal(rng, 16), pads=1, activation="relu6")
        x = g.pool(g.conv(skip, depthwise, groups=16, pads=1), "max", 3, strides=2)
        x = g.concat([g.apply(Crop(offsets=(2, 1)), skip, x), g.conv(x, pointwise)], 1)
        return g.pool(x, "average", 2)

    return graph_of(model, normal(rng, 2, 3, 23, 19))


def rounds(network, precision):
    """Choices that have, between them, every candidate of every kernel."""
    decisions = plan_for(*network, DEVICE, precision=precision).decisions
    kernels = {key: each for key, each in decisions.items() if not key.startswith(SCHEDULE)}
    for number in range(max(map(len, kernels.values()))):
        yield {key: each[min(number, len(each) - 1)] for key, each in kernels.items()}


def every_launch(network, precision):
    for choices in rounds(network, precision):
        plan = plan_for(*network, DEVICE, precision=precision, choices=choices)
        yield from launches(plan)
        yield from (maker for maker in plan.weights.values() if isinstance(maker, Launch))


def test_the_candidates_have_every_kind_of_convolution_and_read_through_images(network):
    found = list(every_launch(network, "fp32"))
    products = {"blocked", "tiled", "depthwise", "winograd_cells", "winograd_results"}
    assert {f"products_{name}" for name in products} <= {launch.family for launch in found}
    readers = {"products_blocked", "products_tiled", "products_depthwise", "pool", "map"}
    assert readers <= {launch.family for launch in found if launch.images}

    without = plan_for(*network, evolve(DEVICE, image_texels=0)).decisions.values()
    assert not any("True" in candidate for candidates in without for candidate in candidates)


@pytest.mark.parametrize("precision", ["fp32", pytest.param("fp16", marks=pytest.mark.soak)])
def test_every_candidate_is_right(network, precision):
    graph, inputs = network
    expected = reference(graph, inputs)
    for choices in rounds(network, precision):
        outputs = run(graph, inputs, facts=FACTS, precision=precision, choices=choices)
        assert_close(outputs, expected, TOLERANCE[precision])


@pytest.mark.filterwarnings("ignore::pyopencl.CompilerWarning")
def test_every_kernel_is_plain_opencl_c_1_2_within_small_limits(network):
    found = {launch.name: launch for launch in every_launch(network, "fp16")}
    assert max(launch.threads for launch in found.values()) <= 64
    assert max(launch.local_bytes for launch in found.values()) <= 16384
    source = program_source(found.values(), DEVICE)
    code = re.sub(r"//.*", "", source)
    assert not re.search(r"\b(double\d*|asm|__builtin\w+|EXTENSION)\b", code)
    # Without the extension, halves may only be pointed to.
    assert not re.search(r"\bhalf\d*\b(?!\s*\*)", code)

    async def build():
        async with engine_for(network[0]) as engine:
            program = cl.Program(engine.device.context, source)
            program.build("-w -cl-std=CL1.2", cache_dir=False)
            return program.get_info(cl.program_info.NUM_KERNELS)

    assert anyio.run(build) == len(found)
