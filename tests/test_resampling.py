"""Resize, Pad and the samplers, against ONNX Runtime over their attributes."""

import numpy as np
import pytest
from onnx.helper import make_node
from onnx_cases import KINDS, check_cases, together

from clsched import InputError, ModelError
from clsched.onnx import load
from support import (
    CPU,
    DEVICES,
    GPU,
    assert_close,
    check_onnx,
    launches,
    normal,
    onnx_model,
    onnxruntime_outputs,
    plan_for,
    run,
    run_each,
)


def test_resize_against_aliasing(rng):
    cases = [
        ("Resize", ["x", "", "", np.array([1, 2, *size])], {"mode": mode, "antialias": 1})
        for mode in ("linear", "cubic")
        for size in ([3, 5], [20, 4])
    ]
    for _, _, attributes in cases:
        attributes["exclude_outside"] = 1
    check_cases(cases, {"x": normal(rng, 1, 2, 13, 17)})


@pytest.mark.parametrize("operator, opset", [("Upsample", 9), ("Resize", 10)])
def test_resize_before_opset_11(rng, operator, opset):
    scales = [[1, 1, 2, 2.5]] + [[1, 1, 0.6, 0.75]] * (operator == "Resize")
    cases = [
        (operator, ["x", np.float32(each)], {"mode": mode})
        for mode in ("nearest", "linear")
        for each in scales
    ]
    check_cases(cases, {"x": normal(rng, 1, 2, 7, 6)}, opset=opset)


