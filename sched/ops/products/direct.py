"""One work-item for each result: for small products, and for dtypes that no tiled kernel has."""

from attrs import frozen

from clsched.extent import typical
from clsched.ops.products.problem import Product
from clsched.site import Site


@frozen
class Direct:
    def lower(self, problem: Product, site: Site) -> None:
        code = site.code()
        grid = (problem.batches, problem.rows, problem.columns)
        launch = code.launch_items(
            "products/direct",
            problem.batches * problem.rows * problem.columns,
            typical(problem.depth),
            flops=problem.flops,
            problem=problem,
            grid=code.unravel("item", grid),
            source=problem.read_source(code),
            weights=code.read(problem.weights, *problem.weight_groups),
            out=problem.write_result(code),
        )
        site.emit(launch)
