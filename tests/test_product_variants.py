"""Every kernel for convolutions and matrix products, forced in turn on small odd shapes."""

import pytest
from attrs import evolve

from clsched.kernel import DeviceInfo
from clsched.ops import products
from clsched.ops.conv import Conv
from clsched.ops.products.blocked import Blocked
from clsched.ops.products.depthwise import Depthwise
from clsched.ops.products.direct import Direct
from clsched.ops.products.grouped import Grouped
from clsched.ops.products.tiled import SHAPES, Tiled
from clsched.ops.products.vectors import Vectors
from clsched.ops.products.winograd import Winograd
from clsched.ops.products.winograd_fused import FusedWinograd
from clsched.ops.sliding import Sliding
from support import (
    CPU,
    DEVICES,
    GPU,
    SMALL_GPU,
    check,
    graph_of,
    launches,
    normal,
    plan_for,
    with_non_finite,
)

SMALL_TILE = next(shape for shape in SHAPES if shape.threads <= 32)


@pytest.fixture
def force(monkeypatch):
    def forced(variant):
        monkeypatch.setattr(products, "_FAMILIES", [lambda problem, device: [variant]])

    return forced


def check_conv(rng, source, weights, *, varying=(0,), facts, precision="fp32", **settings):
    """A convolution with a bias and a residual, between ops that keep channels last."""
    kernel, bias = normal(rng, *weights), normal(rng, weights[0])

    def model(g, x):
        x = g.pool(x, "max", 1)
        y = g.apply(Conv(**settings), x, kernel, bias)
        return g.pool((y + g.pool(g.apply(Conv(**settings), x, -kernel), "max", 1) * 0.5), "max", 1)

    check(model, normal(rng, *source), varying=varying, facts=facts, precision=precision)


def check_awkward_conv(rng, facts):
    """Nothing is a multiple of anything, and the source is an input with its channels first."""
    kernel, bias = normal(rng, 10, 3, 3, 2), normal(rng, 10)
    conv = Conv(strides=(2, 1), dilations=(1, 2), pads=(1, 0, 2, 3), groups=2, activation="relu")
    check(lambda g, x: g.apply(conv, x, kernel, bias), normal(rng, 2, 6, 5, 4), facts=facts)


def check_aligned_conv(rng, facts, channels=8, columns=12, **options):
    check_conv(rng, (2, channels, 5, 3), (columns, channels, 3, 3), pads=1, facts=facts, **options)


@pytest.mark.parametrize("shape", SHAPES, ids=repr)
def test_each_tile_shape(rng, force, shape):
    force(Tiled(shape))
    facts = {**GPU, "local_bytes": max(GPU["local_bytes"], shape.local_bytes)}
    check_conv(rng, (2, 12, 9, 8), (136, 12, 3, 3), pads=1, facts=facts)


GENERAL = [
    (Direct(), GPU),
    (Tiled(SMALL_TILE), SMALL_GPU),
    (Tiled(SMALL_TILE, splits=3), SMALL_GPU),
    (Blocked(4, 2), SMALL_GPU),
    (Vectors(6, 2, 8), CPU),
    (Vectors(1, 2, 4, panels=3), CPU),
    (Vectors(5, 4, 16), CPU),
]
each_general = pytest.mark.parametrize(
    ("variant", "facts"), GENERAL, ids=[repr(v) for v, _ in GENERAL]
)


@pytest.mark.oclgrind
@each_general
def test_odd_shapes(rng, force, variant, facts):
    force(variant)
    check_awkward_conv(rng, facts)
    check_aligned_conv(rng, facts)


@each_general
def test_halves_with_varying_extents(rng, force, variant, facts):
    force(variant)
    check_aligned_conv(rng, facts, varying=(0, 2, 3), precision="fp16")


@pytest.mark.oclgrind
@each_general
@pytest.mark.parametrize(("columns", "varying"), [(7, (0, 1, 2)), (16, ())])
def test_run_time_weights(rng, force, variant, facts, columns, varying):
    force(variant)
    operands = normal(rng, 2, 5, 19), normal(rng, 2, 19, columns)
    check(lambda g, a, b: a @ b, *operands, varying=varying, facts=facts)


