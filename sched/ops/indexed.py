"""Gathers and scatters with an index tensor for each of several axes."""

from collections.abc import Sequence

import numpy as np
from attrs import evolve, field, frozen

from clsched.errors import ModelError, ShapeError
from clsched.extent import product, same, typical
from clsched.graph import AxisMap, Call, Primitive, Value
from clsched.ops.affine import affine
from clsched.ops.functions import FUNCTIONS
from clsched.ops.index_launches import clear, gather_launch, scatter_launch
from clsched.ops.indices import Positions, positions, require_indices, wrapped
from clsched.ops.views import Expand, Reshape, Take, Transpose, as_tuple, broadcast_axes
from clsched.site import Site
from clsched.tensor import BOOL, INT32, Array, Shape, TensorType, View, broadcast_shapes


@frozen
class _Indexed(Primitive):
    """A loop over some shape names elements of the first input.

    `places` has an entry for each of its axes: the axis of the loop that walks along it, or None
    if the next index tensor does. Index tensors are the last inputs, and broadcast to the loop.
    """

    places: tuple[int | None, ...] = field(converter=as_tuple)

    @property
    def indexed_axes(self) -> list[int]:
        return [axis for axis, place in enumerate(self.places) if place is None]

    def _validate(self, tensor: TensorType, loop: Shape, indices: Sequence[TensorType]) -> None:
        require_indices(*indices)
        if len(self.places) != tensor.rank or len(indices) != len(self.indexed_axes):
            raise ShapeError(f"{len(indices)} index tensors do not suit the shape {tensor.shape}")
        pairs = zip(self.places, tensor.shape, strict=True)
        if broadcast_shapes(loop, *(kind.shape for kind in indices)) != loop or any(
            place is not None and loop[place] > extent for place, extent in pairs
        ):
            raise ShapeError(f"indices over {loop} do not suit the shape {tensor.shape}")

    def _selection(self, tensor: Array, loop: Shape, indices: Sequence[Array]) -> tuple[Array, ...]:
        shape = tuple(map(int, loop))
        grid, given = np.indices(shape, sparse=True), iter(indices)
        return tuple(
            np.broadcast_to(wrapped(next(given), extent) if place is None else grid[place], shape)
            for place, extent in zip(self.places, tensor.shape, strict=True)
        )

    def _positions(self, site: Site, loop: Shape) -> list[Positions]:
        first = len(site.inputs) - len(self.indexed_axes)
        found = (
            positions(site, operand, site.inputs[0].shape[axis])
            for operand, axis in enumerate(self.indexed_axes, first)
        )
        return [evolve(each, view=each.view.broadcast(loop)) for each in found]

    def _coordinates(self) -> list[str]:
        numbers = iter(range(len(self.places)))
        return [f"p{next(numbers)}" if place is None else f"c{place}" for place in self.places]


def _counters(loop: Shape) -> list[str]:
    return [f"c{axis}" for axis in range(len(loop))]


