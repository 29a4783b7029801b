"""The kernels for NVIDIA: on the device itself where it is one, and elsewhere with PTX emulated."""

from pathlib import Path

import anyio
import jinja2
import numpy as np
import pytest

import clsched
from clsched import kernel
from clsched.compiler import pieces
from clsched.device import open_device
from clsched.device.facts import describe
from clsched.kernel import DeviceInfo
from clsched.ops import attending, products
from clsched.ops.attending import tensor_cores as attention_kernels
from clsched.ops.attention import Attention
from clsched.ops.products import tensor_cores as product_kernels
from clsched.ops.products.merged import Merged
from clsched.ops.products.tensor_cores import TensorCores
from support import (
    assert_close,
    check,
    graph_of,
    launches,
    normal,
    plan_for,
    reference,
    run,
    with_non_finite,
)

TOLERANCE = {"fp32": 1.5e-6, "fp16": 3e-3}
HOPPER = DeviceInfo(compute_units=132, max_threads=1024, local_bytes=227 * 1024, ptx=90)


@pytest.fixture(scope="module")
def native():
    return describe(open_device().cl_device, portable=False)


@pytest.fixture
def nvidia(native, monkeypatch):
    """The `facts` under which the device runs NVIDIA's kernels."""
    if native.ptx:
        return {}
    if "pthread" in native.name or native.name.startswith("cpu-"):
        pytest.skip("PoCL takes minutes to build the emulation's many barriers")
    templates = kernel.templates()

    def emulated(name):
        if name == "ptx.cl":
            return (Path(__file__).parent / "emulated_ptx.cl").read_text()
        text = "" if name == "wgmma.cl" else templates.loader.get_source(templates, name)[0]
        if name == "program.cl":  # Make room for trading registers.
            text = text.replace("uint4 scratch[", "uint4 scratch[1024 + ")
            text = text.replace("(local uchar*)scratch", "(local uchar*)scratch + 16384")
        return text

    overlay = templates.overlay(loader=jinja2.FunctionLoader(emulated))
    monkeypatch.setattr(kernel, "templates", lambda: overlay)
    monkeypatch.setattr("clsched.ptx.finished", lambda binary: binary)
    facts = ("kind", "compute_units", "max_threads", "local_bytes", "vector_width", "ptx")
    return {fact: getattr(HOPPER, fact) for fact in facts}


def force(monkeypatch, family, variant, native):
    if getattr(variant, "warpgroups", False) and native.ptx not in (0, 90):
        pytest.skip("only Hopper has wgmma")
    monkeypatch.setattr(family, "_FAMILIES", (lambda problem, device: [variant],))


def small_network(rng):
    """Gathered and copied sources, padding, ragged tiles, a residual and odd columns."""
    shapes = ((40, 3, 3, 5), (40,), (40, 40, 3, 3), (13, 40, 1, 1))
    stem, bias, body, head = (normal(rng, *shape) / 8 for shape in shapes)

    def network(g, x):
        x = g.conv(x, stem, bias, strides=(1, 2), pads=(1, 3)).relu()
        return g.conv(g.conv(x, body, pads=1) + x, head)

    return network


@pytest.mark.parametrize(
    ("variant", "precision"),
    [
        (TensorCores(32, 64, 2, 4, 3), "fp16"),
        (TensorCores(64, 32, 4, 2, 4, splits=2, aligns=True), "fp32"),
        (TensorCores(64, 64, 4, 2, 4, warpgroups=True, lag=1, aligns=True), "fp16"),
        (TensorCores(128, 32, 8, 1, 3, splits=3, warpgroups=True), "fp16"),
        (TensorCores(64, 32, 4, 2, 3, warpgroups=True), "fp32"),
    ],
    ids=str,
)
def test_products(variant, precision, nvidia, native, monkeypatch, rng):
    force(monkeypatch, products, variant, native)
    options = {"facts": nvidia, "precision": precision, "tolerance": TOLERANCE[precision]}
    check(small_network(rng), normal(rng, 2, 3, 7, 10), varying=(0, 2, 3), **options)


@pytest.mark.parametrize(
    ("variant", "precision"),
    [
        (variant, precision)
        for precision in ("fp16", "fp32")
        for device in (HOPPER, DeviceInfo(local_bytes=99 * 1024, ptx=80))
        for variant in product_kernels.tilings(precision == "fp16", device)
    ],
    ids=str,
)
def test_every_tiling(variant, precision, native, monkeypatch, rng):
    if not native.ptx:
        pytest.skip("too slow to emulate")
    force(monkeypatch, products, variant, native)
    weights = normal(rng, 200, 72, 3, 3)
    check(
        lambda g, x: g.conv(g.pool(x, "max", 1), weights, pads=1),
        normal(rng, 3, 72, 11, 13),
        precision=precision,
        tolerance=TOLERANCE[precision],
    )


