"""A check of integers that a request brings."""

from collections.abc import Sequence

from attrs import frozen

from clsched.errors import InputError
from clsched.extent import Extent, Sizes
from clsched.graph import AxisMap, Call, Primitive
from clsched.ops.indices import require_indices
from clsched.site import Site
from clsched.tensor import Array, TensorType


@frozen
class Within(Primitive):
    """Its input, if all of that lies from `low` to `high`. Otherwise the request fails."""

    low: Extent
    high: Extent
    subject: str

    def _message(self, sizes: Sizes, value: int) -> str:
        return f"{self.subject} must be from {sizes(self.low)} to {sizes(self.high)}, not {value}"

    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        require_indices(*inputs)
        return inputs

    def reference(self, *inputs: Array) -> Sequence[Array]:
        (source,) = inputs
        if (bad := source[(source < int(self.low)) | (source > int(self.high))]).size:
            raise InputError(self._message(int, bad[0]))
        return inputs

    def lower(self, site: Site) -> None:
        code, (source,), (target,) = site.code(), site.inputs, site.outputs
        launch = code.launch_items(
            "within",
            source.size,
            low=self.low,
            high=self.high,
            source=code.read(source, range(source.rank)),
            target=code.write(target, range(source.rank)),
            fault=code.write(site.check(self._message)),
        )
        site.emit(launch)

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        return [tuple(range(call.inputs[0].rank))]
