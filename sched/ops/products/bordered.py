"""Takes the padding out of a convolution by writing it around a copy of the source."""

from attrs import evolve

from clsched.bands import Bands, Lines
from clsched.extent import product, same, typical
from clsched.kernel import Launch
from clsched.ops.products.problem import Product
from clsched.ops.window import Axis
from clsched.site import Site
from clsched.tensor import DType, View


def without_padding(problem: Product, site: Site, dtype: DType) -> Product:
    """The same product over a dense source that holds all that the windows reach."""
    window = tuple(
        Axis(a.reach(a.outputs), a.outputs, a.taps, a.stride, a.dilation) for a in problem.window
    )
    extents = [axis.extent for axis in window]
    shape = (*problem.source.shape[: -1 - len(window)], *extents, problem.channels)

    def make(target: View) -> Launch:
        code = site.code()
        span = extents[-1] if site.device.is_cpu else 1
        grid = (problem.batches, problem.row_shape[0], *extents[:-1], extents[-1] // span)
        bands = None
        if len(window) > 1 and same(problem.batches, 1) and target.rank == len(window) + 3:
            bands = Bands(None, Lines.of(target, 1), extents[0], product(grid[3:]))
        return code.launch_items(
            "products/bordered",
            product(grid),
            typical(span * problem.channels),
            bands=bands,
            problem=problem,
            span=span,
            grid=code.unravel("item", grid),
            source=problem.read_source(code),
            target=code.write(target, range(target.rank)),
        )

    recipe = ("bordered", *(axis.before for axis in problem.window))
    source = site.derived(problem.source, recipe, dtype, shape, make)
    return evolve(problem, source=source, window=window)
