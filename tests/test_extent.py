"""Varying extents compute like integers, and their guards hold a plan to its answers."""

import operator

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from clsched.extent import (
    Scope,
    ceil_div,
    larger,
    multiple_of,
    same,
    size_class,
    smaller,
    substitute,
    traced,
    typical,
    variables,
)
from clsched.tensor import TensorType

seeded = settings(max_examples=400, derandomize=True, deadline=None, database=None)
ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)
formulas = st.recursive(
    st.sampled_from("abc") | st.integers(-6, 12),
    lambda inner: st.tuples(
        st.sampled_from((*ARITHMETIC, ceil_div, smaller, larger)), inner, inner
    ),
    max_leaves=8,
)
triples = st.tuples(*[st.integers(2, 9)] * 3)
relations = st.sampled_from(
    [getattr(operator, name) for name in ["eq", "ne", "lt", "le", "gt", "ge"]]
)


def computed(formula, values):
    if isinstance(formula, tuple):
        return formula[0](computed(formula[1], values), computed(formula[2], values))
    return values["abc".index(formula)] if isinstance(formula, str) else formula


def defined(formula, values):
    try:
        computed(formula, values)
    except ZeroDivisionError:
        return False
    return True


@seeded
@given(formulas, triples, triples)
def test_a_formula_holds_for_all_values_that_it_is_defined_for(formula, first, other):
    assume(defined(formula, first))
    scope = Scope()
    extent = computed(formula, [scope.variable(value) for value in first])
    assert traced(extent) == computed(formula, first)
    sizes = scope.bind(other)
    assert (sizes is not None) == defined(formula, other)
    if sizes:
        assert sizes(extent) == computed(formula, other)


@seeded
@given(formulas, relations, formulas, triples, triples)
def test_a_comparison_keeps_its_answer_or_rejects_the_values(left, relation, right, first, other):
    question = (relation, left, right)
    assume(defined(question, first) and defined(question, other))
    scope = Scope()
    answer = computed(question, [scope.variable(value) for value in first])
    assert answer == computed(question, first)
    assert (scope.bind(other) is not None) == (computed(question, other) == answer)


@seeded
@given(formulas, formulas, triples, triples, st.integers(2, 4))
def test_what_is_claimed_without_a_guard_is_always_true(left, right, first, other, divisor):
    assume(all(defined(f, values) for f in (left, right) for values in (first, other)))
    scope = Scope()
    symbols = [scope.variable(value) for value in first]
    a, b = computed(left, symbols), computed(right, symbols)
    assert not same(a, b) or computed(left, other) == computed(right, other)
    assert not multiple_of(a, divisor) or computed(left, other) % divisor == 0
    assert scope.bind(other)


def test_whole_multiples_cancel():
    scope = Scope()
    batch, length = scope.variable(3), scope.variable(5)
    assert same(batch * length * 12 // (4 * length), batch * 3)
    assert same(batch * 12 % 4, 0)
    assert variables(batch * length // 2) == {0, 1}


def test_taking_the_integer_pins_it():
    scope = Scope()
    assert len(range(scope.variable(3))) == 3
    assert scope.bind([3]) and not scope.bind([4])


def test_typical_is_the_top_of_the_size_class():
    assert [size_class(n) for n in (0, 1, 2, 3, 4, 5, 129)] == [0, 1, 2, 4, 4, 8, 256]
    assert typical(Scope().variable(100) * 3 + 1) == 385


def test_dividing_by_zero_raises():
    batch = Scope().variable(3)
    with pytest.raises(ZeroDivisionError):
        batch // (batch - 3)


def test_substitute_reaches_into_attrs_instances():
    kind, fixed = TensorType("f4", (Scope().variable(3), 2)), TensorType("f4", (1, 2))
    assert substitute(kind, typical).shape == (4, 2)
    assert substitute(fixed, typical) is fixed


def test_extents_that_were_found_equal_become_the_same():
    scope = Scope()
    total, past, length, other = map(scope.variable, (12, 7, 5, 12))
    assert total == past + length and not same(total, past + length)
    assert scope.unify() and not scope.unify()
    assert same(scope.resolved(total), past + length)
    assert not same(scope.resolved(other), scope.resolved(total))
    assert scope.bind((13, 7, 5, 12)) is None
    assert scope.bind((13, 7, 6, 12))(scope.resolved(total)) == 13