@pytest.mark.parametrize(("inputs", "outputs", "precision"), [(4, 4, "fp16"), (3, 6, "fp32")])
def test_narrow_groups_are_merged(inputs, outputs, precision, nvidia, rng):
    weights, bias = normal(rng, 12 * outputs, inputs, 3, 3) / 4, normal(rng, 12 * outputs)

    def network(g, x):
        return g.conv(x.transpose(0, 3, 1, 2), weights, bias, groups=12, pads=1).relu().mean(2)

    x = normal(rng, 2, 5, 7, 12 * inputs)
    (candidates, *_) = plan_for(*graph_of(network, x), HOPPER).decisions.values()
    assert candidates[0].startswith("Merged(groups=6")
    check(network, x, facts=nvidia, precision=precision, tolerance=TOLERANCE[precision])


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("channels", "groups", "precision"),
    [(3, 1, "fp16"), (2, 1, "fp32"), (48, 12, "fp16"), (18, 6, "fp32"), (4, 2, "fp16")],
)
def test_no_filling_meets_an_infinity(
    channels, groups, precision, nvidia, native, monkeypatch, rng
):
    """Paired pixels make an even number of taps, and merged groups are zero off the diagonal."""
    inner = TensorCores(64, 32, 4, 2, 3, splits=1 + (groups == 12), aligns=channels < 48)
    force(monkeypatch, products, Merged(min(groups, 6), inner) if groups > 1 else inner, native)
    weights = normal(rng, 48, channels // groups, 3, 3) / 4

    def network(g, x):
        y = g.conv(x.transpose(0, 3, 1, 2), weights, groups=groups, strides=(1, 2), pads=1)
        return y.transpose(0, 2, 3, 1) * 2

    x = with_non_finite(rng, normal(rng, 2, 7, 13, channels))
    check(network, x, facts=nvidia, precision=precision, tolerance=TOLERANCE[precision])


def test_float32_is_exact_on_whole_numbers_and_keeps_infinities(nvidia, rng):
    weights = rng.integers(-2000, 2000, (40, 24)).astype(np.float32)
    x = rng.integers(-100, 100, (5, 40)).astype(np.float32)
    x[1, 3], x[2, 7], x[3, 0] = np.inf, -np.inf, np.nan
    graph, inputs = graph_of(lambda g, x: x @ weights, x)
    got = run(graph, inputs, facts=nvidia)["y0"]
    np.testing.assert_array_equal(got, reference(graph, inputs)["y0"])


@pytest.mark.parametrize(
    ("shape", "precision", "causal"),
    [((8, 1, 32), "fp16", 20), ((2, 4, 16), "fp16", None), ((4, 2, 16), "fp32", None)],
    ids=str,
)
def test_attention(shape, precision, causal, nvidia, native, monkeypatch, rng):
    force(monkeypatch, attending, attention_kernels.TensorCores(*shape), native)
    mask = np.where(rng.random((1, 1, 37, 70)) < 0.7, 0, np.finfo("f").min).astype(np.float32)
    mask[..., 5, :] = np.finfo("f").min
    check(
        lambda g, q, k, v, mask: g.apply(Attention(causal=causal), q, k, v, mask),
        *(normal(rng, 1, 2, *sizes) for sizes in ((37, 24), (70, 24), (70, 10))),
        mask,
        varying=(2,),
        facts=nvidia,
        precision=precision,
        tolerance=TOLERANCE[precision],
    )


def branches(rng):
    weights = [normal(rng, 16, 16 * (1 + n % 3 // 2), 3, 3) / 12 for n in range(18)]

    def network(g, x):
        for left, right, both in zip(*[iter(weights)] * 3, strict=True):
            sides = [
                g.conv(x, left, pads=1).relu(),
                g.pool(g.conv(x, right, pads=1), "max", 3, pads=1),
            ]
            x = g.conv(g.concat(sides, 1), both, pads=1) + x
        return x

    return network


def test_small_launches_become_a_chain_only_by_default_and_only_on_hopper(rng):
    graph, inputs = graph_of(branches(rng), normal(rng, 1, 16, 9, 9))
    chains = launches(plan_for(graph, inputs, HOPPER))
    stages = [stage.launch.name for chain in chains for stage in chain.stages]
    separate = launches(plan_for(graph, inputs, HOPPER, queues=1))
    assert len(chains) <= 2 and sorted(stages) == sorted(s.name for s in separate)
    ampere = DeviceInfo(compute_units=108, local_bytes=163 * 1024, ptx=80)
    assert not any(launch.stages for launch in launches(plan_for(graph, inputs, ampere)))


def test_concurrent_chains_neither_deadlock_nor_mix(native, rng):
    if not native.chains:
        pytest.skip("the device runs no chains")
    cases = [graph_of(branches(rng), normal(rng, 1, 16, n, n)) for n in (9, 40, 90)]

    async def client(engine, inputs, want):
        for _ in range(40):
            np.testing.assert_array_equal((await engine.run(inputs))["y0"], want)

    async def model(graph, inputs):
        async with clsched.Engine(graph, max_batch=1) as engine, anyio.create_task_group() as tasks:
            for scale in range(1, 9):
                own = {"x0": inputs["x0"] * scale}
                want = (await engine.run(own))["y0"]
                np.testing.assert_allclose(want, reference(graph, own)["y0"], atol=1e-3, rtol=1e-3)
                tasks.start_soon(client, engine, own, want)

    async def main():
        with anyio.fail_after(120):
            async with anyio.create_task_group() as tasks:
                for case in cases:
                    tasks.start_soon(model, *case)

    anyio.run(main)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_pieces_of_an_input_meet_in_one_tensor(rng, nvidia, monkeypatch, precision):
    monkeypatch.setattr(pieces, "_LEAST_BYTES", 1)
    monkeypatch.setattr(pieces, "_BUSY_ELEMENTS", 100)  # The last layer is too small for it.
    graph, inputs = graph_of(small_network(rng), normal(rng, 11, 3, 9, 14))
    assert len(plan_for(graph, inputs, HOPPER).inputs["x0"]) == 2
    queues = 2 if nvidia else None  # Chains are not emulated.
    outputs = run(graph, inputs, facts=nvidia, precision=precision, queues=queues)
    assert_close(outputs, reference(graph, inputs), TOLERANCE[precision])
