"""Dtypes, shapes and layouts."""

import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from attrs import define, evolve, field, frozen
from numpy.typing import DTypeLike, NDArray

from clsched.errors import ShapeError
from clsched.extent import Extent, Sizes, product, same, same_shape, typical

type Array = NDArray[Any]
type DType = np.dtype[Any]
type Shape = tuple[Extent, ...]
type Order = tuple[int, ...]
"""A tensor's axes from the outermost in memory to the innermost."""

BOOL, INT32, INT64 = np.dtype(np.bool_), np.dtype(np.int32), np.dtype(np.int64)
FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)

MAX_ELEMENTS = 2**31 - 2**20
"""Kernels index with 32 bits, and round their grids up."""


def as_dtype(value: DTypeLike) -> DType:
    return np.dtype(value)


def _shape(value: Iterable[Extent]) -> Shape:
    return tuple(value)


@frozen
class TensorSpec:
    """A graph's input or output. A str or None in `shape` varies; no shape means any rank."""

    name: str
    dtype: DType = field(converter=as_dtype)
    shape: tuple[int | str | None, ...] | None


@frozen
class TensorType:
    dtype: DType = field(converter=as_dtype)
    shape: Shape = field(converter=_shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Extent:
        return product(self.shape)


def normal_axis(axis: int, rank: int) -> int:
    """Count a negative axis from the end."""
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for {rank} dimensions")
    return axis % rank


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    result: list[Extent] = [1] * rank
    for shape in shapes:
        for axis, extent in enumerate(shape, rank - len(shape)):
            if same(result[axis], 1):
                result[axis] = extent
            elif same(extent, 1) or extent == result[axis] or extent == 1:
                continue
            elif result[axis] == 1:
                result[axis] = extent
            else:
                raise ShapeError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(result)


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def inverse(permutation: Sequence[int]) -> Order:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def dense_strides(shape: Shape, order: Order | None = None) -> Shape:
    strides: list[Extent] = [0] * len(shape)
    step: Extent = 1
    for axis in reversed(order or row_major(len(shape))):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def merged_axes(shape: Iterable[Extent], strides: Iterable[Extent]) -> list[tuple[Extent, Extent]]:
    """The fewest (extent, stride) pairs that visit the same elements in the same order."""
    runs: list[tuple[Extent, Extent]] = []
    for extent, stride in zip(shape, strides, strict=True):
        if same(extent, 1):
            continue
        if runs and same(runs[-1][1], extent * stride):
            extent *= runs.pop()[0]
        runs.append((extent, stride))
    return runs


class Kind(enum.Enum):
    SCRATCH = enum.auto()
    """Belongs to one request, and may share a buffer with others that live at other times."""
    ZEROED = enum.auto()
    """Has its own buffer in each slot, all zeros whenever a request starts."""
    WEIGHT = enum.auto()
    """Filled once, and shared by every plan that has a storage with the same key."""
    COUNTING = enum.auto()
    """Takes no memory: element i is i."""


@define(eq=False)
class Storage:
    """A flat run of elements, on the device, the host or both."""

    dtype: DType
    size: Extent
    kind: Kind = Kind.SCRATCH
    key: bytes | None = None

    @property
    def nbytes(self) -> Extent:
        return self.size * self.dtype.itemsize


@frozen(eq=False)
class View:
    """A strided region of a storage, in elements.

    `part` is a path of (whole, index) pairs. Views whose paths differ first in an index do not
    overlap, whatever the shapes: they are different pieces of one Concat.
    """

    storage: Storage
    shape: Shape
    strides: Shape
    offset: Extent = 0
    part: tuple[tuple[object, int], ...] = ()

    @staticmethod
    def fresh(dtype: DType, shape: Shape, order: Order | None = None) -> View:
        return View.whole(Storage(dtype, product(shape)), shape, order)

    @staticmethod
    def whole(storage: Storage, shape: Shape, order: Order | None = None) -> View:
        return View(storage, shape, dense_strides(shape, order))

    @property
    def dtype(self) -> DType:
        return self.storage.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Extent:
        return product(self.shape)

    @property
    def footprint(self) -> int:
        """The bytes that it typically touches. A broadcast touches no more than its storage."""
        return min(typical(self.size), typical(self.storage.size)) * self.dtype.itemsize

    @property
    def order(self) -> Order:
        """Broadcast axes keep their row-major places."""
        moving = [axis for axis, stride in enumerate(self.strides) if not same(stride, 0)]
        ranked = iter(sorted(moving, key=lambda axis: -abs(typical(self.strides[axis]))))
        return tuple(next(ranked) if axis in moving else axis for axis in range(self.rank))

    def is_dense(self, order: Order | None = None) -> bool:
        view = self.transposed(order) if order else self
        runs = merged_axes(view.shape, view.strides)
        return not runs or (len(runs) == 1 and same(runs[0][1], 1))

    def coincides(self, other: View) -> bool:
        """Whether both put every element in the same place."""
        return (
            self.storage is other.storage
            and same(self.offset, other.offset)
            and same_shape(self.shape, other.shape)
            and all(
                same(extent, 1) or same(a, b)
                for extent, a, b in zip(self.shape, self.strides, other.strides, strict=True)
            )
        )

    def piece(self, whole: object, index: int) -> View:
        """Declare this view apart from the other pieces of `whole`."""
        return evolve(self, part=(*self.part, (whole, index)))

    def transposed(self, permutation: Sequence[int]) -> View:
        shape = tuple(self.shape[axis] for axis in permutation)
        return evolve(self, shape=shape, strides=tuple(self.strides[axis] for axis in permutation))

    def sliced(self, axis: int, start: Extent, count: Extent, step: int = 1) -> View:
        return evolve(
            self,
            shape=(*self.shape[:axis], count, *self.shape[axis + 1 :]),
            strides=(*self.strides[:axis], self.strides[axis] * step, *self.strides[axis + 1 :]),
            offset=self.offset + start * self.strides[axis],
        )

    def broadcast(self, shape: Shape) -> View:
        lead = len(shape) - self.rank
        strides = (
            stride if same(old, new) or (not same(old, 1) and old == new) else 0
            for old, new, stride in zip(self.shape, shape[lead:], self.strides, strict=True)
        )
        return evolve(self, shape=shape, strides=(*(0,) * lead, *strides))

    def split(self, axis: int, outer: Extent, inner: Extent) -> View:
        """One axis as two."""
        stride = self.strides[axis]
        return evolve(
            self,
            shape=(*self.shape[:axis], outer, inner, *self.shape[axis + 1 :]),
            strides=(*self.strides[:axis], stride * inner, stride, *self.strides[axis + 1 :]),
        )

    def reshaped(self, shape: Shape) -> View | None:
        """The same elements in row-major order under another shape, if strides can say so."""
        runs = merged_axes(self.shape, self.strides)
        if len(runs) <= 1:
            step = runs[0][1] if runs else 1
            return evolve(self, shape=shape, strides=tuple(s * step for s in dense_strides(shape)))
        strides: list[Extent] = []
        covered: Extent = 1
        for extent in reversed(shape):
            strides.append(runs[-1][1] * covered if runs else 0)
            covered *= extent
            if runs and same(covered, runs[-1][0]):
                runs.pop()
                covered = 1
        return None if runs else evolve(self, shape=shape, strides=tuple(reversed(strides)))

    def picker(self, sizes: Sizes) -> Callable[[Array], Array]:
        """Takes this region from the storage's elements, given as a contiguous host array."""
        shape, dtype = tuple(map(sizes, self.shape)), self.dtype
        if 0 in shape:
            return lambda _: np.empty(shape, dtype)
        strides = tuple(sizes(stride) * dtype.itemsize for stride in self.strides)
        offset = sizes(self.offset) * dtype.itemsize
        return lambda elements: np.ndarray(shape, dtype, elements, offset, strides)
