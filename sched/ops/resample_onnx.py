"""ONNX's operators that pad, resize and sample."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from attrs import evolve

from clsched.ctype import computed_dtype, is_float, limits
from clsched.errors import ModelError, ShapeError
from clsched.extent import Extent, Sym, larger, same
from clsched.graph import Value, constant
from clsched.ops.converter import OnnxNode, converts
from clsched.ops.elementwise import Cast, apply
from clsched.ops.pad import Pad
from clsched.ops.resample import Edges, Filter
from clsched.ops.resize import Line, Resize
from clsched.ops.sample import GridSample, RoiAlign
from clsched.ops.views import Concat, Reshape, Take
from clsched.tensor import FLOAT32, FLOAT64, Shape, normal_axis

type _Ratio = tuple[Extent, Extent]
_KINDS: dict[str, Any] = {"bilinear": "linear", "bicubic": "cubic"} | {
    kind: kind for kind in ("nearest", "linear", "cubic")
}


def _axes(numbers: Sequence[Extent] | None, rank: int) -> list[int]:
    axes = [normal_axis(int(axis), rank) for axis in (range(rank) if numbers is None else numbers)]
    if len(set(axes)) < len(axes):
        raise ModelError(f"the axes {numbers} repeat")
    return axes


@converts("Pad")
def _pad(
    node: OnnxNode,
    x: Value,
    pads: Value,
    fill: Value | None = None,
    axes: Value | None = None,
) -> Value:
    amounts = pads.extents()
    chosen = _axes(axes.extents() if axes else None, x.rank)
    if len(amounts) != 2 * len(chosen):
        raise ShapeError(f"{len(chosen)} axes need {2 * len(chosen)} pads, not {len(amounts)}")
    sides = (dict(zip(chosen, amounts[n:], strict=False)) for n in (0, len(chosen)))
    before, after = ([side.get(axis, 0) for axis in range(x.rank)] for side in sides)
    return Pad(before, after, node["mode"])(x, _given(fill))


def _given(value: Value | None) -> Value | None:
    """Exporters pass an empty tensor for an input that they leave out."""
    return None if value is None or same(value.size, 0) else value


@converts("Upsample")
def _upsample(node: OnnxNode, x: Value, scales: Value | None = None) -> Value:
    return evolve(node, op_type="Resize", opset=10)(x, scales or constant(node["scales"], FLOAT32))


@converts("Resize")
def _resize(
    node: OnnxNode,
    x: Value,
    region: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
) -> Value:
    if node.opset < 11:
        region, scales = None, region
    axes = _axes(node.get("axes"), x.rank)
    extents = tuple(x.shape[axis] for axis in axes)
    outputs, ratios = _targets(node, extents, _given(scales), _given(sizes))
    crop: list[Value] = []
    if node.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        crop = [_whole_region(region, axes, x.rank), constant(node["extrapolation_value"], FLOAT32)]
    kind = _KINDS[node["mode"]]
    edges: Edges = "exclude" if node.get("exclude_outside") and kind != "nearest" else "edge"
    lines = tuple(
        _line(node, axis, extent, count, ratio)
        for axis, extent, count, ratio in zip(axes, extents, outputs, ratios, strict=True)
        if ratio[0] != ratio[1] or count != extent or _moves_in_place(crop, axis)
    )
    if not lines:
        return x
    resize = Resize(Filter(kind, edges, node.get("cubic_coeff_a", -0.75)), lines)

    def resized(source: Value) -> Value:
        return resize(source, *crop[:1], *map(Cast(source.dtype), crop[1:]))

    return resized(x) if kind == "nearest" else _in_floats(resized, x, "round")


def _moves_in_place(crop: Sequence[Value], axis: int) -> bool:
    """Whether an axis that keeps its extent may still be read at other positions."""
    return bool(crop) and (crop[0].runtime or crop[0].array()[:, axis].tolist() != [0, 1])


def _in_floats(function: Callable[[Value], Value], x: Value, rounding: str | None) -> Value:
    """Integers are interpolated as floats, and saturate."""
    if is_float(x.dtype):
        return function(x)
    result = function(Cast(FLOAT32 if x.dtype.itemsize < 4 else FLOAT64)(x))
    whole = apply(rounding, result) if rounding else result
    return Cast(x.dtype)(apply("clip", whole, *limits(x.dtype)))


def _whole_region(region: Value | None, axes: Sequence[int], rank: int) -> Value:
    """The starts and ends of all axes, as (2, rank)."""
    whole = constant([[0], [1]], computed_dtype(region.dtype) if region else FLOAT32)
    columns = dict.fromkeys(range(rank), whole)
    if region := _given(region):
        pairs = Cast(whole.dtype)(Reshape((2, len(axes)))(region))
        if list(axes) == list(columns):
            return pairs
        columns |= {axis: Take(1, n, 1)(pairs) for n, axis in enumerate(axes)}
    return Concat(1)(*columns.values())


def _targets(
    node: OnnxNode, extents: Shape, scales: Value | None, sizes: Value | None
) -> tuple[Sequence[Extent], Sequence[_Ratio]]:
    """Each axis's new extent, and its scale as a fraction."""
    given = scales or sizes
    if given is None or (scales and sizes) or given.size != len(extents):
        raise ShapeError(f"it needs either {len(extents)} scales or {len(extents)} sizes")
    if scales:
        factors = [float(factor) for factor in scales.array().flat]
        if not all(2**-20 <= factor <= 2**20 for factor in factors):
            raise ModelError(f"the scales {factors} must lie between 2**-20 and 2**20")
        outputs = [_scaled(n, factor) for n, factor in zip(extents, factors, strict=True)]
        return outputs, [_simplest(factor).as_integer_ratio() for factor in factors]
    ratios = list(zip(given.extents(), extents, strict=True))
    policy = node.get("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return given.extents(), ratios
    sign = {"not_larger": 1, "not_smaller": -1}[policy]
    times, over = ratios[0]
    for size, extent in ratios[1:]:
        if sign * (size * over - times * extent) < 0:
            times, over = size, extent
    return [(2 * n * times + over) // (2 * over) for n in extents], [(times, over)] * len(extents)


def _simplest(scale: float) -> Fraction:
    """The fraction that a float32 stands for: 0.7 is 7/10, so its ties fall where they should."""
    fractions = (Fraction(scale).limit_denominator(1 << bits) for bits in range(31))
    matches = (each for each in fractions if np.float32(float(each)) == np.float32(scale))
    return next(matches, Fraction(scale).limit_denominator(1 << 30))


def _scaled(extent: Extent, scale: float) -> Extent:
    times, over = scale.as_integer_ratio()
    if over <= 256:
        return extent * times // over
    bits = int(np.float32(scale).view(np.int32))
    if isinstance(extent, Sym):
        return extent.scope.derive(_float_product, extent, bits)
    return _float_product(extent, bits)


def _float_product(extent: int, scale_bits: int) -> int:
    """In float32 like ONNX Runtime, where 10 * 0.7 is 7."""
    return math.floor(np.float32(extent) * np.int32(scale_bits).view(np.float32))


def _line(node: OnnxNode, axis: int, extent: Extent, outputs: Extent, scale: _Ratio) -> Line:
    over, times = scale
    # Before opset 11 there was no choice, and runtimes round towards the first sample.
    rounding = node.get("nearest_mode") or ("ceil" if over < times else "floor")
    line = Line(axis, extent, outputs, times, over, rounding=rounding)
    if node.get("antialias") and node["mode"] != "nearest" and 0 < over < times:
        line = evolve(line, shrink=scale)
    match node.get("coordinate_transformation_mode", "asymmetric"):
        case "asymmetric" | "tf_crop_and_resize":
            return line
        case "pytorch_half_pixel" if outputs == 1:
            return evolve(line, times=0)
        case "half_pixel" | "pytorch_half_pixel":
            return evolve(line, output_shift=1, input_shift=-1)
        case "half_pixel_symmetric":
            return evolve(line, output_shift=1 - outputs, input_shift=extent - 1)
        case "align_corners":
            return evolve(line, times=extent - 1, over=larger(outputs - 1, 1))
        case "tf_half_pixel_for_nn":
            return evolve(line, output_shift=1)
        case other:
            raise ModelError(f"unknown coordinate_transformation_mode {other!r}")


@converts("GridSample")
def _grid_sample(node: OnnxNode, x: Value, grid: Value) -> Value:
    mirror: Edges = "reflect" if node["align_corners"] else "symmetric"
    edges: dict[str, Edges] = {"zeros": "constant", "border": "edge", "reflection": mirror}
    filter = Filter(_KINDS[node["mode"]], edges[node["padding_mode"]])
    sample = GridSample(filter, "corners" if node["align_corners"] else "edges")
    return (
        _in_floats(lambda image: sample(image, grid), x, None) if filter.reach else sample(x, grid)
    )


@converts("RoiAlign")
def _roi_align(node: OnnxNode, x: Value, boxes: Value, images: Value) -> Value:
    bins = (node["output_height"], node["output_width"])
    half_pixel = node.get("coordinate_transformation_mode") == "half_pixel"
    op = RoiAlign(node["mode"], bins, node["sampling_ratio"], node["spatial_scale"], half_pixel)
    return op(x, boxes, images)
