"""Copies that follow indices."""

from collections.abc import Sequence

import numpy as np
from attrs import field, frozen

from clsched.codegen import Code
from clsched.errors import ModelError, ShapeError
from clsched.extent import Extent, product, same, same_shape
from clsched.graph import AxisMap, Call, Op, Primitive, Value
from clsched.ops.addressing import Addressing, Groups
from clsched.ops.affine import affine
from clsched.ops.index_launches import clear, gather_launch, scatter_launch
from clsched.ops.indices import Positions, positions, require_indices
from clsched.ops.views import Expand, Reshape, as_tuple
from clsched.site import Site
from clsched.tensor import Array, Shape, TensorType, normal_axis


@frozen
class LoopGather(Primitive):
    """A strided copy of a block of `size`, repeated `loop_number` times into a tensor of `shape`.

    The inputs are the source, the indices of each side that is `indexed`, and optionally what
    the destination starts as, in place of zeros. Where iterations collide, the last one wins.
    """

    loop_number: Extent
    size: Shape = field(converter=as_tuple)
    source: Addressing
    destination: Addressing
    shape: Shape = field(converter=as_tuple)

    moves_extents = True

    @staticmethod
    def along(axis: int, source: Shape, indices: Shape) -> LoopGather:
        """The loop that is ONNX's Gather."""
        outside, inside = product(source[:axis]), product(source[axis + 1 :])
        length, count = source[axis], product(indices)
        return LoopGather(
            count,
            (outside, 1, inside),
            Addressing(0, inside, (inside * length, inside, 1), indexed=True, limit=length),
            Addressing(0, inside, (inside * count, inside, 1)),
            (*source[:axis], *indices, *source[axis + 1 :]),
        )

    @property
    def takes_epilogue(self) -> bool:  # type: ignore[override]
        return self._tiling() is not None

    placeable = takes_epilogue

    def _tiling(self) -> Groups | None:
        """The output's axes for (iteration, *block), if the loop writes each element once."""
        if self.destination.indexed or self.loop_number == 0 or 0 in self.size:
            return None
        return self.destination.groups(self.shape, self.loop_number, self.size)

    @property
    def _index_count(self) -> int:
        return self.source.indexed + self.destination.indexed

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        source, *rest = inputs
        indices, initial = rest[: self._index_count], rest[self._index_count :]
        if len(self.size) != 3 or any(extent < 0 for extent in (self.loop_number, *self.size)):
            raise ModelError(f"LoopGather cannot run {self.loop_number} times over {self.size}")
        if len(indices) < self._index_count or len(initial) > 1:
            raise ModelError(f"{len(inputs)} inputs do not suit {self._index_count} indexed sides")
        require_indices(*indices)
        if any(kind.size != self.loop_number for kind in indices):
            raise ShapeError(f"an indexed side needs {self.loop_number} indices")
        result = TensorType(source.dtype, self.shape)
        if initial and initial[0] != result:
            raise ShapeError(f"the destination must start as {source.dtype} of {self.shape}")
        self.source.reach(self.loop_number, self.size, source.size)
        self.destination.reach(self.loop_number, self.size, result.size)
        return [result]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        source, *rest = inputs
        shape = tuple(map(int, self.shape))
        result = np.zeros(shape, source.dtype)
        reads, writes = (
            side.elements(
                self.loop_number, self.size, array.size, rest.pop(0) if side.indexed else None
            )
            for side, array in ((self.source, source), (self.destination, result))
        )
        if rest:
            result[...] = rest[0]
        result.put(writes, source.take(reads))
        return [result]

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        maps: list[list[int | None]] = [[None] * value.rank for value in call.inputs]

        def link(operand: int, axes: Sequence[int], targets: Sequence[int]) -> None:
            shape = call.inputs[operand].shape
            if same_shape([shape[n] for n in axes], [self.shape[n] for n in targets]):
                for axis, target in zip(axes, targets, strict=True):
                    maps[operand][axis] = target

        if tiling := self._tiling():
            for number, axes in enumerate(self._source_groups(call.inputs[0].shape) or ()):
                if number or not self.source.indexed:
                    link(0, axes, tiling[number])
            if self.source.indexed:
                shape = call.inputs[1].shape
                link(1, [n for n, extent in enumerate(shape) if not same(extent, 1)], tiling[0])
        return [tuple(each) for each in maps]

    def _source_groups(self, shape: Shape) -> Groups | None:
        count = self.source.reach(self.loop_number, self.size, product(shape))
        return self.source.groups(shape, count, self.size) if count != 0 else None

    def lower(self, site: Site) -> None:
        tiling = self._tiling()
        if tiling is None:
            if len(site.inputs) > 1 + self._index_count:
                site.copy(site.inputs[-1], site.outputs[0])
            else:
                clear(site, site.outputs[0])
            if self.loop_number == 0 or 0 in self.size:
                return
        source = site.inputs[0]
        count = self.source.reach(self.loop_number, self.size, source.size)
        offsets = positions(site, 1, count) if self.source.indexed else None
        groups = self._source_groups(source.shape)
        if groups is None:
            source, groups = self.source.view(site.arranged(source), count, self.size), ()
        code = site.code()
        reader = code.read(source, *groups)
        if tiling is not None:
            # Iterations go second, which is their place in the memory of a Gather's result.
            (t, a, b, c), (first, *inner) = tiling, self.size
            launch = gather_launch(
                code,
                (first, self.loop_number, *inner),
                [_position(code, offsets, "c1")],
                [(reader, ("p0", "c0", "c2", "column"))],
                code.result(site.result, a, t, b, c),
            )
        else:
            side, (target,) = self.destination, site.outputs
            count = side.reach(self.loop_number, self.size, target.size)
            places = positions(site, self._index_count, count) if side.indexed else None
            overlaps = side.overlaps(count, self.size)
            launch = scatter_launch(
                code,
                (self.loop_number, *self.size),
                range(4 if overlaps else side.indexed),
                [_position(code, places, "c0"), _position(code, offsets, "c0")],
                ("p0", "c1", "c2", "c3"),
                target=code.write(side.view(target, count, self.size)),
                source=reader,
                source_at=("p1", "c1", "c2", "c3"),
                owned=0 if overlaps else 1,
            )
        site.emit(launch)


def _position(code: Code, offsets: Positions | None, iteration: str) -> str:
    return offsets.at(code, [iteration], range(offsets.view.rank)) if offsets else iteration


@frozen
class Gather(Op):
    """ONNX's Gather. Evenly spaced indices that are known beforehand make it a view."""

    axis: int = 0

    def expand(self, *inputs: Value) -> Sequence[Value]:
        source, indices = inputs
        require_indices(indices.type)
        axis = normal_axis(self.axis, source.rank)
        if (found := affine(indices)) and (taken := found.take(indices.shape, source, axis)):
            before, after = source.shape[:axis], source.shape[axis + 1 :]
            spread = Reshape((*before, *found.varying(indices.shape), *after))(taken)
            return Expand((*before, *indices.shape, *after)).expand(spread)
        return LoopGather.along(axis, source.shape, indices.shape).expand(source, indices)
