"""Attention's masks, in the forms that need the fewest launches."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from attrs import evolve, frozen

from clsched.compiler.matching import operands, scalar, unexpanded
from clsched.extent import Extent, same, same_shape
from clsched.graph import Value
from clsched.ops.affine import affine
from clsched.ops.attending.problem import SWALLOWS
from clsched.ops.elementwise import Cast
from clsched.ops.views import Reshape, Take
from clsched.tensor import BOOL, Shape

_MAX_DEPTH = 2
"""Of the conjunctions that are taken apart. The kernel reads each term."""


@frozen(eq=False)
class Mask:
    """`value` broadcasts to `shape`. It is added or, with a `fill`, true where scores stay."""

    value: Value
    shape: Shape
    fill: float | None = None


def simplified_masks(masks: Sequence[Mask]) -> tuple[list[Mask], Extent | None, float]:
    """The masks that remain, and Attention's `causal` and `future`."""
    terms: list[Mask] = []
    for mask in masks:
        terms += [term for term in _terms(mask, first=not terms) if not _does_nothing(term)]
    for number, term in enumerate(terms):
        # The kernel applies causality last, which commutes only with the same fill.
        if term.fill is None or any(later.fill != term.fill for later in terms[number:]):
            continue
        if (offset := _causal_offset(term)) is not None:
            terms.remove(term)
            # A finite fill counts as -inf while every row keeps a key.
            endless = not terms and term.fill <= SWALLOWS and offset >= 0
            return terms, offset, -math.inf if endless else term.fill
    return terms, None, -math.inf


def _terms(mask: Mask, *, first: bool) -> Iterator[Mask]:
    value, fill = unexpanded(mask.value), mask.fill
    # A finite addend swallows a score, but not an earlier mask.
    if fill is None and (found := _as_condition(value)) and (first or found[1] == -math.inf):
        value, fill = found
    if fill is None:
        yield evolve(mask, value=value)
    else:
        yield from (Mask(_uncast(term), mask.shape, fill) for term in _conjuncts(value, _MAX_DEPTH))


def _as_condition(addend: Value) -> tuple[Value, float] | None:
    """Where an addend is 0, if all its other values are one that swallows a score."""
    choice = operands(addend, "where")
    fill = scalar(choice[2]) if choice and scalar(choice[1]) == 0 else None
    return (choice[0], fill) if fill is not None and fill <= SWALLOWS else None


def _conjuncts(value: Value, depth: int) -> Iterator[Value]:
    value = unexpanded(value)
    if depth and not value.key and (pair := operands(value, "and")):
        for part in pair:
            yield from _conjuncts(part, depth - 1)
    else:
        yield value


def _does_nothing(mask: Mask) -> bool:
    if not mask.value.key:
        return False
    contents = mask.value.array()
    return bool(not contents.any() if mask.fill is None else contents.all())


def _causal_offset(mask: Mask) -> Extent | None:
    """c, if the condition is that a key's position is at most its query's plus c."""
    source, matrix = mask.value, mask.shape[-2:]
    if not same_shape((1, 1, *source.shape)[-2:], matrix):
        return None
    offset: Extent = 0
    while source.call and not source.key and source.rank > 1:
        op, inner = source.call.op, source.call.inputs[0]
        if isinstance(op, Take) and op.step == 1:
            offset += op.start * {source.rank - 2: 1, source.rank - 1: -1}.get(op.axis, 0)
        elif not isinstance(op, Reshape) or not same_shape(inner.shape[-2:], source.shape[-2:]):
            break
        source = inner
    found = _triangle(source) if source.key else _comparison(source)
    return None if found is None else offset + found


def _triangle(table: Value) -> int | None:
    contents = np.atleast_2d(table.array() != 0)
    offset = int(contents[(0,) * (contents.ndim - 1)].sum()) - 1
    rows, columns = contents.shape[-2:]
    return offset if (contents == np.tri(rows, columns, offset, bool)).all() else None


def _comparison(condition: Value) -> Extent | None:
    pair = operands(condition, "less_equal")
    key, query = map(affine, pair) if pair else (None, None)
    if key is None or query is None or condition.rank < 2:
        return None
    ahead, steps = (query - key).broadcast(condition.rank), (*(0,) * (condition.rank - 2), 1, -1)
    axes = zip(condition.shape, ahead.steps, steps, strict=True)
    return ahead.start if all(same(n, 1) or same(a, b) for n, a, b in axes) else None


def _uncast(mask: Value) -> Value:
    """The integers that a mask was cast from, which the kernel can read just as well."""
    if mask.key or mask.call is None or not mask.call.inputs:
        return mask
    op, source = mask.call.op, mask.call.inputs[0]
    if isinstance(op, Reshape | Take):
        source = _uncast(source)
        return mask if source.dtype == BOOL else op(source)
    return source if isinstance(op, Cast) and source.dtype.kind in "iu" else mask
