"""Graphs as users write them, and the op protocol.

A `Graph` joins nodes by name and knows no shapes. Tracing it for some input types expands every
op into `Primitive` calls, which are joined by typed `Value`s.
"""

from __future__ import annotations

import hashlib
import uuid
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from attrs import define, evolve, field, frozen
from numpy.typing import ArrayLike, DTypeLike

from clsched.errors import ShapeError
from clsched.extent import Extent, Sym, substitute, traced
from clsched.tensor import (
    MAX_ELEMENTS,
    Array,
    DType,
    Order,
    Shape,
    TensorSpec,
    TensorType,
    View,
    row_major,
)

if TYPE_CHECKING:
    from clsched.formula import Term
    from clsched.site import Site

SMALL = 64
"""Tensors up to this many elements are folded while tracing, since they may be shapes."""
MAX_MADE_UP = 1 << 22
"""The host computes on no larger constant, unless the model's own data is nearly as large."""

type AxisMap = tuple[int | None, ...]


@frozen
class Node:
    """An empty name stands for an optional input or output that is left out."""

    op: Op
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    name: str


@frozen(eq=False)
class Graph:
    """Nodes come after those that they read."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    nodes: tuple[Node, ...]
    constants: Mapping[str, Value]
    name: str = "graph"


@define(eq=False, repr=False)
class Value:
    """A traced tensor: a graph input, a constant, or a result of `call`."""

    type: TensorType
    call: Call | None = None
    key: bytes | None = None
    """Set on constants, the same in every trace. Equal keys mean equal contents."""
    data: Array | None = None
    """The contents, if at hand. Of dtype object where they include varying extents."""
    runtime: bool = False
    """Whether the contents depend on more than constants and shapes."""

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return self.type.rank

    @property
    def size(self) -> Extent:
        return self.type.size

    def array(self) -> Array:
        """The contents, for an op that needs them while tracing. Pins any extents among them."""
        if self.runtime:
            raise Undecided(self)
        return evaluate([self], {})[0]

    def extents(self) -> Shape:
        """The contents as flat integers, which may vary."""
        if traced(self.size) > MAX_MADE_UP:
            raise ShapeError(f"{self} is too large for a list of extents or axes")
        contents = self.array() if self.data is None else self.data
        return tuple(item if isinstance(item, Sym) else int(item) for item in contents.flat)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@define(eq=False, repr=False)
class Call:
    """It refers to its outputs weakly. In a cycle, weights would outlast their engine by far."""

    op: Primitive
    inputs: tuple[Value, ...]
    label: str = ""
    identity: object = field(factory=object, init=False)
    """Stands for it where that must not keep its inputs alive."""
    _outputs: list[weakref.ref[Value]] = field(factory=list, init=False)
    _originals: list[Value] = field(factory=list, init=False)

    @property
    def outputs(self) -> tuple[Value, ...]:
        return tuple([ref() or self._revived(n) for n, ref in enumerate(self._outputs)])

    def gives(self, outputs: Sequence[Value]) -> None:
        self._outputs = [weakref.ref(value) for value in outputs]
        self._originals = [Value(v.type, None, v.key, v.data, v.runtime) for v in outputs]

    def _revived(self, index: int) -> Value:
        """Nothing refers to the output any more, so nothing can tell it from a copy."""
        value = evolve(self._originals[index], call=self)
        self._outputs[index] = weakref.ref(value)
        return value


class Undecided(Exception):
    """Tracing needs the contents of a tensor that only exist at run time: split the graph."""

    def __init__(self, value: Value | None = None) -> None:
        super().__init__(value)
        self.value = value
        self.node = -1
        """The index of the graph node that could not be traced."""


class Op(ABC):
    """A frozen attrs class of parameters."""

    __slots__ = ()

    @abstractmethod
    def expand(self, *inputs: Any) -> Sequence[Value]:
        """Express this op on traced values; an input that is left out is None."""

    def __call__(self, *inputs: Value | None) -> Value:
        """The first output."""
        return self.expand(*inputs)[0]


class Primitive(Op):
    """An op that the compiler works with. The methods with a body say what else it can do."""

    __slots__ = ()

    takes_epilogue: ClassVar[bool] = False
    """It writes its one output through `site.result`, so elementwise users can join it."""
    takes_prologue: ClassVar[bool] = False
    """It reads its one input through `site.source`, so elementwise ops before it can join it."""
    moves_extents: ClassVar[bool] = False
    """Its `reference` works on object arrays of varying extents."""
    foldable: ClassVar[bool] = True
    """Its `reference` may run at compile time, and its repr says all that it does."""
    placeable: ClassVar[bool] = True
    """It can write to any strided view of any float width. Otherwise: row-major, own dtype."""
    bounds_range: ClassVar[bool] = False
    """Its output fits in half precision even where an input needs float32's range."""

    @abstractmethod
    def infer(self, *inputs: TensorType) -> Sequence[TensorType]:
        """The output types. Raises `ShapeError` if the inputs do not fit."""

    @abstractmethod
    def reference(self, *inputs: Array) -> Sequence[Array]:
        """Plain NumPy: the constant folder and the tests' oracle."""

    @abstractmethod
    def lower(self, site: Site) -> None:
        """Emit the steps that compute `site.outputs`, at least one of which is not empty."""

    def order(self, call: Call, inputs: Sequence[Order]) -> Order:
        """The memory order that suits the first output, given those of the inputs."""
        return row_major(call.outputs[0].rank)

    def axis_maps(self, call: Call) -> Sequence[AxisMap]:
        """For each axis of each input, the output axis where its positions stay independent.

        Position p of that output axis depends on position p of the input axis and on no other,
        and is computed alike for every p. None where that is not so.
        """
        return [(None,) * value.rank for value in call.inputs]

    def term(self, call: Call) -> Term | None:
        """The op as an expression of one element of each (broadcast) input, if it is one."""
        return None

    def pieces(self, call: Call, result: View) -> Sequence[View]:
        """If the output is just its inputs side by side: where each must lie within `result`."""
        return ()

    def needs_range(self, call: Call) -> bool:
        """Whether ordinary inputs can give results beyond half precision's range."""
        return False

    def scale_channels(self, call: Call, scale: Value, shift: Value) -> Value | None:
        """`output * scale + shift` through changed constant inputs, if the op can absorb it."""
        return None

    def expand(self, *inputs: Any) -> Sequence[Value]:
        call = Call(self, tuple(value for value in inputs if value is not None))
        runtime = not self.foldable or any(value.runtime for value in call.inputs)
        types = self.infer(*(value.type for value in call.inputs))
        if any(extent < 0 for kind in types for extent in kind.shape):
            raise ShapeError(f"the result would have the shape {types[0].shape}")
        call.gives(outputs := tuple(Value(kind, call, runtime=runtime) for kind in types))
        if not runtime:
            if _outgrows_its_data(call):
                for value in outputs:  # Left to the device, whose budget and limits then apply.
                    value.runtime = True
            elif substitute(self, traced) is self:
                _fold(call)
            call.gives(outputs)
        return outputs


