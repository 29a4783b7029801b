"""Seeded ONNX nodes over all their attributes, as (operator, operands, attributes).

Each function takes the name and the (N, C, ...) shape of the node's input.
"""

import numpy as np

from support import normal

TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
INT64_ENDS = [-(2**63), 2**63 - 1]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def _window(rng, extents):
    kernel = [rng.integers(1, min(extent, 5) + 1).item() for extent in extents]
    fitting = zip(kernel, extents, strict=True)
    attributes = {
        "kernel_shape": kernel,
        "strides": rng.choice([1, 1, 2, 3], len(kernel)).tolist(),
        "dilations": [pick(rng, [1, 1, 2]) if 2 * taps - 1 <= n else 1 for taps, n in fitting],
    }
    if rng.random() < 0.35:
        return attributes | {"auto_pad": pick(rng, ["SAME_UPPER", "SAME_LOWER", "VALID"])}
    return attributes | {"pads": rng.integers(0, kernel * 2).tolist()}


def _filters(rng, channels, kernel):
    """The number of groups and of outputs in each, and a scale that keeps results near 1."""
    groups = pick(rng, [1, *(n for n in range(1, channels + 1) if channels % n == 0)])
    return groups, pick(rng, [1, 1, 3, 8, 17]), (np.prod(kernel) * channels / groups) ** -0.5


def conv(rng, x, shape):
    attributes = _window(rng, shape[2:])
    groups, each, scale = _filters(rng, shape[1], kernel := attributes["kernel_shape"])
    weights = normal(rng, groups * each, shape[1] // groups, *kernel) * float(scale)
    bias = [normal(rng, groups * each)] * pick(rng, [0, 1])
    return "Conv", [x, weights, *bias], attributes | {"group": groups}


def conv_transpose(rng, x, shape):
    attributes = _window(rng, shape[2:])
    kernel, strides = attributes["kernel_shape"], attributes["strides"]
    groups, each, scale = _filters(rng, shape[1], kernel)
    if attributes.get("auto_pad", "VALID") == "VALID":
        attributes["output_padding"] = rng.integers(0, strides).tolist()
    if "pads" in attributes and rng.random() < 0.3:
        full = (np.array(shape[2:]) - 1) * strides + _reaches(attributes)
        attributes["output_shape"] = (full - attributes.pop("pads")[: len(kernel)]).tolist()
    weights = normal(rng, shape[1], each, *kernel) * float(scale)
    bias = [normal(rng, groups * each)] * pick(rng, [0, 1])
    return "ConvTranspose", [x, weights, *bias], attributes | {"group": groups}


def pool(rng, x, shape):
    operator = pick(rng, ["MaxPool", "AveragePool", "LpPool"] * 3 + ["GlobalAveragePool"])
    if operator.startswith("Global"):
        return pick(rng, [operator, "GlobalMaxPool", "GlobalLpPool"]), [x], {}
    attributes = _window(rng, shape[2:])
    if "pads" in attributes:
        attributes["ceil_mode"] = pick(rng, [0, 1])
    if operator == "AveragePool" and any(attributes.get("pads", [1])):
        attributes["count_include_pad"] = pick(rng, [0, 1])
    if operator == "LpPool":
        attributes["p"] = pick(rng, [1, 2, 3])
    return operator, [x], attributes


def resize(rng, x, shape):
    rank = len(shape) - 2
    mode = pick(rng, ["nearest", "linear", "cubic"][: {1: 1, 2: 3, 3: 2}[rank]])
    transform = pick(rng, [*TRANSFORMS, "asymmetric"])
    attributes = {"mode": mode, "coordinate_transformation_mode": transform}
    if mode == "nearest":
        attributes["nearest_mode"] = pick(rng, ROUNDINGS)
    if mode == "cubic":
        attributes["cubic_coeff_a"] = pick(rng, [-0.5, -0.75])
        attributes["exclude_outside"] = pick(rng, [0, 1])
    # ONNX Runtime works positions out in float32, so its ties are only right where that is exact.
    if mode == "nearest" and transform in TRANSFORMS[1::2]:
        return "Resize", [x, "", "", np.array([*shape[:2], *[2] * rank])], attributes
    if mode == "nearest" or rng.random() < 0.5:
        scales = rng.choice([0.25, 0.5, 2, 4] + [0.7, 1.5, 2.3] * (mode != "nearest"), rank)
        return "Resize", [x, "", np.float32([1, 1, *scales])], attributes
    return "Resize", [x, "", "", np.array([*shape[:2], *rng.integers(2, 20, rank)])], attributes


def _some_axes(rng, rank):
    return rng.permutation(rank)[: rng.integers(1, 4)] - pick(rng, [0, rank])


def pad(rng, x, shape):
    mode, axes = pick(rng, ["constant", "edge", "reflect", "wrap"]), _some_axes(rng, len(shape))
    extents = np.tile(np.take(shape, axes), 2)
    crops = (extents > 2) * int(mode in ("constant", "edge"))
    pads = rng.integers(-crops, np.minimum(extents, 4))
    return "Pad", [x, pads, np.float32(rng.normal()), axes], {"mode": mode}


def slice_(rng, x, shape):
    axes = _some_axes(rng, len(shape))
    steps = rng.choice([1, 1, 1, 2, 3, -1, -1, -2, 2**40, -(2**40)], len(axes))
    spans = []
    for extent, step in zip(np.take(shape, axes), steps, strict=True):
        inside = rng.integers(0, extent + 1, 2)
        low, high = sorted(inside) if rng.random() < 0.9 else inside
        low = pick(rng, [low, low - extent, -extent - 3, INT64_ENDS[0]])
        high = pick(rng, [high, high - extent - 1, extent + 3, INT64_ENDS[1]])
        spans.append([low, high] if step > 0 else [high, low])
    starts, ends = np.array(spans, np.int64).T
    return "Slice", [x, starts, ends, axes, steps], {}


def gather(rng, x, shape):
    axis = rng.integers(-len(shape), len(shape)).item()
    count = pick(rng, [(), (1,), (5,), (2, 3), (0,), (70,)])
    indices = rng.integers(-shape[axis], shape[axis], count, pick(rng, [np.int32, np.int64]))
    return "Gather", [x, indices], {"axis": axis}


def _reaches(attributes):
    return (np.array(attributes["kernel_shape"]) - 1) * attributes["dilations"] + 1


def explicitly_padded(case, shape):
    """SAME padding as ONNX's text gives it. ONNX Runtime ignores dilations, and pads negatively."""
    operator, operands, attributes = case
    mode = attributes.get("auto_pad", "")
    if not mode.startswith("SAME"):
        return case
    extents, strides = np.array(shape[2:]), np.array(attributes["strides"])
    rest = {name: item for name, item in attributes.items() if name != "auto_pad"}
    if operator == "ConvTranspose":
        total = _reaches(attributes) - strides
        rest["output_padding"] = np.maximum(-total, 0).tolist()
    else:
        total = (-(-extents // strides) - 1) * strides + _reaches(attributes) - extents
    less, more = ((np.maximum(total, 0) + odd) // 2 for odd in (0, 1))
    pads = np.concatenate([less, more] if mode == "SAME_UPPER" else [more, less])
    return operator, operands, rest | {"pads": pads.tolist()}
