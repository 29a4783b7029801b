"""Sequences and optionals. Within one plan they cost nothing; between plans the host holds them.

An optional that has an element is that element.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from attrs import frozen

from clsched.errors import InputError, ModelError, ShapeError
from clsched.extent import Extent, Sym
from clsched.graph import Undecided, Value, constant
from clsched.ops.staged import Collection, Held, Runner, Staged, as_array
from clsched.ops.views import Concat, cut, picked, stacked
from clsched.tensor import INT64, Array, normal_axis

MAX_PIECES = 100_000


class _Bookkeeping(Staged):
    """Works alike on traced values and on arrays, since it never looks inside an element."""

    __slots__ = ()

    @abstractmethod
    def apply(self, *inputs: Any) -> Any:
        """Here too a sequence is a tuple and an empty optional None. It may return an array."""

    def expand(self, *inputs: Value | None) -> Sequence[Value]:
        result = self.apply(*(x.items if isinstance(x, Collection) else x for x in inputs))
        if result is None or isinstance(result, tuple):
            return [Collection.of(result)]
        return [result if isinstance(result, Value) else constant(result)]

    def finish(self, run: Runner, *inputs: Held) -> Sequence[Held]:
        return [self.apply(*map(as_array, inputs))]


@frozen
class Identity(_Bookkeeping):
    """With no input, an empty optional."""

    def apply(self, *inputs: Any) -> Any:
        return inputs[0] if inputs else None


@frozen
class OptionalHasElement(_Bookkeeping):
    def apply(self, *inputs: Any) -> Array:
        return np.array(bool(inputs) and inputs[0] is not None)


@frozen
class OptionalGetElement(_Bookkeeping):
    def apply(self, *inputs: Any) -> Any:
        if inputs[0] is None:
            raise InputError("the optional is empty")
        return inputs[0]


@frozen
class SequenceConstruct(_Bookkeeping):
    def apply(self, *inputs: Any) -> Any:
        return inputs


@frozen
class SequenceLength(_Bookkeeping):
    def apply(self, *inputs: Any) -> Array:
        return np.array(len(_items(inputs[0])), INT64)


@frozen
class SequenceAt(_Bookkeeping):
    def apply(self, *inputs: Any) -> Any:
        items = _items(inputs[0])
        return items[_position(inputs[1], len(items), len(items) - 1)]


@frozen
class SequenceInsert(_Bookkeeping):
    """Inputs: a sequence, a tensor and a position, by default the end."""

    def apply(self, *inputs: Any) -> Any:
        items = _items(inputs[0])
        at = _position(inputs[2], len(items), len(items)) if inputs[2:] else len(items)
        return (*items[:at], inputs[1], *items[at:])


@frozen
class SequenceErase(_Bookkeeping):
    """Inputs: a sequence and a position, by default the last."""

    def apply(self, *inputs: Any) -> Any:
        items = _items(inputs[0])
        at = _position(inputs[1] if inputs[1:] else np.array(-1), len(items), len(items) - 1)
        return (*items[:at], *items[at + 1 :])


def _items(sequence: Any) -> tuple[Any, ...]:
    if not isinstance(sequence, tuple):
        raise ModelError("its input is no sequence")
    return sequence


def _position(given: Value | Array, length: int, last: int) -> int:
    position = int(as_array(given).item())
    if not -length <= position <= last:
        raise InputError(f"position {position} is outside a sequence of {length} tensors")
    return position + length if position < 0 else position


@frozen
class SplitToSequence(Staged):
    """Inputs: a tensor, and the length of every piece or of each. By default it is 1."""

    axis: int = 0
    keepdims: bool = True

    def expand(self, *inputs: Value) -> Sequence[Value]:
        source, axis = inputs[0], normal_axis(self.axis, inputs[0].rank)
        parts = _parts(source.shape[axis], inputs[1].extents() if inputs[1:] else (1,), inputs)
        if inputs[1:] or self.keepdims:
            return [Collection.of(cut(source, axis, parts))]
        return [Collection.of([picked(source, axis, at) for at in range(len(parts))])]

    def finish(self, run: Runner, *inputs: Held) -> Sequence[Held]:
        source, *given = map(as_array, inputs)
        axis = normal_axis(self.axis, source.ndim)
        parts = _parts(source.shape[axis], given[0].ravel().tolist() if given else (1,), inputs)
        if sum(parts) != source.shape[axis] or any(part < 0 for part in parts):
            raise InputError(f"axis {axis} of {source.shape} cannot be split into {parts}")
        pieces = np.split(source, np.cumsum(np.array(parts, INT64)), axis)[:-1]
        return [tuple(x if given or self.keepdims else x.squeeze(axis) for x in pieces)]


def _parts(extent: Extent, lengths: Sequence[Extent], inputs: Sequence[Any]) -> tuple[Extent, ...]:
    if inputs[1:] and inputs[1].shape:
        return tuple(lengths)
    if lengths[0] < 1:
        raise ShapeError(f"pieces cannot have the length {lengths[0]}")
    whole, rest = extent // lengths[0], extent % lengths[0]
    if whole > MAX_PIECES:
        raise ShapeError(f"{whole} pieces are too many; the limit is {MAX_PIECES}")
    if isinstance(whole, Sym) and whole > 64:
        raise Undecided  # It would take a large plan for each count.
    return (lengths[0],) * int(whole) + ((rest,) if rest != 0 else ())


@frozen
class ConcatFromSequence(Staged):
    axis: int
    new_axis: bool = False

    def expand(self, *inputs: Value) -> Sequence[Value]:
        items = self._filled(inputs[0].items if isinstance(inputs[0], Collection) else None)
        return [stacked(items, self.axis) if self.new_axis else Concat(self.axis)(*items)]

    def finish(self, run: Runner, *inputs: Held) -> Sequence[Held]:
        items = self._filled(inputs[0])
        return [np.stack(items, self.axis) if self.new_axis else np.concatenate(items, self.axis)]

    def _filled(self, sequence: Any) -> tuple[Any, ...]:
        if not _items(sequence):
            raise InputError("an empty sequence cannot be concatenated")
        return _items(sequence)
