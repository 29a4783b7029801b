"""Proves that a graph treats the rows of its inputs apart, so that requests can be joined.

The graph is traced with the number of rows as a variable. Every tensor must then either not
depend on it at all, or have one axis along which the rows lie. Extents are compared with `==`,
which holds the proof to the shapes for which the answer is the same.
"""

from collections.abc import Mapping, Sequence

import attrs
from attrs import evolve, frozen

from clsched.compiler import Signature
from clsched.compiler.fold import fold
from clsched.compiler.rewrite import live_calls
from clsched.compiler.trace import trace
from clsched.errors import Error
from clsched.extent import Extent, Scope, product, substitute, traced, variables
from clsched.graph import Call, Graph, Undecided, Value
from clsched.ops.gather import LoopGather
from clsched.ops.matmul import LoopBatchMatMul
from clsched.ops.views import Expand, Reshape


class Unproven(Exception):
    """Says why requests must not be joined."""


@frozen
class Proof:
    """It holds for the sizes that `scope.bind` accepts: each request's, and their sum."""

    graph: Graph
    scope: Scope
    axes: Mapping[str, int | None]
    """Where each output has the rows, in equal runs. None if it is the same for all."""


@frozen(eq=False)
class Place:
    """The rows lie along `axis`, which runs over (outer, row, inner)."""

    axis: int
    outer: Extent = 1
    inner: Extent = 1

    def matches(self, other: Place) -> bool:
        return self.axis == other.axis and self.outer == other.outer


def prove(graph: Graph, shapes: Sequence[Sequence[int]]) -> Proof:
    """`graph` has free rows, and `shapes` have at least two. Raises `Unproven`."""
    signature, values = Signature.of(graph, shapes)
    scope, inputs = signature.inputs(graph, values)
    try:
        outputs = fold(trace(graph, inputs))
    except Undecided as error:
        raise Unproven("its shapes or its control flow depend on its data") from error
    except Error as error:
        raise Unproven(f"it does not take a larger batch: {error}") from error
    rows = inputs[graph.inputs[0].name].shape[0]
    places = {value: Place(0) for value in inputs.values()}
    for call in live_calls(outputs):
        if place := follow(call, places, rows):
            places.update(dict.fromkeys(call.outputs, place))
    axes: dict[str, int | None] = {}
    for name, value in outputs.items():
        place = places.get(value)
        if place and place.outer != 1:
            raise Unproven(f"the rows are interleaved in output {name!r}")
        axes[name] = place.axis if place else None
    return Proof(graph, scope, axes)


def follow(call: Call, places: Mapping[Value, Place], rows: Extent) -> Place | None:
    """Where the rows lie in a call's outputs, if they have any."""

    def refuse(why: str) -> Unproven:
        return Unproven(f"node {call.label!r} ({type(call.op).__name__}) {why}")

    if _reads_row_count(call):
        raise refuse("depends on the size of the batch")
    found = [places.get(value) for value in call.inputs]
    targets: list[Place | None]
    if isinstance(call.op, Reshape) and found[0]:
        targets = [_reshaped(found[0], call)]
    elif any(found):
        maps = zip(found, call.op.axis_maps(call), strict=True)
        moves = [(place, axes[place.axis]) for place, axes in maps if place]
        targets = [None if axis is None else evolve(place, axis=axis) for place, axis in moves]
    elif not call.op.foldable:
        raise refuse("runs once for each request")
    elif not any(_varies(extent) for value in call.outputs for extent in value.shape):
        return None
    elif isinstance(call.op, Expand):  # All rows are equal, so any reading of the axis is right.
        axis, extent = next(pair for pair in enumerate(call.outputs[0].shape) if _varies(pair[1]))
        targets = [Place(axis, 1, extent // rows)]
    else:
        raise refuse("depends on the size of the batch")

    first = targets[0]
    if first is None or not all(target and target.matches(first) for target in targets):
        raise refuse("mixes the rows of the batch")
    for value in call.outputs:
        others = [extent for axis, extent in enumerate(value.shape) if axis != first.axis]
        if first.axis >= value.rank or any(map(_varies, (*others, first.inner))):
            raise refuse("depends on the size of the batch")
        if not all(t and value.shape[t.axis] == t.outer * rows * t.inner for t in targets):
            raise refuse("mixes the rows of the batch")
    return first


def _reshaped(place: Place, call: Call) -> Place | None:
    """A reshape may merge the rows with their neighbours and part them again, but not cut them."""
    old, new = call.inputs[0].shape, call.outputs[0].shape
    before = product(old[: place.axis]) * place.outer
    after = product(old[place.axis + 1 :]) * place.inner
    axis = next((axis for axis, extent in enumerate(new) if _varies(extent)), None)
    if axis is None or traced(product(new)) == 0:
        return None
    lead, trail = product(new[:axis]), product(new[axis + 1 :])
    outer, inner = before // lead, after // trail
    exact = outer * lead == before and inner * trail == after
    return Place(axis, outer, inner) if exact else None


def _reads_row_count(call: Call) -> bool:
    """Whether a parameter depends on it, other than those that only lay out the elements."""
    if isinstance(call.op, LoopGather | LoopBatchMatMul) or not attrs.has(kind := type(call.op)):
        return False  # The loops' `axis_maps` answer for their addressing.
    seen: list[Extent] = []

    def note(extent: Extent) -> int:
        seen.append(extent)
        return traced(extent)

    names = [field.name for field in attrs.fields(kind) if field.name != "shape"]
    substitute(tuple(getattr(call.op, name) for name in names), note)
    return any(map(_varies, seen))


def _varies(extent: Extent) -> bool:
    """Whether it depends on the number of rows."""
    return 0 in variables(extent)
