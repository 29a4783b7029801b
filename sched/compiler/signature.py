"""What a plan is compiled for."""

from collections.abc import Sequence

from attrs import frozen

from clsched.extent import Extent, Scope, size_class
from clsched.graph import Graph, Value
from clsched.tensor import TensorType


@frozen
class Variable:
    number: int
    size_class: int


@frozen
class Signature:
    """The input shapes of a size class. One of a signature's plans suits each such request.

    Extents of 0 and 1 are classes of their own, so they are compiled in.
    """

    shapes: tuple[tuple[int | Variable, ...], ...]

    @staticmethod
    def of(graph: Graph, shapes: Sequence[Sequence[int]]) -> tuple[Signature, tuple[int, ...]]:
        """The signature of shapes that fit `graph.inputs`, and its variables' values."""
        numbers: dict[tuple[object, int], int] = {}
        classes = []
        for spec, shape in zip(graph.inputs, shapes, strict=True):
            dims: list[int | Variable] = []
            for axis, extent in enumerate(shape):
                declared = None if spec.shape is None else spec.shape[axis]
                if isinstance(declared, int) or extent <= 1:
                    dims.append(extent)
                else:
                    # Exporters reuse names loosely, so only equal extents share a variable.
                    key = (declared or (spec.name, axis), extent)
                    dims.append(Variable(numbers.setdefault(key, len(numbers)), size_class(extent)))
            classes.append(tuple(dims))
        return Signature(tuple(classes)), tuple(extent for _, extent in numbers)

    def inputs(self, graph: Graph, values: Sequence[int]) -> tuple[Scope, dict[str, Value]]:
        """The graph's inputs as values to trace with."""
        scope = Scope()
        symbols = [scope.variable(value) for value in values]
        inputs = {}
        for spec, dims in zip(graph.inputs, self.shapes, strict=True):
            shape: list[Extent] = [d if isinstance(d, int) else symbols[d.number] for d in dims]
            inputs[spec.name] = Value(TensorType(spec.dtype, shape), runtime=True)
        return scope, inputs
