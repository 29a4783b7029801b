"""Extents that vary between requests: batch, sequence length, image size.

A `Sym` computes like the integer that it was traced with, and remembers its formula. Each
question asked of it (`==`, `<`, `int()`) leaves a guard in its `Scope`, so a plan is right for
every shape that passes the guards. Code that only wants speed asks `same`, `multiple_of` or
`typical`, which leave none.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, SupportsIndex, cast

import attrs

type Extent = int | Sym
type Sizes = Callable[[Extent], int]
"""Gives an extent's value for one request."""

type _Terms = tuple[tuple[tuple[int, ...], int], ...]  # (atom indices, coefficient), sorted
type _Binary = Callable[[int, int], int]


def size_class(value: int) -> int:
    """The power of two at or above `value`. Kernel choices hold within one class."""
    return value if value <= 1 else 1 << (value - 1).bit_length()


def _floor_divide(a: int, b: int) -> int:
    return a // b if b else 0  # A guard on the divisor rejects the shapes that get here.


def _evaluate(terms: _Terms, atoms: Sequence[int]) -> int:
    total = 0
    for factors, coefficient in terms:
        for atom in factors:
            coefficient *= atoms[atom]
        total += coefficient
    return total


class Scope:
    """The variables of one compilation, and what it has assumed about them."""

    def __init__(self) -> None:
        self._atoms: dict[int | tuple[_Binary, _Terms, _Terms], int] = {}
        self._guards: dict[tuple[_Binary, _Terms], int] = {}
        self._aliases: dict[int, Extent] = {}
        self._variables = 0
        self.traced: list[int] = []
        self.ceilings: list[int] = []
        self.depends: list[frozenset[int]] = []

    def variable(self, value: int) -> Sym:
        """A new variable. `bind` takes their values in the order that they were made."""
        number = self._variables
        self._variables += 1
        return self._atom(number, value, size_class(value), frozenset([number]))

    def bind(self, values: Sequence[int]) -> Sizes | None:
        """Evaluate extents with other values of the variables; None if they fail a guard."""
        atoms: list[int] = []
        for atom in self._atoms:
            if isinstance(atom, int):
                atoms.append(values[atom])
            else:
                atoms.append(atom[0](_evaluate(atom[1], atoms), _evaluate(atom[2], atoms)))
        for (relation, terms), answer in self._guards.items():
            if relation(_evaluate(terms, atoms), 0) != answer:
                return None
        return lambda extent: _evaluate(extent.terms, atoms) if isinstance(extent, Sym) else extent

    def ask(self, relation: _Binary, difference: Sym) -> bool:
        """Compare with zero, and hold the plan to the answer."""
        answer = self._guards[relation, difference.terms] = relation(difference.traced, 0)
        return bool(answer)

    def unify(self) -> bool:
        """Solve each linear equation among the guards for one atom. True if any was new.

        From then on `resolved` and `derive` give its formula instead, so `same` sees the equality.
        """
        known = len(self._aliases)
        for (relation, terms), answer in [*self._guards.items()]:
            if relation is operator.eq and answer:
                self._solve(self.resolved(Sym(self, terms)))
        return len(self._aliases) > known

    def _solve(self, zero: Extent) -> None:
        parts = [(factors, c) for factors, c in _terms(zero) if factors]
        if len(parts) < 2 or any(len(factors) > 1 for factors, _ in parts):
            return
        # An atom that is alone on its side is a sum of others. A difference only serves if its
        # typical value is a fair one.
        signs = {atom: c for (atom,), c in reversed(parts) if abs(c) == 1}
        alone = [a for a, sign in signs.items() if sum(c * sign > 0 for _, c in parts) == 1]
        for atom in (*alone, *signs):
            formula = Sym(self, (((atom,), 1),)) - zero * signs[atom]
            if atom in alone or typical(formula) >= self.ceilings[atom]:
                self._aliases[atom] = formula
                self._aliases = {a: self.resolved(e) for a, e in self._aliases.items()}
                return

    def resolved(self, extent: Extent) -> Extent:
        """The same extent without the atoms that `unify` has solved for."""
        return sum(
            product(self._aliases.get(atom, Sym(self, (((atom,), 1),))) for atom in factors) * c
            for factors, c in _terms(extent)
        )

    def derive(self, function: _Binary, a: Extent, b: Extent) -> Extent:
        """An extent that is no polynomial of the others."""
        atom = self._atom(
            (function, _terms(a), _terms(b)),
            function(traced(a), traced(b)),
            function(typical(a), typical(b)),
            variables(a) | variables(b),
        )
        return self.resolved(atom) if self._aliases else atom

    def _atom(
        self,
        atom: int | tuple[_Binary, _Terms, _Terms],
        value: int,
        ceiling: int,
        depends: frozenset[int],
    ) -> Sym:
        if atom not in self._atoms:
            self._atoms[atom] = len(self._atoms)
            self.traced.append(value)
            self.ceilings.append(ceiling)
            self.depends.append(depends)
        return Sym(self, (((self._atoms[atom],), 1),))


