"""Products in registers alone, for GPUs whose local memory is no faster than their caches."""

from attrs import frozen

from clsched.codegen import image_choices
from clsched.extent import ceil_div, multiple_of, product, typical
from clsched.kernel import DeviceInfo
from clsched.ops.products.problem import Product
from clsched.ops.weights import WeightLayout
from clsched.site import Site


@frozen
class Blocked:
    """A work-item has `rows` pixels of `quads` times four output channels."""

    rows: int
    quads: int
    image: bool = False

    def lower(self, problem: Product, site: Site) -> None:
        layout = WeightLayout((("g", None), *WeightLayout.i4o4(self.quads).axes))
        weights = problem.pack_weights(site, layout, problem.operand_dtype)
        # Neighbouring work-items have neighbouring pixels, and read the same weights.
        spacing = ceil_div(problem.rows, self.rows)
        grid = (problem.batches, ceil_div(problem.columns, 4 * self.quads), spacing)
        code = site.code()
        launch = code.launch_items(
            "products/blocked",
            product(grid),
            typical(problem.depth) * self.rows,
            flops=problem.flops,
            variant=self,
            problem=problem,
            grid=code.unravel("item", grid),
            spacing=spacing,
            whole_quads=multiple_of(problem.channels, 4),
            ragged=not multiple_of(problem.columns, 4),
            source=problem.read_source(code).through_image(self.image),
            weights=code.read(weights),
            out=problem.write_result(code),
        )
        site.emit(launch)


def variants(problem: Product, device: DeviceInfo) -> list[Blocked]:
    quads = 2 if typical(problem.columns) > 4 else 1
    rows = 4 if typical(problem.rows) >= 256 else 1
    return [Blocked(rows, quads, image) for image in image_choices(problem.source, device)]
