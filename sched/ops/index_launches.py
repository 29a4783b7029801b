"""The launches that every gather and scatter comes down to.

Their loops have the coordinates c0, c1..., and `positions` are expressions for p0, p1...
"""

from collections.abc import Sequence

from attrs import evolve

from clsched.codegen import Access, Code, Coordinate, Output
from clsched.extent import ceil_div, multiple_of, product, size_class, typical
from clsched.formula import Assignment, Result, Term
from clsched.kernel import Launch
from clsched.ops.indices import index_functions
from clsched.site import Site
from clsched.tensor import Shape, View


def gather_launch(
    code: Code,
    loop: Shape,
    positions: Sequence[str],
    sources: Sequence[tuple[Access, Sequence[Coordinate]]],
    out: Output,
) -> Launch:
    """out[c0, c1..., column] = the sum of the sources, each at its own coordinates."""
    *rows, columns = loop
    width = code.device.vector_width
    while width > typical(columns):
        width //= 2
    span = min(size_class(typical(columns)), 2048) if code.device.is_cpu else width
    grid = (*rows, ceil_div(columns, span))
    launch = code.launch_items(
        "loop_gather",
        product(grid),
        span,
        definitions=index_functions(),
        grid=code.unravel("item", grid),
        columns=columns,
        width=width,
        span=span,
        ragged=not multiple_of(columns, width),
        positions=positions,
        sources=sources,
        out=out,
    )
    return evolve(launch, sparse=True)


def scatter_launch(
    code: Code,
    loop: Shape,
    serial: Sequence[int],
    positions: Sequence[str],
    at: Sequence[Coordinate],
    *,
    target: Access | None = None,
    source: Access | None = None,
    source_at: Sequence[Coordinate] = (),
    claims: Access | None = None,
    join: str = "",
    owned: int = 0,
) -> Launch:
    """target[at] = source[source_at], in row-major order along the `serial` axes.

    Iterations that differ in the first `owned` positions never name one element. With `claims`
    and no source it records the last iteration at each element; with both, only that one writes.
    """
    parallel = [axis for axis in range(len(loop)) if axis not in serial]
    items = product(loop[axis] for axis in parallel)
    turns = product(loop[axis] for axis in serial)
    owners = 1
    if owned and not code.device.is_cpu and typical(turns) > 64:
        owners = min(256, size_class(max(1, 128 * code.device.compute_units // typical(items))))
    return code.launch_items(
        "loop_scatter",
        items * owners,
        typical(turns),
        definitions=index_functions(),
        parallel=parallel,
        serial=serial,
        grid=code.unravel("item", (*(loop[axis] for axis in parallel), owners)),
        order=code.unravel("turn", [loop[axis] for axis in serial]),
        turns=turns,
        owners=owners,
        owned=owned,
        positions=positions,
        at=at,
        target=target,
        source=source,
        source_at=source_at,
        claims=claims,
        join=join,
    )


def clear(site: Site, view: View) -> None:
    zero = Assignment("zero", Term("0", view.dtype, vector=True))
    site.fill(Result(view, view.dtype, (), (zero,)))