def test_nearest_ties_follow_the_text():
    x = np.arange(14, dtype=np.float32)
    cases, want = [], []
    for size in (3, 21, 49):
        twice = (2 * np.arange(size) + 1) * len(x)  # Twice the position plus one, times `size`.
        cases.append(("Resize", ["x", "", "", np.array([size])], {}))
        want.append(x[(twice - 1) // (2 * size)])
    check_cases(cases, {"x": x}, want=want)


@pytest.mark.oclgrind
@KINDS
def test_resampling_channels_last(rng, facts):
    x = normal(rng, 2, 3, 5, 16)
    nodes = [
        make_node("Transpose", ["x"], ["t"], perm=[0, 3, 1, 2]),
        make_node("Resize", ["t", "", "scales"], ["r"], mode="linear"),
        make_node("Pad", ["r", "pads"], ["p"], mode="reflect"),
        make_node("Relu", ["p"], ["a"]),
        make_node("Transpose", ["a"], ["y"], perm=[0, 2, 3, 1]),
    ]
    constants = {"scales": np.float32([1, 1, 2, 1.5]), "pads": np.array([0, 0, 1, 2, 0, 0, 2, 0])}
    model = onnx_model(nodes, {"x": x}, constants=constants)
    check_onnx(model, {"x": x}, facts=facts)
    assert len(launches(plan_for(load(model.SerializeToString()), {"x": x}))) == 2


@pytest.mark.parametrize("varying", [(), (2, 3)])
def test_a_cpu_enlarges_planes_in_two_passes(rng, varying):
    inputs = {"x": normal(rng, 1, 5, 20, 24)}
    cases = [
        ("Resize", ["x", "", np.float32([1, 1, *scales])], attributes)
        for scales, attributes in [
            ((8, 4), {"mode": "linear", "coordinate_transformation_mode": "align_corners"}),
            ((7, 7), {"mode": "cubic", "exclude_outside": 1}),
            ((4, 8), {"mode": "nearest"}),
            ((32, 0.5), {"mode": "linear"}),
        ]
    ]
    check_cases(cases, inputs, varying=varying, facts=CPU)
    graph = load(together(cases, inputs, varying=varying).SerializeToString())
    counts = [len(launches(plan_for(graph, inputs, DEVICES[kind]))) for kind in ("cpu", "gpu")]
    assert counts == [2 * len(cases), len(cases)]


def test_a_new_image_size_needs_no_new_kernel(rng):
    cases = [
        ("Resize", ["x", "", np.float32([1, 1, 2, 0.7])], {"mode": "linear"}),
        ("Pad", ["x", np.array([0, 0, 1, 2, 0, 0, 3, 4])], {"mode": "reflect"}),
    ]
    requests = [{"x": normal(rng, 1, 2, *size)} for size in ((9, 10), (13, 15))]
    model = together(cases, requests[0], varying=(2, 3))
    for inputs, got in zip(requests, run_each(model, requests), strict=True):
        assert_close(got, onnxruntime_outputs(model, inputs))
    graph = load(model.SerializeToString())
    first, second = ([each.name for each in launches(plan_for(graph, r))] for r in requests)
    assert first == second


@pytest.mark.oclgrind
def test_pads_crop_first_and_may_exceed_the_axis():
    x, modes = np.arange(10).reshape(2, 5), ["constant", "edge", "reflect", "wrap"]
    cases = [("Pad", ["x", np.array([3, -2, 0, 8])], {"mode": mode}) for mode in modes]
    check_cases(cases, {"x": x}, want=[np.pad(x[:, 2:], [(3, 0), (0, 8)], m) for m in modes])


def test_padding_an_empty_axis():
    inputs, pads = {"x": np.zeros((0, 2), np.float32)}, np.array([1, 0, 1, 0])
    want = [np.full((2, 2), 5, np.float32)]
    check_cases([("Pad", ["x", pads, np.float32(5)], {})], inputs, want=want)
    with pytest.raises(ModelError, match="no cells left"):
        run(together([("Pad", ["x", pads], {"mode": "edge"})], inputs), inputs)


@pytest.mark.parametrize("corners", [0, 1])
def test_grid_sample(rng, corners):
    inputs = {"x": normal(rng, 2, 3, 5, 4), "grid": 1.5 * normal(rng, 2, 4, 7, 2)}
    cases = [
        ("GridSample", ["x", "grid"], {"mode": m, "padding_mode": p, "align_corners": corners})
        for m in ("nearest", "linear", "cubic")
        for p in ("zeros", "border", "reflection")
    ]
    check_cases(cases, inputs, facts=GPU if corners else CPU)


@pytest.mark.oclgrind
def test_wild_points_and_boxes_read_nothing():
    wild = np.float32([[np.inf, -np.inf, 1e30, 0], [np.nan, 1e30, -1e30, 3e9]])
    inputs = {"x": np.ones((1, 1, 3, 3), np.float32), "grid": wild.reshape(1, 2, 2, 2)}
    boxes = np.float32([[-1e8, -1e8, 1e8, 1e8], [np.nan, 0, np.inf, 1]])
    cases = [("GridSample", ["x", "grid"], {}), ("RoiAlign", ["x", boxes, np.array([0, 0])], {})]
    for got in run(together(cases, inputs), inputs).values():
        np.testing.assert_allclose(got, 0, atol=1e-9)


def test_roi_align(rng):
    corners = rng.uniform(-4, 20, (6, 2))
    boxes = np.hstack([corners, corners + rng.uniform(0.1, 15, (6, 2))]).astype(np.float32)
    inputs = {"x": normal(rng, 2, 3, 9, 11), "boxes": boxes, "images": rng.integers(2, size=6)}
    settings = [("avg", 0, "half_pixel"), ("avg", 2, "output_half_pixel"), ("max", 0, "half_pixel")]
    names = ("mode", "sampling_ratio", "coordinate_transformation_mode")
    shared = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    cases = [("RoiAlign", [*inputs], dict(zip(names, s, strict=True)) | shared) for s in settings]
    check_cases(cases, inputs)
    with pytest.raises(InputError, match="image 2 of a batch of 2"):
        run(together(cases[:1], inputs), inputs | {"images": np.full(6, 2)})


def test_patches(rng):
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 2]}
    inputs = {
        "x": normal(rng, 2, 4, 5, 6),
        "offsets": normal(rng, 2, 24, 3, 6),
        "mask": normal(rng, 2, 12, 3, 6),
    }
    operands = ["x", normal(rng, 6, 2, 3, 2), "offsets", normal(rng, 6), "mask"]
    deform = ("DeformConv", operands, window | {"group": 2, "offset_group": 2})
    check_cases([deform], inputs)
    fold = ("Col2Im", ["x", np.array([5, 6]), np.array([3, 2])], window)
    check_cases([fold], {"x": normal(rng, 2, 12, 18)})
