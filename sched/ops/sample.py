"""Reading an image at positions that another tensor gives."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from attrs import frozen

from clsched.ctype import computed_dtype, is_float, literal
from clsched.errors import InputError, ModelError, ShapeError
from clsched.graph import AxisMap, Call
from clsched.ops.resample import Filter, Resampling, Taps, Walk, lower_taps, sampled
from clsched.site import Site
from clsched.tensor import Array, TensorType

_FAR = 2**30


@frozen
class GridSample(Resampling):
    """Samples (N, C, ...) at the points (N, ..., D), whose coordinates name the last axis first.

    In the `units` "corners", -1 and 1 are the centres of the outer cells; in "edges", their rims.
    """

    filter: Filter
    units: Literal["cells", "corners", "edges"]

    def _axes(self, rank: int) -> list[Taps]:
        return [Taps(axis, self.filter.reach) for axis in range(2, rank)]

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        source, points = inputs
        if (
            not 2 < source.rank == points.rank
            or (points.shape[0], points.shape[-1]) != (source.shape[0], source.rank - 2)
            or any(extent == 0 for extent in source.shape[2:])
        ):
            raise ShapeError(f"the grid {points.shape} does not suit the input {source.shape}")
        if not is_float(points.dtype) or (self.filter.reach and not is_float(source.dtype)):
            raise ModelError(f"{source.dtype} cannot be sampled at points of {points.dtype}")
        return [TensorType(source.dtype, (*source.shape[:2], *points.shape[1:-1]))]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        source, points = inputs
        positions = {}
        for axis, extent in enumerate(source.shape[2:], 2):
            at = points[:, None, ..., source.ndim - 1 - axis].astype(computed_dtype(points.dtype))
            if self.units == "corners":
                at = (at + 1) / 2 * (extent - 1)
            elif self.units == "edges":
                at = ((at + 1) * extent - 1) / 2
            at = np.fmin(np.fmax(at.astype(np.float64), -_FAR), _FAR)
            positions[axis] = at if self.filter.reach else np.rint(at)
        return [sampled(source, self.filter, self._axes(source.ndim), positions)]

    def lower(self, site: Site) -> None:
        code, axes = site.code(), self._axes(site.inputs[0].rank)
        context = {"points": code.read(site.inputs[1]), "units": self.units, "far": _FAR}
        lower_taps(site, code, "grid", self.filter, axes, None, (0,), **context)

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        spatial = range(2, call.inputs[0].rank)
        return [(0, 1, *(None for _ in spatial)), (0, *spatial, None)]


@frozen
class RoiAlign(Resampling):
    """Pools boxes (x1, y1, x2, y2) of (N, C, H, W) into `bins`; a third input names their images.

    A bin has `samples` points a side or, if that is 0, about one for each pixel.
    """

    mode: Literal["avg", "max"]
    bins: tuple[int, int]
    samples: int = 0
    scale: float = 1.0
    half_pixel: bool = True

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        source, boxes, images = inputs
        if self.mode not in ("avg", "max") or self.samples < 0 or min(self.bins) < 1:
            raise ModelError(f"the settings of {self} are out of range")
        if source.rank != 4 or images.rank != 1 or boxes.shape != (*images.shape, 4):
            raise ShapeError(f"{source.shape}, {boxes.shape} and {images.shape} do not fit")
        if any(extent == 0 for extent in source.shape[2:]):
            raise ShapeError(f"the images {source.shape} are empty")
        return [TensorType(source.dtype, (boxes.shape[0], source.shape[1], *self.bins))]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        source, boxes, images = inputs
        result = np.zeros((len(boxes), source.shape[1], *self.bins))
        corners = boxes.astype(computed_dtype(boxes.dtype)) * self.scale - self.half_pixel / 2
        for pooled, (left, top, right, bottom), image in zip(result, corners, images, strict=True):
            if not 0 <= image < len(source):
                raise InputError(_unknown_image(image, len(source)))
            rows, row_weights = self._taps(top, bottom, self.bins[0], source.shape[2])
            columns, column_weights = self._taps(left, right, self.bins[1], source.shape[3])
            if rows.size and columns.size:
                parts = source[image][:, rows[..., None, None], columns].astype(np.float64)
                parts *= row_weights[..., None, None] * column_weights
                pooled[:] = parts.max((2, 4)) if self.mode == "max" else 4 * parts.mean((2, 4))
        return [result]

    def _taps(self, start: float, end: float, bins: int, extent: int) -> tuple[Array, Array]:
        """The cells that each bin reads along one axis, and their weights."""
        size = (end - start if self.half_pixel else max(end - start, 1)) / bins
        samples = self.samples or max(math.ceil(size), 0)
        at = start + size * (np.arange(bins)[:, None] + (np.arange(samples) + 0.5) / samples)
        inside, at = (at >= -1) & (at <= extent), np.clip(at, 0, extent - 1)
        base = at.astype(np.int64)
        cells = np.hstack([base, np.minimum(base + 1, extent - 1)])
        return cells, np.hstack([inside * (1 - (at - base)), inside * (at - base)])

    def lower(self, site: Site) -> None:
        source, boxes, images = site.inputs
        code = site.code()
        cell = site.check(lambda sizes, image: _unknown_image(image, sizes(source.shape[0])))
        launch = Walk.of(site, (0, 2, 3)).launch(
            site,
            code,
            "roi_align",
            16,
            op=self,
            scale=literal(np.array(self.scale, np.float32)),
            boxes=code.read(boxes),
            images=code.read(images),
            fault=code.write(cell),
        )
        site.emit(launch)

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        return [(None, 1, None, None), (0, None), (0,)]


def _unknown_image(image: int, count: int) -> str:
    return f"a box names image {image} of a batch of {count}"
