"""Several embeddings in one launch."""

from collections.abc import Sequence

from attrs import frozen

from clsched.graph import AxisMap, Call, Primitive
from clsched.ops.index_launches import gather_launch
from clsched.ops.views import all_axes_but
from clsched.site import Site
from clsched.tensor import Array, TensorType


@frozen
class SumOfLookups(Primitive):
    """The sum of tables[j][indices[..., j]]. The inputs are a `JoinIndices` and the tables."""

    takes_epilogue = True

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        indices, table, *_ = inputs
        return [TensorType(table.dtype, (*indices.shape[:-1], table.shape[1]))]

    def reference(self, *inputs: Array) -> Sequence[Array]:
        indices, first, *rest = inputs
        rows = (table[indices[..., number]] for number, table in enumerate(rest, 1))
        return [sum(rows, first[indices[..., 0]])]

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        last = call.inputs[0].rank - 1
        return [all_axes_but(last, last + 1), *[(None, last)] * (len(call.inputs) - 1)]

    def lower(self, site: Site) -> None:
        (indices, *tables), code = site.inputs, site.code()
        groups, width = (range(indices.rank - 1), (indices.rank - 1,)), tables[0].shape[1]
        offsets = code.read(indices, *groups)
        launch = gather_launch(
            code,
            (indices.size // len(tables), width),
            [offsets.load("c0", number) for number in range(len(tables))],
            [(code.read(table), (f"p{number}", "column")) for number, table in enumerate(tables)],
            code.result(site.result, *groups),
        )
        site.emit(launch)
