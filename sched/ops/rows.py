"""How work-items share the rows of a reduction, a softmax or a normalisation.

A row is the elements that differ only on the reduced axes. The macros are in kernels/rows.cl.
"""

from collections.abc import Sequence
from typing import Any

from attrs import frozen

from clsched import ctype
from clsched.codegen import Code, Coordinate, Formula, Output
from clsched.extent import Extent, ceil_div, multiple_of, product, same, size_class, typical
from clsched.formula import Result
from clsched.kernel import DeviceInfo, Launch
from clsched.tensor import FLOAT16, DType, Order, Shape

_THREADS_A_UNIT = 512
"""With this many work-items for each compute unit, a GPU is busy."""


@frozen
class Rows:
    """An item is one row, or `width` neighbouring rows if vectors run `across` them.

    `lanes` work-items share an item, and a tile has `items` of them.
    """

    order: Order
    """The source's axes in memory order. `groups` count axes in this order."""
    groups: tuple[tuple[int, ...], ...]
    """The axes of the coordinates row, position in the row and, if `across`, column."""
    extents: Shape
    width: int
    lanes: int
    items: int

    @staticmethod
    def of(
        values: Result, axes: Sequence[int], device: DeviceInfo, *, vectors: bool = True
    ) -> Rows:
        source = values.view

        def matters(axis: int) -> bool:
            return not same(source.shape[axis], 1) and not same(source.strides[axis], 0)

        order = tuple(sorted(source.order, key=matters))
        reduced = tuple(n for n, axis in enumerate(order) if axis in axes)
        last = max((n for n in reduced if not same(source.shape[order[n]], 1)), default=-1)
        kept = [n for n in range(source.rank) if n not in reduced]
        columns = tuple(n for n in kept if n > last)
        groups = (tuple(n for n in kept if n < last), reduced, columns)[: 3 if columns else 2]
        extents = tuple(product(source.shape[order[n]] for n in group) for group in groups)

        halves = not device.is_cpu and any(view.dtype == FLOAT16 for _, view in values.operands)
        width = device.vector_width * (2 if halves else 1) if vectors else 1
        while width > typical(extents[-1]) or not (
            device.is_cpu or multiple_of(extents[-1], width)
        ):
            width //= 2
        count = typical(extents[0]) * (-(-typical(extents[2]) // width) if columns else 1)
        steps = typical(extents[1]) if columns else -(-typical(extents[1]) // width)
        if device.is_cpu:
            work = steps * width
            span = max(1, 2048 // work, min(count // (8 * device.compute_units), 16384 // work))
            return Rows(order, groups, extents, width, 1, 1 << (span.bit_length() - 1))

        # Few rows take a lane for each vector, so that every load is in flight at once.
        threads = _most_threads(device)
        spare = size_class(max(1, device.compute_units * _THREADS_A_UNIT // count))
        if columns:
            lanes = min(spare, size_class(steps), max(1, threads // min(8, size_class(count))))
        else:
            lanes = min(max(spare, 8, size_class(steps) // 4), size_class(steps), threads)
        return Rows(order, groups, extents, width, lanes, _items(lanes, device))

    @staticmethod
    def along(count: Extent, length: Extent, width: int, lanes: int, device: DeviceInfo) -> Rows:
        """On a GPU, rows that a kernel addresses by itself."""
        return Rows((0, 1), ((0,), (1,)), (count, length), width, lanes, _items(lanes, device))

    @property
    def across(self) -> bool:
        return len(self.groups) == 3

    @property
    def length(self) -> Extent:
        return self.extents[1]

    @property
    def grid(self) -> Shape:
        """The items, as rows and vectors of columns."""
        return self.extents[0], ceil_div(self.extents[2], self.width) if self.across else 1

    @property
    def stride(self) -> int:
        """How far along the row the lanes get in one step."""
        return self.lanes * (1 if self.across else self.width)

    @property
    def ragged(self) -> bool:
        """Whether the last vector can be incomplete. Only on CPUs."""
        return not multiple_of(self.extents[-1], self.width)

    def held_steps(self, device: DeviceInfo) -> int:
        """The steps to a row if a lane can hold its share in private memory, or else 0."""
        steps = -(-typical(self.length) // self.stride)
        fits = steps * self.width <= (8192 if device.is_cpu else 32)
        return steps if fits and self.length <= steps * self.stride else 0

    def at(self, position: Coordinate, row: str = "row") -> tuple[Coordinate, ...]:
        return (row, position, "column")[: len(self.groups)]

    def read(self, code: Code, values: Result) -> Formula:
        return Formula(code, self._ordered(values), self.groups)

    def write(self, code: Code, result: Result) -> Output:
        return code.result(self._ordered(result), *self.groups)

    def _ordered(self, result: Result) -> Result:
        return result.rearranged(lambda view: view.transposed(self.order))

    def launch(
        self, code: Code, template: str, dtype: DType, chunks: Extent = 1, **context: Any
    ) -> Launch:
        """Launch a template that accumulates in `dtype`, over `chunks` parts of every row."""
        count = chunks * product(self.grid)
        threads = 1 if code.device.is_cpu else self.lanes * self.items
        cell = max(4, dtype.itemsize) * (self.width if self.across else 1)
        return code.launch(
            template,
            tiles=ceil_div(count, self.items),
            threads=threads,
            local_bytes=128 + threads * cell if self.lanes > 1 else 0,
            rows=self,
            item_count=code.argument(count),
            place=code.unravel("item", (chunks, *self.grid)),
            vector=lambda width: ctype.value_type(dtype, width),
            **context,
        )


def _most_threads(device: DeviceInfo) -> int:
    return 1 << (min(256, device.max_threads).bit_length() - 1)


def _items(lanes: int, device: DeviceInfo) -> int:
    return max(1, min(_most_threads(device), 256 if device.ptx else 128) // lanes)