@pytest.mark.parametrize(
    "variant", [Tiled(SMALL_TILE, image=True), Blocked(1, 1, image=True)], ids=repr
)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_reading_through_an_image(rng, force, variant, precision):
    force(variant)
    check_aligned_conv(rng, GPU, precision=precision)


@pytest.mark.oclgrind
@pytest.mark.parametrize(
    ("kernel", "outputs"),
    [((3, 3), (4, 4)), ((3, 3), (2, 4)), ((5, 5), (2, 2)), ((1, 7), (1, 4)), ((3, 1), (4, 1))],
)
@pytest.mark.parametrize(
    ("inner", "facts"), [(Blocked(1, 1), SMALL_GPU), (Vectors(3, 2, 4), CPU)], ids=["gpu", "cpu"]
)
def test_winograd(rng, force, kernel, outputs, inner, facts):
    force(Winograd(outputs, inner))
    weights, bias = normal(rng, 10, 8, *kernel), normal(rng, 10)
    conv = Conv(pads=(1, 2, 0, 1), activation="relu")
    source = normal(rng, 2, 8, 6, 7)
    check(lambda g, x: g.apply(conv, x, weights, bias), source, varying=(0, 2), facts=facts)


@pytest.mark.oclgrind
@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("variant", "facts"),
    [
        (Winograd((2, 4), Blocked(1, 1)), SMALL_GPU),
        (FusedWinograd((4, 2), Vectors(3, 2, 4), blocks=2), CPU),
        (Vectors(2, 1, 4, panels=2), CPU),
    ],
    ids=["three", "fused", "direct"],
)
@pytest.mark.parametrize(("dilations", "pads"), [((2, 3), (2, 0, 1, 4)), ((11, 4), "SAME")])
def test_dilations(rng, force, variant, facts, dilations, pads):
    force(variant)
    weights, conv = normal(rng, 8, 8, 3, 3), Conv(dilations=dilations, pads=pads)
    check(
        lambda g, x: g.apply(conv, x.transpose(0, 3, 1, 2), weights),
        with_non_finite(rng, normal(rng, 2, 9, 7, 8), 1),
        varying=(0, 1),
        facts=facts,
    )


@pytest.mark.oclgrind
@pytest.mark.parametrize(("kernel", "outputs"), [((3, 3), (4, 4)), ((7, 1), (2, 1))])
@pytest.mark.parametrize("local_bytes", [256, 32768], ids=["private", "local"])
def test_fused_winograd(rng, force, kernel, outputs, local_bytes):
    force(FusedWinograd(outputs, Vectors(3, 2, 4), blocks=2))
    # So little cache that it prefetches, where it can.
    facts = {**CPU, "cache_bytes": 256, "local_bytes": local_bytes}
    check_conv(rng, (2, 8, 9, 6), (12, 8, *kernel), pads="SAME", varying=(0, 3), facts=facts)


@pytest.mark.oclgrind
@pytest.mark.parametrize("facts", [SMALL_GPU, CPU], ids=["gpu", "cpu"])
@pytest.mark.parametrize(
    ("kernel", "settings", "varying"),
    [
        ((3, 3), {"pads": 1}, (0,)),
        ((2, 5), {"pads": (0, 3, 1, 1), "strides": 2}, (0, 2, 3)),
        ((1, 9), {"pads": "SAME", "dilations": 2}, (0,)),
    ],
)
def test_depthwise(rng, force, facts, kernel, settings, varying):
    force(Depthwise(Sliding(4, 3)))
    check_conv(
        rng, (2, 8, 4, 7), (8, 1, *kernel), groups=8, facts=facts, varying=varying, **settings
    )


