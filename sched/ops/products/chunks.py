"""Restates a product over a source whose channels are whole, aligned chunks of 16 bytes."""

from attrs import evolve

from clsched.extent import Extent, Sym, ceil_div, multiple_of, product, same
from clsched.kernel import Launch
from clsched.ops.products.problem import Product
from clsched.ops.window import Axis
from clsched.site import Site
from clsched.tensor import DType, Kind, View

CHUNK_BYTES = 16


def is_in_chunks(source: View, dtype: DType) -> bool:
    outer = zip(source.shape[:-1], source.strides[:-1], strict=True)
    strides = (stride for extent, stride in outer if not same(extent, 1))
    extents = (source.shape[-1], source.offset, *strides)
    return (
        source.dtype == dtype
        and source.storage.kind is not Kind.COUNTING
        and same(source.strides[-1], 1)
        and all(multiple_of(extent, CHUNK_BYTES // dtype.itemsize) for extent in extents)
    )


def pixels_a_chunk(problem: Product, dtype: DType) -> int:
    """Two neighbours share a chunk if they fit, and the window moves by whole pairs."""
    if not problem.window or problem.block or isinstance(problem.channels, Sym):
        return 1
    last = problem.window[-1]
    paired = last.stride % 2 == 0 and last.dilation == 1 and not isinstance(last.before, Sym)
    return 2 if paired and 2 * problem.channels * dtype.itemsize <= CHUNK_BYTES else 1


def padded_depth(problem: Product, dtype: DType) -> Extent:
    """The depth of what `in_chunks` gives."""
    pixels, chunk = pixels_a_chunk(problem, dtype), CHUNK_BYTES // dtype.itemsize
    *outer, last = [axis.taps for axis in problem.window] or [1]
    return product(outer) * -(-last // pixels) * ceil_div(problem.channels * pixels, chunk) * chunk


def in_chunks(problem: Product, site: Site, dtype: DType) -> Product:
    """Copy the source, and pad its channels and the weights' with zeros."""
    pixels = pixels_a_chunk(problem, dtype)
    window, lead = problem.window, 0
    if pixels > 1:
        *outer, last = window
        before, lead = divmod(int(last.before), pixels)  # Every window starts at a chunk.
        extent, taps = ceil_div(last.extent + lead, pixels), -(-last.taps // pixels)
        stride = last.stride // pixels
        after = (last.outputs - 1) * stride + taps - before - extent
        window = (*outer, Axis(extent, last.outputs, taps, stride, 1, before, after))
    source = _padded(site, problem.source, dtype, pixels, lead)
    weights = problem.weights
    if pixels > 1 or not same(source.shape[-1], problem.channels):
        weights = _padded(site, weights, dtype, pixels, 0)
    halved = pixels > 1 and problem.window[-1].taps % pixels > 0
    return evolve(problem, source=source, weights=weights, window=window, last_tap_halved=halved)


def _padded(site: Site, view: View, dtype: DType, pixels: int, lead: int) -> View:
    """(..., positions, channels) after `lead` empty positions, `pixels` to a row of chunks."""
    chunk = CHUNK_BYTES // dtype.itemsize
    *outer, positions, channels = view.shape
    chunks: Extent = ceil_div(channels * pixels, chunk)
    grid = (product(outer), ceil_div(positions + lead, pixels), chunks)

    def make(target: View) -> Launch:
        code = site.code()
        return code.launch_items(
            "products/chunks",
            product(grid),
            grid=code.unravel("item", grid),
            chunk=chunk,
            pixels=pixels,
            lead=lead,
            positions=positions,
            channels=channels,
            source=code.read(view, range(len(outer)), (view.rank - 2,), (view.rank - 1,)),
            target=code.write(View.whole(target.storage, (product(grid), chunk))),
        )

    shape = (*outer, grid[1], chunks * chunk)
    return site.derived(view, ("chunks", pixels, lead), dtype, shape, make)
