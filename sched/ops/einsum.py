"""Einstein summation, as views, sums and matrix products."""

import re
from collections.abc import Collection, Sequence

from attrs import frozen

from clsched.errors import ModelError, ShapeError
from clsched.extent import Extent, product
from clsched.graph import Op, Value
from clsched.ops.elementwise import apply
from clsched.ops.matmul import MatMul
from clsched.ops.reduce import Reduce
from clsched.ops.strided import Diagonal
from clsched.ops.views import Expand, Reshape, Transpose
from clsched.tensor import broadcast_shapes

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@frozen
class _Labelled:
    value: Value
    labels: Sequence[str]

    @property
    def extents(self) -> dict[str, Extent]:
        return dict(zip(self.labels, self.value.shape, strict=True))

    def distinct(self) -> _Labelled:
        """The diagonal of axes that have the same label."""
        value, labels = self.value, list(self.labels)
        for axis in reversed(range(len(labels))):
            if (first := labels.index(labels[axis])) < axis:
                value = Diagonal(first, axis)(value)
                del labels[axis]
        return _Labelled(value, labels)

    def summed(self, kept: Collection[str]) -> _Labelled:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        value = Reduce("sum", axes)(self.value) if axes else self.value
        return _Labelled(value, [label for label in self.labels if label in kept])

    def arranged(self, labels: Sequence[str]) -> Value:
        """With an axis for each of `labels`, of extent 1 where this has none."""
        order = [self.labels.index(label) for label in labels if label in self.labels]
        return Reshape(self.extents.get(label, 1) for label in labels)(Transpose(order)(self.value))


@frozen
class Einsum(Op):
    """NumPy's `einsum`."""

    equation: str

    def expand(self, *inputs: Value) -> Sequence[Value]:
        operands, result = self._parse(inputs)
        operands = [operand.distinct() for operand in operands]
        while len(operands) > 1:
            # Pairing operands that share a label avoids needless outer products.
            first = operands.pop(0)
            shared = [len({*first.labels} & {*other.labels}) for other in operands]
            second = operands.pop(shared.index(max(shared)))
            needed = {*result, *(label for other in operands for label in other.labels)}
            operands.insert(0, _contracted(first, second, needed))
        return [operands[0].summed(result).arranged(result)]

    def _parse(self, inputs: Sequence[Value]) -> tuple[list[_Labelled], list[str]]:
        """The axes under "..." are labelled "0", "1"... from the right."""
        left, arrow, right = self.equation.replace(" ", "").partition("->")
        matches = [_TERM.fullmatch(term) for term in (*left.split(","), right)]
        *terms, last = [match.groups() for match in matches if match] or [()]
        if not all(matches) or len(terms) != len(inputs):
            raise ModelError(f"{self.equation!r} is no equation for {len(inputs)} operands")
        operands, dotted = [], 0
        for (head, dots, tail), value in zip(terms, inputs, strict=True):
            spare = value.rank - len(head) - len(tail)
            if spare < 0 or (spare and not dots):
                raise ShapeError(f"{self.equation!r} does not suit the shape {value.shape}")
            operands.append(_Labelled(value, [*head, *_numbered(spare), *tail]))
            dotted = max(dotted, spare)
        if not arrow:
            once = sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
            return operands, [*_numbered(dotted), *once]
        head, dots, tail = last
        if len({*head, *tail} & {*left}) < len(head + tail):
            raise ModelError(f"the result of {self.equation!r} has a new or repeated label")
        return operands, [*head, *_numbered(dotted if dots else 0), *tail]


def _numbered(count: int) -> list[str]:
    return [str(number) for number in reversed(range(count))]


def _contracted(a: _Labelled, b: _Labelled, needed: set[str]) -> _Labelled:
    a, b = a.summed(needed | {*b.labels}), b.summed(needed | {*a.labels})
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = ([n for n in shared if (n in needed) == kept] for kept in (True, False))
    rows, columns = ([n for n in each.labels if n not in shared] for each in (a, b))
    labels = [*batch, *rows, *columns]
    if not inner:
        return _Labelled(apply("mul", a.arranged(labels), b.arranged(labels)), labels)
    both = broadcast_shapes(*(tuple(each.extents[n] for n in shared) for each in (a, b)))
    extents = a.extents | b.extents | dict(zip(shared, both, strict=True))

    def matrices(operand: _Labelled, first: list[str], second: list[str]) -> Value:
        order = [*batch, *first, *second]
        sides = (product(extents[n] for n in side) for side in (first, second))
        whole = Expand(extents[n] for n in order)(operand.arranged(order))
        return Reshape((*(extents[n] for n in batch), *sides))(whole)

    result = MatMul()(matrices(a, rows, inner), matrices(b, inner, columns))
    return _Labelled(Reshape(extents[n] for n in labels)(result), labels)
