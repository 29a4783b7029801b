"""Kernels that slide a window over each channel alone: pools and depthwise convolutions."""

from typing import Any

from attrs import frozen

from clsched.bands import Lines
from clsched.codegen import Code, image_choices, lanes, worth_prefetching
from clsched.extent import Sym, ceil_div, multiple_of, product, same, typical
from clsched.formula import Result
from clsched.kernel import DeviceInfo, Launch
from clsched.ops.window import Axis, Window, tap_count
from clsched.tensor import View

_UNROLLED_TAPS = 7
_RUN_VECTORS = 16
"""A CPU works out a window's place once for up to this many vectors of channels."""


@frozen
class Sliding:
    """A work-item has `width` channels of `pixels` neighbours along the last axis."""

    width: int
    pixels: int
    image: bool = False

    def launch(
        self,
        template: str,
        code: Code,
        source: View,
        result: Result,
        window: Window,
        group: tuple[int, int] = (1, 1),
        **context: Any,
    ) -> Launch:
        """For a template built on sliding.cl. The views are (sample, *spatial, channel).

        A result is made from all the channels of its `group`, which has so many inputs and outputs.
        """
        samples, *outer, outputs, channels = result.view.shape
        counts = range(_RUN_VECTORS if code.device.is_cpu else 1, 0, -1)
        run = next(self.width * n for n in counts if multiple_of(channels, self.width * n))
        grid = (samples, *outer, ceil_div(outputs, self.pixels), channels // run)
        line = window[-1]
        cells: dict[int, list[tuple[int, int]]] = {}
        for pixel in range(self.pixels if line.taps <= _UNROLLED_TAPS else 0):
            for tap in range(line.taps):
                cells.setdefault(pixel * line.stride + tap * line.dilation, []).append((pixel, tap))
        bands = None
        if outer:
            bands = window[0].bands(Lines.of(source), Lines.of(result.view), product(grid[2:]))
        return code.launch_items(
            template,
            product(grid),
            run * self.pixels * tap_count(window) * group[0],
            bands=bands,
            variant=self,
            window=window,
            grid=code.unravel("item", grid),
            run=run,
            group=group,
            cells=sorted(cells.items()),
            safe=[cell for cell in cells if self._always_inside(line, cell)],
            whole_blocks=multiple_of(outputs, self.pixels),
            channels=channels,
            prefetch=worth_prefetching(source, code.device) and same(source.strides[-1], 1),
            eager=not code.device.is_cpu and source.size != 0,
            source=code.read(source).through_image(self.image),
            out=code.result(result),
            **context,
        )

    def _always_inside(self, line: Axis, cell: int) -> bool:
        last = (ceil_div(line.outputs, self.pixels) - 1) * self.pixels * line.stride
        margins = (cell - line.before, line.extent - 1 - (last + cell - line.before))
        return all(not isinstance(margin, Sym) and margin >= 0 for margin in margins)


def pixel_counts(outputs: int, most: int) -> list[int]:
    """The best blocks for a CPU. Each also loads a pixel or two of its neighbours."""
    return sorted(range(min(most, outputs), 0, -1), key=lambda n: -(-outputs // n) * (n + 1))[:2]


def sliding_variants(source: View, result: View, device: DeviceInfo) -> list[Sliding]:
    """Best guess first, for views that are (sample, *spatial, channel)."""
    width, outputs = lanes(source.shape[-1], source.dtype, device), typical(result.shape[-2])
    if device.is_cpu:
        counts = pixel_counts(outputs, 8)
    else:
        # Blocks save loads, but only once there are work-items enough to fill the device.
        spare = typical(result.size) // (width * 512 * device.compute_units)
        counts = [4, 2, 1] if spare >= 8 else [2, 1, 4] if spare >= 2 else [1, 2]
    found = [Sliding(width, count) for count in dict.fromkeys(min(n, outputs) for n in counts)]
    if True in image_choices(source, device):
        found.append(Sliding(width, found[0].pixels, image=True))
    return found