class ViewOp(Primitive):
    """An op of one input that only changes how its memory is read."""

    __slots__ = ()
    moves_extents = True

    @abstractmethod
    def view(self, source: View, shape: Shape) -> View | None:
        """The output, of that shape, as a view. It may be None unless `source` is row-major."""

    def source_view(self, result: View, shape: Shape) -> View | None:
        """Where the input, of that shape, must lie for the output to be `result`, if anywhere."""
        return None

    def lower(self, site: Site) -> None:
        source, target = site.inputs[0], site.outputs[0]
        view = self.view(source, target.shape) or self.view(site.arranged(source), target.shape)
        assert view is not None
        site.copy(view, target)


def _outgrows_its_data(call: Call) -> bool:
    """Whether folding could take time and memory out of all proportion to the model's file."""
    largest = max(traced(value.size) for value in (*call.inputs, *call.outputs))
    if largest <= MAX_MADE_UP or largest > MAX_ELEMENTS:
        return largest > MAX_ELEMENTS
    if isinstance(call.op, ViewOp) and 2 * traced(call.outputs[0].size) > largest:
        return False  # It is judged by what reads it: repeated scales may meet real weights.
    read = {value for each in calls_behind(call.outputs) for value in each.inputs}
    return largest > 16 * sum(value.data.size for value in read if value.data is not None)


