"""The readable way to write a `Graph`."""

from collections.abc import Callable, Sequence
from operator import index
from types import EllipsisType
from typing import Any, Literal, overload

import numpy as np
from attrs import define, frozen
from numpy.typing import ArrayLike, DTypeLike

from clsched.compiler.trace import trace
from clsched.errors import ModelError, ShapeError
from clsched.extent import Extent, Scope, Sym, product, same
from clsched.graph import Graph, Node, Op, Undecided, Value, constant
from clsched.ops.conv import BatchNorm, Conv
from clsched.ops.conv_transpose import ConvTranspose
from clsched.ops.elementwise import Cast, apply
from clsched.ops.gather import Gather
from clsched.ops.matmul import MatMul
from clsched.ops.pool import Pool
from clsched.ops.reduce import Reduce
from clsched.ops.softmax import Softmax
from clsched.ops.views import Concat, Reshape, Slice, Transpose
from clsched.ops.window import PerAxis
from clsched.tensor import FLOAT32, Array, TensorSpec, TensorType

type Operand = Tensor | ArrayLike
type Dims = Sequence[int | str | None]

_EXAMPLE_EXTENT = 3360
"""Stands in for a varying extent when outputs are described. Most strides and splits divide it."""


@frozen
class Traced(Op):
    """A function of traced values, whose shapes it can read, that returns one or several."""

    function: Callable[..., Value | Sequence[Value]]

    def expand(self, *inputs: Value | None) -> Sequence[Value]:
        results = self.function(*inputs)
        return [results] if isinstance(results, Value) else results


