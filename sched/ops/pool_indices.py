"""Where a max pool finds its maxima."""

from collections.abc import Sequence

import numpy as np
from attrs import frozen

from clsched.graph import Primitive
from clsched.ops.pool import Pool
from clsched.ops.window import gathered, tap_count
from clsched.site import Site
from clsched.tensor import INT64, Array, Kind, Order, Storage, TensorType, View, inverse, row_major


@frozen
class PoolIndices(Primitive):
    """The flat position in the whole input of each window's first maximum, or -1 if it is empty."""

    pool: Pool
    column_major: bool = False
    """Whether positions count the first spatial axis fastest."""

    takes_epilogue = True

    def _numbering(self, rank: int) -> Order:
        return (0, 1, *range(rank - 1, 1, -1)) if self.column_major else row_major(rank)

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        return [TensorType(INT64, self.pool.infer(*inputs)[0].shape)]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        (source,) = inputs
        window, order = self.pool.window(source.shape), self._numbering(source.ndim)
        numbers = np.arange(source.size).reshape(source.transpose(order).shape)
        (best,) = self.pool.reference(source)
        found = np.full(best.shape, -1)
        taps = (
            gathered(source, window, 0),
            gathered(numbers.transpose(inverse(order)), window, -1),
        )
        for (_, cells), (_, places) in zip(*taps, strict=True):
            found = np.where((found < 0) & ((cells == best) | (cells != cells)), places, found)
        return [found]

    def lower(self, site: Site) -> None:
        (source,), code, shape = site.inputs, site.code(), site.result.view.shape
        window = self.pool.window(source.shape)
        counting = Storage(INT64, 0, Kind.COUNTING)
        launch = code.launch_items(
            "pool_indices",
            site.result.view.size,
            tap_count(window),
            window=window,
            grid=code.unravel("item", shape),
            at=["sample", "channel", *(f"i{axis}" for axis in range(len(window)))],
            source=code.read(source),
            numbering=code.read(View.whole(counting, source.shape, self._numbering(source.rank))),
            out=code.result(site.result),
        )
        site.emit(launch)