def _fold(call: Call) -> None:
    """Mark the results of constants as constant, and compute them now if they are small."""
    if any(isinstance(value.size, Sym) for value in call.outputs):
        return
    keys = [value.key for value in call.inputs]
    if all(keys):
        for index, value in enumerate(call.outputs):
            value.key = digest(call.op, index, keys)
    arrays = [value.data for value in call.inputs if value.data is not None]
    if len(arrays) < len(keys) or any(value.size > SMALL for value in call.outputs):
        return
    if not any(array.dtype == object for array in arrays):
        results: Sequence[Array] = evaluate(call.outputs, {})
    elif call.op.moves_extents and all(value.dtype.kind in "ib" for value in call.outputs):
        results = call.op.reference(*(array.astype(object) for array in arrays))
    else:
        return
    for value, result in zip(call.outputs, results, strict=True):
        value.data = np.asarray(result)
        if not any(isinstance(item, Sym) for item in value.data.flat):
            known = constant(value.data, value.dtype)
            value.data, value.key = known.data, known.key


def digest(*parts: object) -> bytes:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()


def constant(contents: ArrayLike, dtype: DTypeLike | None = None) -> Value:
    """A constant, which keeps the array without a copy.

    A large one is a new weight each time, so make those once, in `Graph.constants`.
    """
    array = np.asarray(contents, dtype)
    small = array.nbytes <= 4096
    key = digest(array.dtype, array.shape, array.tobytes()) if small else uuid.uuid4().bytes
    return Value(TensorType(array.dtype, array.shape), key=key, data=array)


def calls_behind(
    values: Iterable[Value], given: Callable[[Value], bool] = lambda value: False
) -> list[Call]:
    """The calls that `values` need, each after those that it reads, stopping at given values."""
    ordered: list[Call] = []
    seen: set[Call] = set()
    stack: list[Value | Call] = [*reversed(list(values))]
    while stack:
        item = stack.pop()
        if isinstance(item, Call):
            ordered.append(item)
        elif item.call is not None and item.call not in seen and not given(item):
            seen.add(item.call)
            stack += [item.call, *reversed(item.call.inputs)]
    return ordered


def label_calls(values: Iterable[Value], label: str) -> None:
    """Credit the calls that are new behind `values` to a node."""
    for call in calls_behind(values, lambda value: bool(value.call and value.call.label)):
        call.label = label


def evaluate(values: Sequence[Value], inputs: Mapping[Value, Array]) -> list[Array]:
    """Compute values with the ops' references."""
    return evaluator(values, inputs)(inputs)


def evaluator(
    values: Sequence[Value], given: Container[Value]
) -> Callable[[Mapping[Value, Array]], list[Array]]:
    """`evaluate`, prepared for many contents of the same inputs."""
    calls = calls_behind(values, lambda value: value.data is not None or value in given)
    last_readers = {value: call for call in calls for value in call.inputs} | dict.fromkeys(values)
    known = {v: v.data.astype(v.dtype, copy=False) for v in last_readers if v.data is not None}
    steps = [(call, substitute(call.op, int), call.outputs) for call in calls]

    def evaluated(inputs: Mapping[Value, Array]) -> list[Array]:
        arrays = {**inputs, **known}
        with np.errstate(all="ignore"):  # Infinities and NaNs are results like any other.
            for call, op, outputs in steps:
                results = op.reference(*[arrays[value] for value in call.inputs])
                for value, result in zip(outputs, results, strict=True):
                    arrays[value] = np.asarray(result, value.dtype)
                for value in call.inputs:
                    if last_readers[value] is call:
                        arrays.pop(value, None)
        return [arrays[value] for value in values]

    return evaluated
