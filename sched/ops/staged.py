"""Ops at which a plan may have to end: control flow, and shapes that depend on data."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Sequence
from typing import Any, ClassVar

import numpy as np
from attrs import define

from clsched.graph import Graph, Op, Value
from clsched.tensor import Array, TensorType

type Held = Any
"""What the host holds between plans: an array, a constant `Value`, a tuple of arrays for a
sequence, or None for an optional that is empty."""
type Runs[T] = Generator[tuple[Graph, dict[str, Array]], dict[str, Array], T]
"""Yields graphs for the device with their inputs, and is sent their outputs."""
type Runner = Callable[[Graph, Sequence[Held]], Runs[list[Held]]]


class Staged(Op):
    """Where `expand` raises `Undecided`, the device runs `prepare` and the host `finish`."""

    __slots__ = ()

    prepares: ClassVar[bool] = False
    """Whether `finish` takes the results of `prepare`, and not the op's inputs."""
    repeats: ClassVar[bool] = False
    """Whether it runs a subgraph many times."""

    @property
    def branches(self) -> Sequence[Graph]:
        """The subgraphs of which it runs one, once."""
        return ()

    def prepare(self, *inputs: Any) -> Sequence[Value]:
        raise NotImplementedError

    @abstractmethod
    def finish(self, run: Runner, *inputs: Held) -> Sequence[Held] | Runs[Sequence[Held]]:
        """The outputs. It moves data and does no arithmetic; `run` runs a subgraph."""


@define(eq=False, repr=False)
class Collection(Value):
    """While tracing: a sequence, or with no `items` an optional that is empty."""

    items: tuple[Value, ...] | None = None

    @staticmethod
    def of(items: Sequence[Value] | None) -> Collection:
        kind = TensorType(np.dtype(object), ())
        return Collection(kind, runtime=True, items=None if items is None else tuple(items))


def as_array(held: Held) -> Held:
    return held.array() if isinstance(held, Value) else held


def as_value(held: Held) -> Value:
    """A traced value of the same type."""
    if held is None or isinstance(held, tuple):
        return Collection.of(held and [as_value(item) for item in held])
    if isinstance(held, Value):
        return held
    return Value(TensorType(held.dtype, held.shape), runtime=True)