class Sym:
    """A polynomial in a scope's variables, and in quotients, minima and maxima of such."""

    __slots__ = ("scope", "terms", "traced")

    def __init__(self, scope: Scope, terms: _Terms) -> None:
        self.scope = scope
        self.terms = terms
        self.traced = _evaluate(terms, scope.traced)

    def _sum(self, terms: Iterable[tuple[tuple[int, ...], int]]) -> Extent:
        merged: dict[tuple[int, ...], int] = {}
        for factors, coefficient in terms:
            merged[factors] = merged.get(factors, 0) + coefficient
        kept = tuple(sorted(term for term in merged.items() if term[1]))
        return Sym(self.scope, kept) if kept and kept[-1][0] else merged.get((), 0)

    def __add__(self, other: Extent) -> Extent:
        return self._sum(self.terms + _terms(other))

    def __mul__(self, other: Extent) -> Extent:
        right = _terms(other)
        return self._sum((tuple(sorted(f + g)), a * b) for f, a in self.terms for g, b in right)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Extent:
        return self * -1

    def __abs__(self) -> Extent:
        return -self if self < 0 else self

    def __sub__(self, other: Extent) -> Extent:
        return self + -other

    def __rsub__(self, other: Extent) -> Extent:
        return -self + other

    def __floordiv__(self, other: Extent) -> Extent:
        if other == 0:
            raise ZeroDivisionError("an extent is divided by zero")
        quotient: Extent = 0
        rest: Extent = self
        # Whole multiples come out, so that (batch * 12) // 12 is still batch.
        lead, scale = _terms(other)[-1]
        for factors, coefficient in reversed(self.terms):
            left = list(factors)
            if coefficient % scale == 0 and all(left.count(f) >= lead.count(f) for f in lead):
                for atom in lead:
                    left.remove(atom)
                quotient += self._sum([(tuple(left), coefficient // scale)])
                rest = self - quotient * other
                if same(rest, 0):
                    return quotient
        if isinstance(other, Sym):
            return self.scope.derive(_floor_divide, self, other)
        if isinstance(rest, Sym):
            return quotient + self.scope.derive(_floor_divide, rest, other)
        return quotient + rest // other

    def __rfloordiv__(self, other: int) -> Extent:
        if self == 0:
            raise ZeroDivisionError("an extent is divided by zero")
        return other and self.scope.derive(_floor_divide, other, self)

    def __mod__(self, other: Extent) -> Extent:
        return self - self // other * other

    def __rmod__(self, other: int) -> Extent:
        return other - other // self * self

    def _compare(self, relation: _Binary, other: Extent) -> bool:
        difference = self - other
        if isinstance(difference, Sym):
            return self.scope.ask(relation, difference)
        return bool(relation(difference, 0))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SupportsIndex) or getattr(other, "ndim", False):
            return NotImplemented
        return self._compare(operator.eq, cast(Extent, other))

    def __lt__(self, other: Extent) -> bool:
        return self._compare(operator.lt, other)

    def __gt__(self, other: Extent) -> bool:
        return self._compare(operator.gt, other)

    def __le__(self, other: Extent) -> bool:
        return not self > other

    def __ge__(self, other: Extent) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """Hold the plan to this one value."""
        self._compare(operator.eq, self.traced)
        return self.traced

    def __hash__(self) -> int:
        return hash(self.terms)

    def __repr__(self) -> str:
        return repr(self.traced)


def _terms(extent: Extent) -> _Terms:
    return extent.terms if isinstance(extent, Sym) else (((), operator.index(extent)),)


def traced(extent: Extent) -> int:
    """The value in the request that is being compiled. For messages, never for decisions."""
    return extent.traced if isinstance(extent, Sym) else extent


def typical(extent: Extent) -> int:
    """The value at the top of the size class. For choosing between kernels; it is no bound."""
    if not isinstance(extent, Sym):
        return extent
    top = _evaluate(extent.terms, extent.scope.ceilings)
    # A difference of variables, such as a slice's length, may vanish there or change its sign.
    return extent.traced if extent.traced and top * extent.traced <= 0 else top


def variables(extent: Extent) -> frozenset[int]:
    """The numbers of the variables that an extent depends on."""
    if not isinstance(extent, Sym):
        return frozenset()
    depends = extent.scope.depends
    return frozenset().union(*(depends[atom] for factors, _ in extent.terms for atom in factors))


def same(a: Extent, b: Extent) -> bool:
    """Whether two extents are equal for every shape."""
    return _terms(a) == _terms(b)


def same_shape(a: Sequence[Extent], b: Sequence[Extent]) -> bool:
    return len(a) == len(b) and all(map(same, a, b, strict=True))


def multiple_of(extent: Extent, divisor: int) -> bool:
    """Whether an extent is a multiple for every shape."""
    return all(coefficient % divisor == 0 for _, coefficient in _terms(extent))


def _extreme(function: _Binary, a: Extent, b: Extent) -> Extent:
    difference = a - b
    if isinstance(difference, Sym):
        return difference.scope.derive(function, a, b)
    return b + function(difference, 0)


def smaller(a: Extent, b: Extent) -> Extent:
    """`min` without a guard."""
    return _extreme(min, a, b)


def larger(a: Extent, b: Extent) -> Extent:
    """`max` without a guard."""
    return _extreme(max, a, b)


def ceil_div(a: Extent, b: Extent) -> Extent:
    return (a + b - 1) // b


def product(extents: Iterable[Extent]) -> Extent:
    return cast(Extent, math.prod(extents))


def substitute[T](item: T, sizes: Sizes) -> T:
    """Replace each `Sym` in tuples and attrs instances. Returns `item` itself if it has none."""
    result: Any = item
    if isinstance(item, Sym):
        result = sizes(item)
    elif isinstance(item, tuple):
        parts = tuple(substitute(part, sizes) for part in item)
        if any(map(operator.is_not, parts, item, strict=True)):
            result = parts
    elif attrs.has(kind := type(item)):
        old = {field.alias: getattr(item, field.name) for field in attrs.fields(kind)}
        new = {name: substitute(part, sizes) for name, part in old.items()}
        if any(new[name] is not old[name] for name in old):
            result = kind(**new)
    return cast(T, result)
