"""Convolutions whose groups are too narrow for tensor cores, with neighbouring groups as one.

The merged weights are zero off their diagonal. That wastes arithmetic, of which there is plenty,
and reads whole sectors of memory.
"""

from attrs import evolve, frozen

from clsched.extent import Sym, product
from clsched.kernel import DeviceInfo, Launch
from clsched.ops.products import tensor_cores
from clsched.ops.products.groups import can_join, joined
from clsched.ops.products.problem import Product, Variant
from clsched.site import Site
from clsched.tensor import Kind, View

_NARROW, _WIDE = 16, 32


@frozen
class Merged:
    groups: int
    inner: Variant

    def lower(self, problem: Product, site: Site) -> None:
        wide = _merged(problem, self.groups)

        def make(target: View) -> Launch:
            code, (*outer, channels) = site.code(), target.shape
            grid = (outer[0], outer[1], product(outer[2:]), channels)
            return code.launch_items(
                "products/diagonal",
                target.size,
                grid=code.unravel("item", grid),
                groups=self.groups,
                problem=problem,
                weights=code.read(problem.weights, *problem.weight_groups),
                target=code.write(target, range(target.rank)),
            )

        recipe = ("diagonal", self.groups)
        weights = site.derived(
            problem.weights, recipe, wide.weights.dtype, wide.weights.shape, make
        )
        self.inner.lower(evolve(wide, weights=weights), site)


def _merged(problem: Product, groups: int) -> Product:
    """Its weights are only a shape."""
    count, columns, *taps, channels = problem.weights.shape
    shape = (count // groups, groups * columns, *taps, groups * channels)
    return evolve(
        problem,
        source=joined(problem.source, groups),
        weights=View.fresh(problem.weights.dtype, shape),
        result=problem.result.rearranged(lambda view: joined(view, groups)),
        block=(int(channels), int(columns)),
    )


def variants(problem: Product, device: DeviceInfo) -> list[Merged]:
    count, channels = problem.batches, problem.channels
    if (
        not (device.ptx and problem.window and problem.batch_rank == 1)
        or problem.weights.storage.kind is not Kind.WEIGHT
        or any(isinstance(extent, Sym) for extent in (count, channels, problem.columns))
        or max(channels, problem.columns) >= _NARROW
    ):
        return []
    groups = next(n for n in range(_WIDE // int(channels), 0, -1) if count % n == 0)
    if groups == 1 or not can_join(problem, groups):
        return []
    inner = tensor_cores.variants(_merged(problem, groups), device)
    return [Merged(groups, variant) for variant in inner]