@pytest.mark.oclgrind
@pytest.mark.parametrize(
    ("width", "inputs", "outputs", "kernel", "settings"),
    [
        (16, 4, 4, (3, 3), {"pads": 1}),
        (4, 2, 2, (1, 9), {"pads": "SAME", "dilations": 2}),
        (4, 3, 8, (2, 3), {"pads": (0, 3, 1, 1), "strides": 2}),
        (2, 1, 2, (3,), {}),
    ],
)
def test_narrow_groups(rng, force, width, inputs, outputs, kernel, settings):
    force(Grouped(Sliding(width, 3)))
    source, weights = (2, 8 * inputs, 4, 7)[: 2 + len(kernel)], (8 * outputs, inputs, *kernel)
    check_conv(rng, source, weights, groups=8, facts=CPU, varying=(0, 2), **settings)


@pytest.mark.oclgrind
@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("variant", "facts", "groups"),
    [
        *((variant, facts, 1) for variant, facts in GENERAL),
        (Winograd((4, 4), Blocked(1, 1)), SMALL_GPU, 1),
        (Winograd((2, 4), Vectors(3, 2, 4)), CPU, 1),
        (FusedWinograd((4, 4), Vectors(3, 2, 4), blocks=2), CPU, 1),
        (Depthwise(Sliding(4, 3)), CPU, 8),
        (Grouped(Sliding(4, 3)), CPU, 4),
    ],
    ids=lambda value: "" if isinstance(value, dict) else repr(value),
)
def test_infinities_and_nans_reach_only_their_own_windows(rng, force, variant, facts, groups):
    force(variant)
    weights, bias = normal(rng, 8, 8 // groups, 3, 3), normal(rng, 8)

    def model(g, x, other):
        y = g.conv(x.transpose(0, 3, 1, 2), weights, bias, pads=1, groups=groups)
        return y.transpose(0, 2, 3, 1) + other

    source = with_non_finite(rng, normal(rng, 2, 9, 7, 8), 2)
    check(model, source, normal(rng, *source.shape), facts=facts)


@pytest.mark.parametrize("width", [4, 8])
def test_default_choices_for_narrower_vectors(rng, width):
    """NEON's and AVX2's, with a small cache."""
    shapes = [(24, 3, 3, 3), (24, 1, 3, 3), (32, 24, 1, 1), (32, 4, 3, 3), (40, 32, 3, 3)]
    kernels = [normal(rng, *shape) for shape in shapes]

    def model(g, x):
        for kernel, groups in zip(kernels, (1, 24, 1, 8, 1), strict=True):
            x = g.conv(x, kernel, groups=groups, pads="SAME", activation="relu")
        return x

    facts = {**CPU, "vector_width": width, "cache_bytes": 256 << 10}
    check(model, normal(rng, 2, 3, 30, 30), facts=facts)


def test_candidates_respect_small_limits(rng):
    device = evolve(DeviceInfo(), **SMALL_GPU, image_texels=1 << 16)
    first, second = normal(rng, 64, 3, 1, 1), normal(rng, 256, 64, 3, 3)
    graph, inputs = graph_of(
        lambda g, x: g.conv(g.conv(x, first), second, pads=1), normal(rng, 8, 3, 20, 20)
    )
    *_, (key, candidates) = plan_for(graph, inputs, device).decisions.items()
    assert {name.split("(")[0] for name in candidates} == {"Tiled", "Blocked", "Winograd"}
    assert any("image=True" in name for name in candidates)
    for name in candidates:
        for launch in launches(plan_for(graph, inputs, device, choices={key: name})):
            assert launch.threads <= 64
            assert launch.local_bytes <= 16384


@pytest.mark.parametrize("device", DEVICES.values(), ids=DEVICES)
def test_constant_weights_are_read_as_halves_in_fp16(rng, device):
    weights = normal(rng, 256, 512)
    plan = plan_for(
        *graph_of(lambda g, x: x @ weights, normal(rng, 1, 256)), device, precision="fp16"
    )
    reads = (view.storage for launch in launches(plan) for view in launch.reads)
    assert sum(storage.nbytes for storage in reads if storage.key) == weights.nbytes // 2