def _operator(function: str, reflected: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    def method(self: Tensor, other: Operand) -> Tensor:
        return self.builder.elementwise(function, *((other, self) if reflected else (self, other)))

    return method


@frozen(eq=False, repr=False)
class Tensor:
    """A handle on one tensor of a `GraphBuilder`."""

    builder: GraphBuilder
    name: str

    __array_ufunc__ = None  # So that `array + tensor` comes here.
    __iter__ = None  # Python would otherwise iterate by indexing, for ever.

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", reflected=True)
    __and__, __or__ = _operator("and"), _operator("or")
    __hash__ = object.__hash__

    def __eq__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return self.map("equal", other)

    def __ne__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return ~(self == other)

    def __neg__(self) -> Tensor:
        return self.map("neg")

    def __abs__(self) -> Tensor:
        return self.map("abs")

    def __invert__(self) -> Tensor:
        return self.map("not")

    def __matmul__(self, other: Operand) -> Tensor:
        return self.builder.apply(MatMul(), self, other)

    def __rmatmul__(self, other: Operand) -> Tensor:
        return self.builder.apply(MatMul(), other, self)

    def __bool__(self) -> bool:
        raise TypeError("a graph's tensor has no value yet: use elementwise('where', ...)")

    def __getitem__(self, key: _Index | tuple[_Index, ...]) -> Tensor:
        """NumPy's basic indexing."""
        items = key if isinstance(key, tuple) else (key,)
        if not all(
            isinstance(item, _Index | np.integer) and type(item) is not bool for item in items
        ):
            raise ModelError("a tensor takes integers, slices, None and ...: otherwise use gather")
        return self._then("index", lambda value: _indexed(value, items))

    def __repr__(self) -> str:
        return f"Tensor({self.name!r})"

    def map(self, function: str, *others: Operand) -> Tensor:
        """A function of `Elementwise` by name, such as "tanh"."""
        return self.builder.elementwise(function, self, *others)

    def relu(self) -> Tensor:
        return self.map("relu")

    def softmax(self, axis: int = -1) -> Tensor:
        return self.builder.apply(Softmax(axis), self)

    def cast(self, dtype: DTypeLike) -> Tensor:
        target: Any = np.dtype(dtype)
        return self.builder.apply(Cast(target), self)

    def reshape(self, *shape: _Numbers) -> Tensor:
        """One extent may be -1."""
        return self.builder.apply(Reshape(_spread(shape)), self)

    def flatten(self, axis: int = 1) -> Tensor:
        """Merge the axes from `axis` on."""
        return self._then(
            "flatten", lambda x: Reshape((*x.shape[:axis], product(x.shape[axis:])))(x)
        )

    def transpose(self, *permutation: _Numbers) -> Tensor:
        """With no `permutation`, reverse the axes."""
        return self._then(
            "transpose", lambda x: Transpose(_spread(permutation) or range(x.rank)[::-1])(x)
        )

    def sum(self, *axes: _Numbers, keepdims: bool = False) -> Tensor:
        return self._reduce("sum", axes, keepdims)

    def mean(self, *axes: _Numbers, keepdims: bool = False) -> Tensor:
        return self._reduce("mean", axes, keepdims)

    def max(self, *axes: _Numbers, keepdims: bool = False) -> Tensor:
        return self._reduce("max", axes, keepdims)

    def _reduce(self, kind: Any, given: tuple[_Numbers, ...], keepdims: bool) -> Tensor:
        axes = _spread(given)
        return self._then(kind, lambda x: Reduce(kind, axes or tuple(range(x.rank)), keepdims)(x))

    def _then(self, kind: str, function: Callable[[Value], Value]) -> Tensor:
        return self.builder.apply(Traced(function), self, name=self.builder.next_name(kind))


type _Numbers = int | Sequence[int]
_Index = int | slice | EllipsisType | None


def _spread(arguments: Sequence[_Numbers]) -> tuple[int, ...]:
    """As in NumPy, f(1, 2) and f((1, 2)) are the same."""
    return tuple(n for item in arguments for n in (item if isinstance(item, Sequence) else [item]))


def _indexed(value: Value, items: Sequence[_Index]) -> Value:
    unnamed = value.rank - sum(item is not None and item is not ... for item in items)
    if unnamed < 0 or sum(item is ... for item in items) > 1:
        raise ShapeError(f"{items} does not index {value.shape}")
    shape: list[Extent] = []
    axis = 0
    for item in items:
        if item is None:
            shape.append(1)
        elif item is ...:
            shape += value.shape[axis : axis + unnamed]
            axis += unnamed
        else:
            if not isinstance(item, slice) and not -value.shape[axis] <= item < value.shape[axis]:
                raise ShapeError(f"index {item} is outside axis {axis} of {value.shape}")
            cut = item if isinstance(item, slice) else slice(item, item + 1 or None)
            step = 1 if cut.step is None else cut.step
            first, last = (0, 2**62) if step > 0 else (-1, -(2**62))
            start = first if cut.start is None else cut.start
            stop = last if cut.stop is None else cut.stop
            if step < 0 and start < -value.shape[axis]:  # ONNX would clamp it to the first element.
                start = stop = 0
            value = Slice((start,), (stop,), (axis,), (step,))(value)
            shape += [value.shape[axis]] if isinstance(item, slice) else []
            axis += 1
    return Reshape((*shape, *value.shape[axis:]))(value)


@define
class _Output:
    dtype: DTypeLike | None
    shape: Dims | None


class GraphBuilder:
    """Collects inputs, nodes and outputs. Wherever a tensor goes, an array is a constant."""

    def __init__(self, name: str = "graph") -> None:
        self._name = name
        self._inputs: list[TensorSpec] = []
        self._outputs: dict[str, _Output] = {}
        self._nodes: list[Node] = []
        self._constants: dict[str, Value] = {}
        self._taken: set[str] = set()

    def input(self, name: str, shape: Dims, dtype: DTypeLike = FLOAT32) -> Tensor:
        """An extent that is a name or None varies between requests."""
        shape = [dim if dim is None or isinstance(dim, str) else index(dim) for dim in shape]
        if any(isinstance(extent, int) and extent < 0 for extent in shape):
            raise ModelError(
                f"input {name!r} has the shape {shape}: write a varying extent as None"
            )
        self._inputs.append(TensorSpec(self._claim(name), dtype, tuple(shape)))
        return Tensor(self, name)

    def constant(self, contents: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        """A copy of `contents`. Arrays keep their dtype, and Python's floats become float32."""
        array: Array = np.array(contents, dtype, order="C")
        if dtype is None and array.dtype.kind == "f" and not hasattr(contents, "dtype"):
            array = array.astype(FLOAT32)
        name = self._new_tensor("constant")
        self._constants[name] = constant(array, array.dtype.newbyteorder("="))
        return Tensor(self, name)

    @overload
    def apply(self, op: Op, *inputs: Operand | None, name: str | None = None) -> Tensor: ...

    @overload
    def apply(
        self, op: Op, *inputs: Operand | None, name: str | None = None, outputs: int
    ) -> tuple[Tensor, ...]: ...

    def apply(
        self, op: Op, *inputs: Operand | None, name: str | None = None, outputs: int | None = None
    ) -> Tensor | tuple[Tensor, ...]:
        """Add a node: its first output, or a tuple of `outputs`. Errors call it `name`."""
        if not isinstance(op, Op):
            raise ModelError(f"{op!r} is not an op")
        name = name or self.next_name(type(op).__name__)
        sources = tuple("" if item is None else self._tensor(item).name for item in inputs)
        results = tuple(self._new_tensor(name) for _ in range(outputs or 1))
        self._nodes.append(Node(op, sources, results, name))
        tensors = tuple(Tensor(self, result) for result in results)
        return tensors[0] if outputs is None else tensors

    def elementwise(self, function: str, *operands: Operand) -> Tensor:
        """A function of `Elementwise` by name. Python's numbers take the tensors' dtype."""
        numbers: dict[int, Any] = {n: x for n, x in enumerate(operands) if _is_number(x)}

        def expand(*values: Value | None) -> Value:
            peers = values[1:] if function == "where" else values  # Not the condition.
            dtype = next((value.dtype for value in reversed(peers) if value), FLOAT32)
            for number in numbers.values():
                if dtype.kind in "iub" and not _holds(dtype, number):
                    raise ModelError(f"{number} is no {dtype}: cast the tensor first")
            typed = {} if any(peers) else {n: constant(x, dtype) for n, x in numbers.items()}
            return apply(function, *(v or (numbers | typed)[n] for n, v in enumerate(values)))

        tensors = (None if n in numbers else operand for n, operand in enumerate(operands))
        return self.apply(Traced(expand), *tensors, name=self.next_name(function))

    def conv(
        self, x: Operand, weights: Operand, bias: Operand | None = None, **settings: Any
    ) -> Tensor:
        """The settings are `Conv`'s."""
        return self.apply(Conv(**settings), x, weights, bias)

    def conv_transpose(
        self, x: Operand, weights: Operand, bias: Operand | None = None, **settings: Any
    ) -> Tensor:
        """The settings are `ConvTranspose`'s."""
        return self.apply(ConvTranspose(**settings), x, weights, bias)

    def batch_norm(
        self,
        x: Operand,
        scale: Operand,
        bias: Operand,
        mean: Operand,
        variance: Operand,
        epsilon: float = 1e-5,
    ) -> Tensor:
        return self.apply(BatchNorm(epsilon), x, scale, bias, mean, variance)

    def pool(
        self,
        x: Operand,
        mode: Literal["max", "average"],
        kernel: PerAxis | None = None,
        **settings: Any,
    ) -> Tensor:
        """The settings are `Pool`'s. With no `kernel` the window is the whole input."""
        return self.apply(Pool(mode, kernel, **settings), x)

    def concat(self, tensors: Sequence[Operand], axis: int) -> Tensor:
        return self.apply(Concat(axis), *tensors)

    def gather(self, source: Operand, indices: Operand, axis: int = 0) -> Tensor:
        return self.apply(Gather(axis), source, indices)

    def output(
        self, name: str, tensor: Operand, dtype: DTypeLike | None = None, shape: Dims | None = None
    ) -> None:
        """`dtype` and `shape` only describe it. With no `dtype`, `build` works both out."""
        source = self._tensor(tensor).name
        self._nodes.append(Node(Traced(lambda value: value), (source,), (self._claim(name),), name))
        self._outputs[name] = _Output(dtype, shape)

    def build(self, **examples: int) -> Graph:
        """Check the nodes and describe the outputs, with `examples` for named varying extents."""
        if not self._outputs:
            raise ModelError("the graph has no output")
        found = {}
        if any(output.dtype is None for output in self._outputs.values()):
            found = self._described(examples)
        return self._graph(
            found[name]
            if output.dtype is None
            else TensorSpec(name, output.dtype, None if output.shape is None else (*output.shape,))
            for name, output in self._outputs.items()
        )

    def next_name(self, kind: str) -> str:
        """What the next node is called unless it is given a name."""
        return f"{kind}_{len(self._nodes)}"

    def _graph(self, outputs: Any) -> Graph:
        nodes, constants = tuple(self._nodes), dict(self._constants)
        return Graph(tuple(self._inputs), tuple(outputs), nodes, constants, self._name)

    def _described(self, examples: dict[str, int]) -> dict[str, TensorSpec]:
        scope = Scope()
        varying: dict[object, Sym] = {}

        def extent(dim: int | str | None) -> Extent:
            if isinstance(dim, int):
                return dim
            key = dim or object()
            if key not in varying:
                varying[key] = scope.variable(examples.get(dim or "", _EXAMPLE_EXTENT))
            return varying[key]

        def declared(extent: Extent) -> int | str | None:
            names = (k for k, v in varying.items() if isinstance(k, str) and same(v, extent))
            return next(names, None) if isinstance(extent, Sym) else extent

        inputs = {
            spec.name: Value(TensorType(spec.dtype, map(extent, spec.shape or ())), runtime=True)
            for spec in self._inputs
        }
        graph = self._graph(TensorSpec(name, FLOAT32, None) for name in self._outputs)
        try:
            values = trace(graph, inputs)
        except Undecided as undecided:
            raise ModelError(
                f"the shapes from node {graph.nodes[undecided.node].name!r} on depend on data: "
                "give each output() its dtype"
            ) from None
        except ShapeError as error:
            if all(key in examples for key in varying):
                raise
            raise ShapeError(
                f"{error}. Varying extents were tried at {_EXAMPLE_EXTENT}: if that cannot suit, "
                "name them and give examples, as in build(width=28)"
            ) from error
        return {
            name: TensorSpec(name, value.dtype, tuple(map(declared, value.shape)))
            for name, value in values.items()
        }

    def _tensor(self, operand: Operand) -> Tensor:
        if not isinstance(operand, Tensor):
            return self.constant(operand)
        if operand.builder is not self:
            raise ModelError(f"{operand!r} belongs to another GraphBuilder")
        return operand

    def _new_tensor(self, kind: str) -> str:
        return self._claim(f"{kind}#{len(self._taken)}")

    def _claim(self, name: str) -> str:
        if not name or name in self._taken:
            raise ModelError(f"a tensor needs a name of its own, not {name!r}")
        self._taken.add(name)
        return name


def _is_number(operand: Operand) -> bool:
    return type(operand) in (bool, int, float)


def _holds(dtype: np.dtype[Any], number: float) -> bool:
    try:
        return bool(dtype.type(number) == number)
    except OverflowError, ValueError:
        return False