@frozen
class GatherAt(_Indexed):
    """The elements that a loop over `shape` names: ONNX's GatherElements and GatherND."""

    shape: Shape = field(converter=as_tuple)

    takes_epilogue = True
    moves_extents = True

    def expand(self, *inputs: Value) -> Sequence[Value]:
        self.infer(*(value.type for value in inputs))
        return [self._as_view(*inputs) or Primitive.expand(self, *inputs)[0]]

    def _as_view(self, source: Value, *indices: Value) -> Value | None:
        """Indices that each count along an axis of their own select a strided view."""
        if product(self.shape) == 0:
            return None
        places = list(self.places)
        for axis, index in zip(self.indexed_axes, indices, strict=True):
            found = affine(index)
            if found is None:
                return None
            lead = len(self.shape) - index.rank
            varying = [n for n, step in enumerate(found.steps, lead) if not same(step, 0)]
            if len(varying) > 1 or set(varying) & set(places):
                return None
            taken = found.take(index.shape, source, axis)
            if taken is None:
                return None
            source, places[axis] = taken, varying[0] if varying else None
        for axis, place in enumerate(self.places):
            if place is not None:
                source = Take(axis, 0, self.shape[place])(source)
        order = sorted(range(source.rank), key=lambda axis: places[axis] or 0)
        shape = (extent if n in places else 1 for n, extent in enumerate(self.shape))
        return Expand(self.shape)(Reshape(shape)(Transpose(order)(source)))

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        self._validate(inputs[0], self.shape, inputs[1:])
        return [TensorType(inputs[0].dtype, self.shape)]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        source, *indices = inputs
        return [np.asarray(source[self._selection(source, self.shape, indices)], source.dtype)]

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        source, *indices = call.inputs
        walked = tuple(
            place if place is not None and same(extent, self.shape[place]) else None
            for place, extent in zip(self.places, source.shape, strict=True)
        )
        # Along a part of a longer axis, each position of an index meets other elements.
        partly = set(self.places) - set(walked)
        looped = (broadcast_axes(index, call.outputs[0]) for index in indices)
        return [walked, *(tuple(None if n in partly else n for n in each) for each in looped)]

    def lower(self, site: Site) -> None:
        found, code, rank = self._positions(site, self.shape), site.code(), len(self.shape)
        source, at, counters = site.inputs[0], self._coordinates(), _counters(self.shape)
        groups: list[tuple[int, ...]] = [(axis,) for axis in range(rank)]
        axes: list[tuple[int, ...]] = [(axis,) for axis in range(source.rank)]
        loop = self.shape
        if self.places[-1] == rank - 1 and all(same(p.view.strides[-1], 0) for p in found):
            at[-1], counters[-1] = "column", "0"
        else:  # No axis is a run of neighbours.
            loop, at, groups, axes = (*loop, 1), [*at, "column"], [*groups, ()], [*axes, ()]
        launch = gather_launch(
            code,
            loop,
            [each.at(code, counters) for each in found],
            [(code.read(source, *axes), at)],
            code.result(site.result, *groups),
        )
        site.emit(launch)


_JOINS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
_BOOL_JOINS = {"add": "or", "mul": "and", "max": "or", "min": "and"}


@frozen
class ScatterAt(_Indexed):
    """The first input, with the second's elements put where a loop over those says.

    They replace what is there, or join it by "add", "mul", "max" or "min", in row-major order.
    """

    reduction: str | None = None

    placeable = False

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        tensor, updates, *indices = inputs
        if self.reduction not in (None, *_JOINS):
            raise ModelError(f"unknown reduction {self.reduction!r}")
        if tensor.dtype != updates.dtype:
            raise ModelError(f"{updates.dtype} cannot be scattered into {tensor.dtype}")
        self._validate(tensor, updates.shape, indices)
        return [tensor]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        tensor, updates, *indices = inputs
        result, selection = tensor.copy(), self._selection(tensor, updates.shape, indices)
        if self.reduction:
            _JOINS[self.reduction].at(result, selection, updates)
        else:
            result.put(np.ravel_multi_index(selection, tensor.shape), updates)
        return [result]

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        tensor, updates, *indices = call.inputs
        axes = {
            place: axis
            for axis, place in enumerate(self.places)
            if place is not None and same(tensor.shape[axis], updates.shape[place])
        }
        looped = (broadcast_axes(value, updates) for value in (updates, *indices))
        kept = tuple(axis if axis in axes.values() else None for axis in range(tensor.rank))
        return [kept, *(tuple(None if n is None else axes.get(n) for n in each) for each in looped)]

    def lower(self, site: Site) -> None:
        (tensor, updates, *_), (target,) = site.inputs, site.outputs
        site.copy(tensor, target)
        loop, at = updates.shape, self._coordinates()
        if updates.size == 0:
            return
        found, counters = self._positions(site, loop), _counters(loop)
        serial = [axis for axis in range(len(loop)) if axis not in self.places]
        claims = None
        turns = typical(product(loop[axis] for axis in serial))
        if not self.reduction and not site.device.is_cpu and turns > 256:
            # Three parallel launches beat one long walk.
            claims, serial, code = View.fresh(INT32, target.shape), [], site.code()
            clear(site, claims)
            places = [each.at(code, counters) for each in found]
            site.emit(scatter_launch(code, loop, (), places, at, claims=code.write(claims)))
        code = site.code()
        launch = scatter_launch(
            code,
            loop,
            serial,
            [each.at(code, counters) for each in found],
            at,
            target=code.write(target),
            source=code.read(updates),
            source_at=counters,
            claims=code.read(claims) if claims else None,
            join=self._join(target),
            owned=len(found),
        )
        site.emit(launch)

    def _join(self, target: View) -> str:
        if self.reduction is None:
            return ""
        name = _BOOL_JOINS[self.reduction] if target.dtype == BOOL else self.reduction
        return FUNCTIONS[name].snippet(target.dtype) or ""
